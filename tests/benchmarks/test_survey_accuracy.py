"""The metrics of ``tools/score_field.py``, on labels and detections with known scores."""

import json

from benchmarks.accuracy.survey_accuracy import SurveyAccuracy, compare_brackish_maxn


def write_coco(path, objects_by_image):
    """Write boxes of 10×10 pixels, each given as its class name and its left edge."""
    names = ["fish", "reefs"]
    coco = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in objects_by_image],
        "annotations": [
            {"image_id": index, "category_id": names.index(name), "bbox": [left, 0, 10, 10]}
            for index, objects in objects_by_image.items()
            for name, left in objects
        ],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(coco))


def test_fish_scores_match_known_values(tmp_path, monkeypatch):
    write_coco(tmp_path / "OzFish/val.json", {1: [("fish", 0), ("fish", 20)], 2: []})
    write_coco(
        tmp_path / "annotations.json",
        {1: [("fish", 2), ("reefs", 20)], 2: [("fish", 0), ("fish", 20)]},
    )
    monkeypatch.setattr(SurveyAccuracy, "_run_survey", lambda *_: tmp_path)
    rows = SurveyAccuracy(tmp_path, tmp_path, weights=None).score_ozfish()
    assert [value for _, value in rows] == ["40.0 (precision 33, recall 50)", "1.50"]


def test_brackish_scores_match_known_values(tmp_path):
    (tmp_path / "Brackish").mkdir()
    (tmp_path / "Brackish/counts.csv").write_text("video,fish\na,4\na,1\nb,0\nc,0\n")
    rows = compare_brackish_maxn(tmp_path, {"a": 3, "b": 2, "c": 0})
    assert [value for _, value in rows] == ["0.75", "1 of 2"]
