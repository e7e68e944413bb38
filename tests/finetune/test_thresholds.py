"""The threshold search on a survey's inference path, and the application of its results."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from helpers.label_writers import make_scenes, write_coco
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import encode_video, read_csv_rows, save_image
from undersea import InputError, Predictor, predict
from undersea.checkpoint import load_model, read_weights, save_model
from undersea.data import register_coco
from undersea.fileio.checksums import compute_file_hash
from undersea.finetune.calibration import calibrate_model
from undersea.finetune.threshold_search import (
    LabelledImages,
    Sample,
    choose_count_threshold,
    choose_maxn_threshold,
    search_thresholds,
)
from undersea.finetune.thresholds import fit_thresholds
from undersea.inference import ModelOptions
from undersea.labels import read_labels
from undersea.labels.records import make_box_annotation, make_image_record


def make_sample(matches, false_positives=(), missed=0, image_index=0):
    is_match = np.arange(len(matches) + len(false_positives)) < len(matches)
    scores = np.array([*matches, *false_positives])
    return Sample(scores, is_match, len(matches) + missed, image_index)


@pytest.mark.parametrize(("clip_count", "is_stricter"), [(8, True), (3, False)])
def test_stricter_maxn_threshold_requires_several_recordings(clip_count, is_stricter):
    """In each clip one fish sometimes has a low score, and one frame has two false positives."""
    clip = [([0.97], []), *[([0.4], [])] * 3, ([0.97], [0.7, 0.7])]
    samples = [make_sample(*frame, 0, index) for index, frame in enumerate(clip * clip_count)]
    count_threshold = choose_count_threshold([samples])
    assert count_threshold < 0.4
    recordings = np.arange(len(samples)).reshape(-1, 5).tolist()
    maxn_threshold = choose_maxn_threshold(samples, recordings, count_threshold)
    assert 0.7 < maxn_threshold < 0.97 if is_stricter else maxn_threshold == count_threshold


def test_count_threshold_of_rare_class_requires_clear_improvement():
    def choose_threshold(matches, false_positives):
        samples = [make_sample([score]) for score in matches]
        samples += [make_sample([], [score]) for score in false_positives]
        return choose_count_threshold([samples])

    assert (
        choose_threshold([0.6] * 3, [0.7] * 4)
        == choose_threshold([], [0.7] * 9)
        == choose_threshold([], [])
        == 0.5
    )
    assert choose_threshold([0.3] * 5, []) < 0.3


def test_false_positives_do_not_cancel_false_negatives():
    """Below 0.3, more counts are exact, but only through false positives."""
    samples = [make_sample([0.9] * 3, [0.3], missed=1)] * 11 + [make_sample([0.9] * 3, [0.3])] * 9
    assert choose_count_threshold([samples]) > 0.3


def test_count_threshold_weights_datasets_equally():
    small, large = [make_sample([0.3] * 4)] * 3, [make_sample([0.9] * 4, [0.3])] * 100
    assert choose_count_threshold([small, large]) < 0.3 < choose_count_threshold([small + large])


def test_search_tiles_dense_image_with_low_uncalibrated_scores(tmp_path):
    image, record = (
        np.zeros((720, 1280, 3), np.uint8),
        make_image_record(tmp_path / "a.png", 0, 720, 1280),
    )
    for index in range(40):
        x, y, length = 40 + index % 10 * 120, 60 + index // 10 * 160, 14 + index % 2 * 10
        image[y : y + 8, x : x + length, 0] = 62  # a score of 0.2
        record["annotations"].append(make_box_annotation(0, [x, y, length, 8]))
    save_image(tmp_path / "a.png", image)
    crowded = record | {"annotations": [record["annotations"][0] | {"iscrowd": 1}]}
    dataset = LabelledImages([record, crowded], [0])
    ((threshold, ((sample,),)),) = search_thresholds(
        ColourDetector(min_length=10), [dataset], [[0]]
    )
    assert threshold < 0.2
    assert sample.scores[sample.is_match] == pytest.approx([0.2] * 40)  # one view shows 20


@pytest.mark.parametrize(("maxn_thresholds", "video_count"), [([], 12), ([0.8] * 3, 6)])
def test_photo_and_video_counts_differ_only_by_maxn_threshold(
    tmp_path, maxn_thresholds, video_count
):
    image = np.zeros((720, 1280, 3), np.uint8)
    for index in range(12):
        image[100:124, 40 + 96 * index :][:, :48, 0] = 255 * (0.6, 0.9)[index % 2]
    image[400:408, 400:414, 0] = 255  # which only a tile would show
    save_image(tmp_path / "in/a.png", image)
    encode_video(tmp_path / "in/b.mp4", [image], rate=2)
    detector = ColourDetector(min_length=10, maxn_thresholds=maxn_thresholds)
    predict(tmp_path / "in", tmp_path / "out", detector=detector, progress=False)
    counts = {
        row["file"]: int(row["count_fish"]) for row in read_csv_rows(tmp_path / "out/counts.csv")
    }
    assert (counts, detector.call_count) == ({"a.png": 12, "b.mp4": video_count}, 2)


@pytest.fixture
def shifted_weights(joint_weights, tmp_path):
    """The untrained model, with thresholds that some of its fish scores pass."""
    model, info = load_model(joint_weights)
    info.architecture["proposal_generator"]["min_score"] = 0
    save_model(model, info, path := tmp_path / "shifted.safetensors")
    result = Predictor(path, score_threshold=0, precision="float32")(make_scenes(0)[2].image)
    instances = result["instances"]
    thresholds = [instances.scores[instances.pred_classes == 0].mean().item()] * 2
    info = replace(info, count_thresholds=thresholds, maxn_thresholds=thresholds)
    save_model(model, info, path)
    return path


@pytest.mark.slow
def test_predictor_predict_and_evaluate_counts_match(run_cli, shifted_weights, tmp_path):
    """The second image is split into three tiles."""
    scene = make_scenes(0, names=["fish"])[2]
    wide = scene._replace(name="wide", image=np.hstack([part.image for part in make_scenes(1)]))
    labels = write_coco(
        tmp_path / "data/val.json", tmp_path / "data/val", [scene, wide], {"fish": 1}
    )
    content = json.loads(labels.read_bytes())
    content["images"][1]["width"] = wide.image.shape[1]
    content["annotations"] = content["annotations"][:1]
    labels.write_text(json.dumps(content))

    options = "--weights", shifted_weights, "--precision", "float32"
    run_cli("predict", "data/val", *options)
    counts = {
        row["file"]: int(row["count_fish"]) for row in read_csv_rows(tmp_path / "survey/counts.csv")
    }

    def count_fish(image, **options):
        predictor = Predictor(shifted_weights, score_threshold=0.5, precision="float32", **options)
        return (predictor(image)["instances"].pred_classes == 0).sum()

    assert 0 < counts[f"{scene.name}.png"] == count_fish(scene.image)
    assert count_fish(scene.image, remove_duplicates=False) > count_fish(scene.image)
    assert counts["wide.png"] != count_fish(wide.image)
    run_cli("evaluate", "data", *options, "--output", "scores")
    (row,) = read_csv_rows(tmp_path / "scores/classes.csv")
    assert float(row["count_bias"]) == (sum(counts.values()) - 1) / 2


@pytest.mark.parametrize("cover_labels", [[1], [0, 1]])
@pytest.mark.slow
def test_evaluate_reports_no_counts_for_cover_classes(
    run_cli, shifted_weights, tmp_path, cover_labels
):
    model, info = load_model(shifted_weights)
    save_model(model, replace(info, cover_classes=cover_labels), shifted_weights)
    scenes = make_scenes(0, 4, ["fish", "eel"])
    write_coco(tmp_path / "data/val.json", tmp_path / "data/val", scenes, {"fish": 1, "eel": 2})
    run_cli(
        "evaluate", "data", "--weights", shifted_weights, "--threshold", 1, "--output", "scores"
    )

    fish, eel = read_csv_rows(tmp_path / "scores/classes.csv")
    assert int(eel["instances"]) > 0
    assert eel["count_error"] == eel["count_bias"] == eel["best_threshold"] == ""
    scores = json.loads((tmp_path / "scores/scores.json").read_bytes())
    if 0 in cover_labels:
        assert "counting" not in scores
    else:
        assert "error-eel" not in scores["counting"]
        assert scores["counting"]["error"] == int(fish["instances"]) / len(scenes) > 0


def test_cover_classes_get_no_fitted_threshold(joint_weights, tmp_path, monkeypatch):
    scenes = [  # whose triangles score 0.3
        scene._replace(image=scene.image.clip(max=77))
        for scene in make_scenes(0, 8, ["fish", "eel"])
    ]
    labels = write_coco(tmp_path / "a.json", tmp_path / "a", scenes, {"fish": 1, "eel": 2})
    detector = ColourDetector(classes=["fish", "eel", "robot"], cover_classes=[1])
    monkeypatch.setattr(
        "undersea.finetune.thresholds.search_thresholds",
        lambda _, *arguments: search_thresholds(detector, *arguments),
    )
    model, info = load_model(joint_weights)
    save_model(model, replace(info, cover_classes=[1]), path := tmp_path / "a.safetensors")
    fit_thresholds(ModelOptions(path), read_labels(labels).splits["train"])
    info = read_weights(path).info
    assert info.count_thresholds[0] < 0.3
    assert info.count_thresholds[1] == info.maxn_thresholds[1] == 0.5


@pytest.mark.slow
def test_calibration_stores_offsets_and_training_hashes(
    run_cli, shifted_weights, joint_weights, tmp_path, capsys
):
    names, output = ["shark", "eel"], tmp_path / "calibrated.safetensors"
    labelled = [  # whose triangles score 0.3
        scene._replace(image=scene.image.clip(max=77)) for scene in make_scenes(0, 8, names)
    ]
    labels = write_coco(tmp_path / "a.json", tmp_path / "a", labelled, {"shark": 1, "eel": 2})
    register_coco("calibration_scenes", labels, tmp_path / "a")
    datasets, detector = (
        [["calibration_scenes"]] * 3,
        ColourDetector(digest=compute_file_hash(shifted_weights)),
    )
    with pytest.raises(InputError, match="was not exported from"):
        calibrate_model(joint_weights, output, detector, *datasets)
    calibrate_model(shifted_weights, output, detector, *datasets)

    weights = read_weights(output)
    assert weights.info.count_thresholds == weights.info.maxn_thresholds == []
    slopes, offsets = weights.tensors["roi_heads.box_predictor.calibration"].T
    initial_logits = torch.tensor(read_weights(shifted_weights).info.count_thresholds).logit()
    thresholds = (-offsets / slopes - initial_logits).sigmoid()  # on the detector's scale
    assert thresholds.tolist() == pytest.approx([0.2, 0.2], abs=0.09)

    copies = [
        scene._replace(image=cv2.imdecode(cv2.imencode(".jpg", scene.image)[1], cv2.IMREAD_COLOR))
        for scene in labelled[:3]
    ]
    held_out = make_scenes(5, 4, names)[3:]
    write_coco(
        tmp_path / "b/val.json", tmp_path / "b/val", copies + held_out, {"shark": 1, "eel": 2}
    )
    run_cli("evaluate", "b", "--weights", output)
    printed = capsys.readouterr().out
    assert "trained on 3 of the 4 images" in printed
    assert "On the 1 images" in printed
