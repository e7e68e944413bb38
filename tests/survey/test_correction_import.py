"""Import corrections from an edited copy of a survey's COCO or VIAME file."""

import csv
import json
import random
import shutil

import pytest

from helpers.review_session import confirm_frame, open_session, read_maxima
from helpers.stub_detector import ColourDetector, make_joint_detector
from helpers.synthetic_media import (
    draw_school,
    read_csv_cells,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import InputError, report
from undersea.survey.corrections.lost_detections import ExportedDetection, find_loss_cause

VIAME_PATH = "sequences/a.mp4/detections.csv"


def import_coco(directory, coco):
    (path := directory.parent / "edited.json").write_text(json.dumps(coco))
    return report(directory, corrections=path).notes


def read_fish_counts(directory):
    return [
        int(row["count_fish"]) for row in read_csv_rows(directory / "counts.csv") if row["seconds"]
    ]


def test_coco_import_applies_deletions_renames_and_additions(survey_directory):
    assert (
        "nothing was changed"
        in report(survey_directory, corrections=survey_directory / "annotations.json").notes[0]
    )
    coco = json.loads((survey_directory / "annotations.json").read_bytes())
    coco["annotations"] = [item for item in coco["annotations"] if item["bbox"][1] < 100]  # the fin
    coco["categories"].append({"id": 77, "name": "eel"})
    coco["annotations"][0]["category_id"] = 77
    coco["annotations"].append({"image_id": 1, "category_id": 77, "bbox": [232, 131, 36, 18]})
    coco["images"][0]["confirmed"] = True
    for image in coco["images"]:
        image["file_name"] = f"task_1/{image['file_name']}"
    (survey_directory / "annotations.json").write_text(json.dumps(coco))

    notes = report(survey_directory, corrections=survey_directory / "annotations.json").notes
    assert "changed 5 images" in notes[0]
    assert "4 detections were deleted, 1 renamed and 1 added" in notes[0]
    expected = {("a.mp4", "fish"): (2, "no"), ("a.mp4", "eel"): (2, "yes")}
    assert read_maxima(survey_directory) == expected | {("photos", "fish"): (3, "no")}
    assert (
        "nothing was changed"
        in report(survey_directory, corrections=survey_directory / "edited/annotations.json").notes[
            0
        ]
    )

    coco["images"][0]["file_name"] = "other.jpg"
    (survey_directory / "x.json").write_text(json.dumps(coco))
    with pytest.raises(InputError, match=r"other\.jpg, which matches no image of this survey"):
        report(survey_directory, corrections=survey_directory / "x.json")


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_viame_import_applies_deletions_and_renames(survey_directory, delimiter, tmp_path):
    def import_edited(sequence, edit_rows, name):
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            lines = read_csv_cells(survey_directory / "sequences" / sequence / "detections.csv")
            csv.writer(file, delimiter=delimiter).writerows(edit_rows(lines))
        return report(survey_directory, corrections=tmp_path / name)

    def remove_fin(lines):
        return [*lines[:2], *(row for row in lines[2:] if float(row[4]) < 100)]

    with pytest.raises(InputError, match="does not identify one of the survey's videos"):
        import_edited("a.mp4", remove_fin, "x.csv")
    import_edited("a.mp4", remove_fin, "a.mp4.csv")
    import_edited("photos", lambda lines: [*lines[:-1], [*lines[-1][:9], "eel", "1"]], "x.csv")
    expected = {("a.mp4", "fish"): 2, ("photos", "fish"): 2, ("photos", "eel"): 1}
    assert read_maxima(survey_directory) == {key: (maxn, "no") for key, maxn in expected.items()}


def test_import_of_old_export_preserves_later_changes(survey_directory, survey, tmp_path):
    coco = json.loads((survey_directory / "annotations.json").read_bytes())
    with open_session(survey_directory) as session:
        first, fin, *_ = (detection["key"] for detection in session.get_frame(0, 4)["animals"])
        session.apply_action("delete", targets=[fin], whole_track=True)
        session.apply_action("rename", targets=[first], whole_track=True, name="eel")
    survey("out", save_image(tmp_path / "more/0.png", draw_school(5)), threshold=0.2)
    assert read_fish_counts(survey_directory) == [2] * 12  # including the low-score fish

    coco["annotations"] = [
        item for item in coco["annotations"] if (item["image_id"], item["bbox"][1] // 10) != (5, 7)
    ]
    coco["images"] = coco["images"][:12]
    coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] <= 12]
    snapshot_note, change_note = import_coco(survey_directory, coco)
    assert "the export at threshold 0.5" in snapshot_note
    assert "1 detections were deleted, 0 renamed and 0 added" in change_note
    assert read_fish_counts(survey_directory) == [2] * 4 + [1] + [2] * 7
    assert read_maxima(survey_directory)["study/a.mp4", "eel"] == (1, "no")


@pytest.mark.parametrize("new_options", [{"threshold": 0.2}, {"end": 9}])
def test_import_of_unedited_export_changes_nothing(survey, survey_directory, tmp_path, new_options):
    output_directory = survey("short", tmp_path / "study", end=2)
    shutil.copy(output_directory / VIAME_PATH, copy := tmp_path / "a.mp4.csv")
    expected = read_fish_counts(survey("short", tmp_path / "study", **new_options))
    assert "nothing was changed" in report(output_directory, corrections=copy).notes[-1]
    assert read_fish_counts(output_directory) == expected


def test_viame_import_accepts_native_frame_rate(survey_directory, tmp_path):
    header, _, *body = read_csv_cells(survey_directory / VIAME_PATH)
    native_rows = [
        [*row[:2], index, *row[3:]]
        for row in body
        for index in range(150)
        if (index + 0.5) // 12.5 == int(row[2])
    ]
    with (path := tmp_path / "a.mp4.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, ["# metadata", "fps: 25"], *native_rows])
    assert "nothing was changed" in report(survey_directory, corrections=path).notes[0]


def test_coco_import_detects_edited_polygon_and_ignores_rounding(survey_directory):
    coco = json.loads((survey_directory / "annotations.json").read_bytes())
    for annotation in coco["annotations"]:
        annotation["segmentation"] = [list(map(round, ring)) for ring in annotation["segmentation"]]
    assert "nothing was changed" in import_coco(survey_directory, coco)[0]
    x, y, width, height = coco["annotations"][0]["bbox"]
    coco["annotations"][0]["segmentation"] = [[x, y, x + width, y, x, y + height]]
    assert (
        "1 detections were deleted, 0 renamed and 1 added" in import_coco(survey_directory, coco)[0]
    )


def read_coco(directory):
    return json.loads((directory / "annotations.json").read_bytes())


def add_box(coco, image_id, box):
    added = {"image_id": image_id, "category_id": 1, "bbox": box}
    return coco | {"annotations": [*coco["annotations"], added]}


def test_repeated_import_and_second_box_of_same_fish_add_it_once(survey_directory, tmp_path):
    coco = read_coco(survey_directory)
    (path := tmp_path / "ann.json").write_text(json.dumps(add_box(coco, 5, [232, 131, 36, 18])))
    expected = read_output_files(
        report(survey_directory, corrections=path, threshold=0.6).report.parent
    )
    assert "nothing was changed" in report(survey_directory, corrections=path).notes[-1]
    assert read_output_files(survey_directory) == expected
    import_coco(survey_directory, add_box(coco, 5, [238, 133, 36, 18]))
    assert read_maxima(survey_directory)["a.mp4", "fish"] == (4, "no")
    assert read_coco(survey_directory)["annotations"][8]["segmentation"] == []  # not an ellipse


@pytest.mark.parametrize(
    ("edit_rows", "cause"),
    [
        (lambda rows: [], "It contains no detection"),
        (lambda rows: rows[:2], "It contains no detection"),
        (
            lambda rows: [*rows, *([*row[:3], 0, 160, 9, 170, *row[7:]] for row in rows[2:] * 2)],
            "not from this survey",
        ),
        (lambda rows: rows[:10], "may be incomplete"),
        (lambda rows: rows[:-3], "lacks the last 3 detections"),
        (  # in DIVE's order, by track
            lambda rows: [*rows[:2], *sorted(rows[2:], key=lambda row: int(row[0]))[:-6]],
            "lacks the last 6 detections",
        ),
        (lambda rows: [rows[0], ["# metadata", "fps: 10"], *rows[2:]], "frame numbers fit 2 fps"),
        (lambda rows: [*rows, [*rows[2][:2], 90, *rows[2][3:]]], r"at 45 s, but a\.mp4 lasts 6 s"),
    ],
)
def test_implausible_viame_file_is_rejected(survey_directory, tmp_path, edit_rows, cause):
    expected = read_output_files(survey_directory)
    with (path := tmp_path / "a.mp4.csv").open("w", newline="") as file:
        csv.writer(file).writerows(edit_rows(read_csv_cells(survey_directory / VIAME_PATH)))
    with pytest.raises(InputError, match=cause):
        report(survey_directory, corrections=path)
    assert read_output_files(report(survey_directory).report.parent) == expected
    if cause == "It contains no detection":
        report(survey_directory, corrections=path, force=True)
        assert read_fish_counts(survey_directory) == [0] * 12


def test_coco_file_that_is_filtered_by_score_is_rejected(survey, tmp_path):
    for index in range(4):
        image = draw_school(3)
        image[40:56, 20:50, 0] = 160 + 10 * index  # a fish with a lower score
        save_image(tmp_path / f"photos/{index}.png", image)
    coco = read_coco(directory := survey("out", tmp_path / "photos"))
    max_score = max(item["score"] for item in coco["annotations"])
    coco["annotations"] = [item for item in coco["annotations"] if item["score"] == max_score]
    with pytest.raises(InputError, match=r"delete 4 of the 16 .* filtered by score"):
        import_coco(directory, coco)
    report(directory, corrections=tmp_path / "edited.json", force=True)
    assert read_maxima(directory) == {("photos", "fish"): (3, "no")}
    assert "nothing was changed" in import_coco(directory, coco)[0]


def test_lost_detections_are_distinguished_from_deleted_tracks():
    rng, false_alarm_count = random.Random(0), 0

    def find_cause(rows, is_missing):
        return find_loss_cause([ExportedDetection(*row[1:], is_missing(*row)) for row in rows])

    for _ in range(100):
        starts = {track: rng.randrange(200) for track in range(40)}
        rows = sorted(
            (start + step, track, rng.uniform(0.5, 1))
            for track, start in starts.items()
            for step in range(rng.randint(1, 9))
        )
        deleted = set(rng.sample(range(40), 6))
        false_alarm_count += bool(find_cause(rows, lambda _, track, __, d=deleted: track in d))
        cause = find_cause(rows, lambda _, track, score, d=deleted: track in d or score < 0.6)
        assert cause is not None
        last_scores = {track: score for _, track, score in rows}
        filtered = set(sorted(last_scores, key=last_scores.get)[:5])
        assert find_cause(rows, lambda _, track, __, f=filtered: track in f) is not None
    assert false_alarm_count <= 10


@pytest.mark.parametrize("keeps_revision", [False, True])
def test_unedited_export_undoes_no_later_review(survey_directory, keeps_revision):
    with open_session(survey_directory) as session:
        first, fin, *_ = (animal["key"] for animal in session.get_frame(0, 4)["animals"])
        session.apply_action("rename", targets=[first], name="eel")
        addition = session.apply_action("add", frame=[1, 0], box=[5, 100, 30, 115], name="ray")
        confirm_frame(session, 0, 4)
        coco = read_coco(report(survey_directory).report.parent)
        session.undo_change(addition["change"])
        session.apply_action("delete", targets=[fin], whole_track=True)
        session.apply_action("rename_class", old_name="eel", name="Muraena")
    expected = read_output_files(report(survey_directory).report.parent)
    notes = import_coco(survey_directory, coco if keeps_revision else coco | {"info": {}})
    assert "nothing was changed" in notes[-1]
    assert read_output_files(survey_directory) == expected


def test_drawn_animal_is_deleted_only_by_file_that_is_known_to_have_had_it(survey_directory):
    with open_session(survey_directory) as session:
        session.apply_action("add", frame=[1, 0], box=[5, 100, 30, 115], name="fish")
    coco = read_coco(report(survey_directory).report.parent)
    coco["annotations"] = [item for item in coco["annotations"] if item["score"] < 1]
    assert "they were kept" in import_coco(survey_directory, coco | {"info": {}})[0]
    assert read_fish_counts(survey_directory)[0] == 3
    import_coco(survey_directory, coco)
    assert read_fish_counts(survey_directory)[0] == 2


def test_export_of_other_model_gives_only_its_confirmed_frames(survey, survey_directory, tmp_path):
    with open_session(survey_directory) as session:
        confirm_frame(session, 0, 0)
        confirm_frame(session, 0, 4)
    coco = read_coco(report(survey_directory).report.parent)
    other = survey(
        "other", tmp_path / "study", detector=ColourDetector(digest="new"), threshold=0.2
    )
    assert "comes from another model" in import_coco(other, coco)[0]
    assert read_fish_counts(other) == [2, 3, 3, 3, 3, 4, 4, 4, 3, 3, 3, 3]
    rows = read_csv_rows(other / "counts.csv")
    assert [index for index, row in enumerate(rows) if row["confirmed"] == "yes"] == [0, 4]


def test_viame_export_of_other_model_deletes_nothing(survey, survey_directory, tmp_path):
    other = survey(
        "other", tmp_path / "study", detector=ColourDetector(digest="new"), threshold=0.2
    )
    expected = read_fish_counts(other)
    notes = report(other, corrections=survey_directory / VIAME_PATH).notes
    assert "comes from another model" in notes[0]
    assert read_fish_counts(other) == expected


def test_exported_confirmation_does_not_confirm_edited_image(survey_directory):
    with open_session(survey_directory) as session:
        confirm_frame(session, 0, 0)
    coco = read_coco(report(survey_directory).report.parent)
    del coco["annotations"][0]
    assert "It confirmed 0 images" in import_coco(survey_directory, coco)[0]
    assert not any(
        row["confirmed"] == "yes" for row in read_csv_rows(survey_directory / "counts.csv")
    )


def test_viame_attribute_confirms_its_frame(survey_directory, tmp_path):
    rows = read_csv_cells(survey_directory / VIAME_PATH)
    next(row for row in rows[2:] if row[2] == "4").append("(atr) confirmed true")
    with (path := tmp_path / "a.mp4.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    report(survey_directory, corrections=path)
    assert read_maxima(survey_directory)["a.mp4", "fish"] == (3, "yes")


def test_coco_of_one_video_round_trips_in_dive_layout(survey_directory):
    """DIVE renames the images, omits their sizes and the metadata, and keeps one ring of a mask."""
    coco = read_coco(survey_directory / "sequences/a.mp4")
    assert coco["videos"] == [{"id": 1, "name": "a.mp4", "annotation_fps": 2}]
    assert coco["annotations"][0]["attributes"] == {"track_id": 1, "keyframe": True}
    coco["info"] = {"dive_extensions": []}
    coco["images"] = [
        {
            "id": image["id"],
            "file_name": f"frame_{index:06}.jpg",
            "frame_index": index,
            "video_id": 1,
        }
        for index, image in enumerate(coco["images"])
    ]
    assert "nothing was changed" in import_coco(survey_directory, coco)[0]
    coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] != 1]
    import_coco(survey_directory, coco | {"images": coco["images"][1:]})
    assert read_fish_counts(survey_directory)[:2] == [0, 2]


def test_photo_that_dive_cannot_read_keeps_its_fish(survey, tmp_path):
    for name in ("a.png", "b.webp"):
        save_image(tmp_path / "photos" / name, draw_school(4))
    rows = read_csv_cells((directory := survey("out", tmp_path / "photos")) / "detections.csv")
    with (path := tmp_path / "edited.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row for row in rows if row[1] != "b.webp")
    assert "nothing was changed" in report(directory, corrections=path).notes[0]


def test_polygon_of_class_map_is_rejected(survey, tmp_path):
    path = save_image(tmp_path / "a.png", draw_school(1))
    coco = add_box(
        read_coco(directory := survey("out", path, detector=make_joint_detector())),
        1,
        [40, 30, 20, 20],
    )
    coco["annotations"][-1]["category_id"] = 3
    with pytest.raises(InputError, match="comes from the model's class map"):
        import_coco(directory, coco)


def test_mask_of_which_dive_kept_one_part_is_unchanged(survey, tmp_path):
    class SplitMaskDetector(ColourDetector):
        def __call__(self, image, min_score):
            (prediction := super().__call__(image, min_score)).masks[..., 100:140] = 0
            return prediction

    image = draw_school(0)
    image[10:50, 20:100, 0] = 255
    directory = survey("out", save_image(tmp_path / "a.png", image), detector=SplitMaskDetector())
    coco = read_coco(directory)
    del coco["annotations"][0]["segmentation"][1]
    assert "nothing was changed" in import_coco(directory, coco)[0]


def test_colleagues_export_confirms_only_their_frames(survey_directory, tmp_path):
    copy = shutil.copytree(survey_directory, tmp_path / "copy")
    with open_session(survey_directory) as session:
        session.apply_action("add", frame=[1, 2], box=[5, 100, 30, 115], name="ray")
    with open_session(copy) as session:
        fin = session.get_frame(0, 4)["animals"][1]["key"]
        session.apply_action("delete", targets=[fin], whole_track=True)
        for row in (2, 4):  # the first contradicts the ray
            confirm_frame(session, 0, row)
    report(survey_directory, corrections=report(copy).report.with_name("annotations.json"))
    assert read_fish_counts(survey_directory) == [2] * 12
    rows = read_csv_rows(survey_directory / "counts.csv")
    assert [index for index, row in enumerate(rows) if row["confirmed"] == "yes"] == [4]
