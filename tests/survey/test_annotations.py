"""A review outlives its model, merges with a colleague's, and confirms only what a person did."""

import random
import shutil
import sqlite3
from collections import Counter
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image

from helpers.review_session import confirm_displayed, confirm_frame, open_session, read_maxima
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import (
    draw_school,
    encode_video,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import InputError, predict, report
from undersea.survey.store import Store


class ShiftedDetector(ColourDetector):
    """Another model: its boxes are shifted, its scores higher, and it misses the first fish."""

    def __init__(self):
        super().__init__(digest="another")

    def __call__(self, image, min_score):
        prediction = super().__call__(image, min_score)
        if not len(prediction.boxes):
            return prediction
        keep = prediction.boxes[:, 1] > 25
        boxes, scores, labels, masks = (array[keep] for array in prediction[:4])
        return type(prediction)(boxes + 2, np.maximum(scores, 0.6), labels, masks)


def get_keys(session, row, deployment=0):
    return [item["key"] for item in session.get_frame(deployment, row)["animals"] if item["counts"]]


def read_confirmed_counts(directory):
    """Return the nonzero counts of each confirmed image."""
    return {
        (row["file"], row["seconds"]): {
            name[6:]: int(value)
            for name, value in row.items()
            if name.startswith("count_") and value != "0"
        }
        for row in read_csv_rows(directory / "counts.csv")
        if row["confirmed"] == "yes"
    }


def replace_model(directory, detector):
    inputs = directory.parent / "study"
    return predict(inputs, directory, detector=detector, replace_model=True, progress=False)


def test_replace_model_keeps_confirmed_frames_names_and_deletions(survey_directory, survey):
    with open_session(survey_directory) as session:
        _, fin, second = get_keys(session, 4)
        session.apply_action("delete", targets=[fin], whole_track=True)
        session.apply_action("rename", targets=[second], whole_track=True, name="eel")
        session.apply_action("delete", targets=get_keys(session, 0)[:1])
        confirm_frame(session, 0, 4)
    with pytest.raises(InputError, match="--replace-model"):
        survey("out", survey_directory.parent / "study", detector=ShiftedDetector())

    notes = replace_model(survey_directory, ShiftedDetector()).notes
    assert read_confirmed_counts(survey_directory) == {("a.mp4", "2.0"): {"fish": 1, "eel": 1}}
    # Elsewhere the new model counts the faint fish instead of the first, and the fin stays deleted.
    rows = read_csv_rows(survey_directory / "counts.csv")[:12]
    assert {(row["count_fish"], row["count_eel"]) for row in rows} == {("1", "1")}
    (unmatched,) = read_csv_rows(survey_directory / "unmatched.csv")
    assert (unmatched["action"], unmatched["frame"], unmatched["reviewer"]) == (
        "delete",
        "0",
        "Ana",
    )
    assert "no detection for 1 decision" in notes[0]
    assert replace_model(survey_directory, ShiftedDetector()).was_finished


def test_replace_model_rejects_missing_footage(survey_directory):
    (survey_directory.parent / "study/a.mp4").unlink()
    expected = read_output_files(survey_directory)
    with pytest.raises(InputError, match=r"would lose its results: a\.mp4"):
        replace_model(survey_directory, ShiftedDetector())
    assert read_output_files(report(survey_directory).report.parent) == expected


def test_deleted_duplicate_does_not_delete_its_animal_in_another_model(survey, tmp_path):
    class DuplicatingDetector(ColourDetector):
        def __call__(self, image, min_score):
            prediction = super().__call__(image, min_score)
            boxes, *others = (np.repeat(array, 2, 0) for array in prediction[:4])
            return type(prediction)(boxes + np.array([[0], [1.5]]), *others)

    path = save_image(tmp_path / "study/a.png", draw_school(1))
    directory = survey(
        "out", path.parent, detector=DuplicatingDetector(digest="duplicating"), tile=0
    )
    with open_session(directory) as session:
        session.apply_action("delete", targets=get_keys(session, 0)[1:])
    replace_model(directory, ColourDetector())
    assert read_maxima(directory) == {("study", "fish"): (1, "no")}


def test_merge_keeps_authors_and_reopens_only_disputed_frames(survey_directory, tmp_path):
    copy = shutil.copytree(survey_directory, tmp_path / "copy")
    with open_session(survey_directory) as session:
        for row in (0, 4):
            confirm_frame(session, 0, row)
        session.apply_action("add", frame=[1, 1], box=[232, 131, 268, 149], name="eel")
    with open_session(copy) as session:
        session.apply_action("delete", "Ben", targets=get_keys(session, 4)[1:2])
        session.apply_action("add", "Ben", frame=[1, 1], box=[234, 130, 270, 150], name="eel")
        for row in (0, 2, 4):
            confirm_frame(session, 0, row, "Ben")

    notes = report(survey_directory, corrections=copy).notes
    assert "Merged 5 changes by Ben" in notes[0]
    assert "disagree on 1 confirmed image" in notes[1]
    assert list(read_confirmed_counts(survey_directory)) == [("a.mp4", "0.0"), ("a.mp4", "1.0")]
    assert read_maxima(survey_directory)["a.mp4", "eel"] == (1, "no")  # two boxes of one animal
    log = read_csv_rows(survey_directory / "review_log.csv")
    assert Counter(row["reviewer"] for row in log) == {"Ana": 3, "Ben": 5}

    expected = read_output_files(survey_directory)
    assert "nothing was changed" in report(survey_directory, corrections=copy).notes[0]
    assert read_output_files(survey_directory) == expected
    with open_session(survey_directory) as session:
        assert session.get_overview()["deployments"][0]["reopened"] == [4]
        confirm_frame(session, 0, 4)
        assert session.get_overview()["deployments"][0]["reopened"] == []


def test_failed_merge_changes_nothing(survey_directory, tmp_path, monkeypatch):
    with open_session(copy := shutil.copytree(survey_directory, tmp_path / "copy")) as session:
        confirm_frame(session, 0, 0)

    def raise_disk_error(*_):
        raise sqlite3.OperationalError("disk I/O error")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "add_frame_rates", raise_disk_error)  # after the changes are inserted
        with pytest.raises(InputError, match="disk I/O error"):
            report(survey_directory, corrections=copy)
    assert not read_confirmed_counts(report(survey_directory).report.parent)


def test_merge_from_other_sampling_rate_and_other_footage(survey, survey_directory, tmp_path):
    other = survey("other", tmp_path / "study", fps=1)
    with open_session(survey_directory) as session:
        confirm_frame(session, 0, 5)
    report(other, corrections=survey_directory)
    assert read_confirmed_counts(other) == {("a.mp4", "2.5"): {"fish": 3}}
    with pytest.raises(InputError, match="has none of the footage"):
        report(survey("unrelated"), corrections=survey_directory)


@pytest.mark.parametrize("action", ["undo", "delete", "rename"])
def test_change_to_confirmed_frame_reopens_it_until_reverted(survey_directory, action):
    with open_session(survey_directory) as session:
        deletion = session.apply_action("delete", targets=get_keys(session, 4)[1:2])["change"]
        confirm_frame(session, 0, 4, "Ben")
        if action == "undo":
            result = session.undo_change(deletion)
        else:
            result = session.apply_action(action, targets=get_keys(session, 4)[:1], name="eel")
        assert "reopened 1 confirmed frame" in result["summary"]
        assert session.get_frame(0, 4)["confirmed"] is None
        assert len(get_keys(session, 4)) == {"undo": 3, "delete": 1, "rename": 2}[action]
        (session.redo_change if action == "undo" else session.undo_change)(result["change"])
        assert (session.get_frame(0, 4)["confirmed"], len(get_keys(session, 4))) == ("Ben", 2)


def test_name_that_only_faint_detections_keep_is_not_reported(survey_directory):
    with open_session(survey_directory) as session:
        (faint,) = (item for item in session.get_frame(0, 0)["animals"] if not item["counts"])
        session.apply_action("rename", targets=[faint["key"]], whole_track=True, name="Lbrus")
        session.apply_action("rename", targets=[faint["key"][:3]], name="Labrus")
    report(survey_directory)
    assert "Lbrus" not in (survey_directory / "maxn.csv").read_text("utf-8")


def test_class_rename_merges_names_and_keeps_confirmations(survey_directory):
    with open_session(survey_directory) as session:
        for key, name in zip(get_keys(session, 0), ["Lbrus", "Labrus"], strict=True):
            session.apply_action("rename", targets=[key], whole_track=True, name=name)
        confirm_frame(session, 0, 0)
        session.apply_action("rename_class", old_name="Lbrus", name="Labrus")
        session.apply_action("rename_class", old_name="fish", name="Pisces")
    report(survey_directory)
    assert read_maxima(survey_directory) == {
        ("a.mp4", "Labrus"): (2, "yes"),
        ("a.mp4", "Pisces"): (1, "no"),
        ("photos", "Pisces"): (3, "no"),
    }
    classes = {row["class"] for row in read_csv_rows(survey_directory / "maxn.csv")}
    assert classes.isdisjoint({"fish", "Lbrus"})


def test_zero_is_confirmed_only_without_unnamed_animals(survey_directory):
    def read_zero_status():
        rows = read_csv_rows(report(survey_directory).report.with_name("maxn.csv"))
        (row,) = (row for row in rows if (row["deployment"], row["class"]) == ("photos", "eel"))
        return row["maxn"], row["confirmed"]

    with open_session(survey_directory) as session:
        session.apply_action("rename", targets=get_keys(session, 0)[:1], name="eel")
        confirm_frame(session, 1, 1)
        assert read_zero_status() == ("0", "no")
        session.apply_action("rename", targets=get_keys(session, 1, 1), name="ray")
        confirm_frame(session, 1, 1)
        assert read_zero_status() == ("0", "no")  # the other photo has an unnamed fish
        session.apply_action("rename", targets=get_keys(session, 0, 1), name="ray")
        assert read_zero_status() == ("0", "yes")


def test_tables_and_report_say_who_did_what(survey_directory):
    with open_session(survey_directory) as session:
        session.apply_action(
            "rename", targets=get_keys(session, 4)[1:2], whole_track=True, name="eel"
        )
        confirm_frame(session, 0, 5, "<b>Ben")
    page = report(survey_directory).report.read_text("utf-8")
    assert "2 reviewers named 4 detections, deleted 0 and added 0, and confirmed 2 of the 3" in page
    assert "<td>&lt;b&gt;Ben</td>" in page
    (eel,) = (row for row in read_csv_rows(survey_directory / "maxn.csv") if row["maxn"] == "1")
    assert (eel["seconds"], eel["first_seconds"], eel["confirmed_by"]) == ("2.5", "2.0", "<b>Ben")
    columns = "class", "first_seconds", "last_seconds", "frames", "named_by"
    assert [
        [row[key] for key in columns] for row in read_csv_rows(survey_directory / "tracks.csv")
    ] == [
        *[["fish", "0.0", "5.5", "12", ""]] * 2,
        ["eel", "2.0", "3.5", "4", "Ana"],
    ]


def test_frame_between_samples_sets_maxn_but_not_means(survey, tmp_path):
    frames = [draw_school(2 if index == 7 else 1) for index in range(25)]
    directory = survey("out", encode_video(tmp_path / "a.mp4", frames), single_frames=True)
    with open_session(directory) as session:
        assert session.get_frame_at(0, 12.5 / 25)["key"] == [1, 1]  # the frame of the sample
        frame = session.get_frame_at(0, 7.5 / 25)
        assert (frame["is_sampled"], len(frame["animals"])) == (False, 1)
        assert (
            session.frame_cache.get_image(session.results.files[0], frame["key"][1])[12, 24, 0]
            > 200
        )
        session.apply_action("add", frame=frame["key"], box=[20, 8, 28, 16], name="fish")
        confirm_displayed(session, session.get_frame_by_key(0, frame["key"]))
        (peak,) = session.get_overview()["deployments"][0]["peaks"]
        assert peak == {"name": "fish", "maxn": 2, "row": 1, "confirmed": True}
    row = read_csv_rows(report(directory).report.with_name("maxn.csv"))[0]
    expected = {"maxn": "2", "frame": "", "seconds": "0.28", "video_frame": "7", "confirmed": "yes"}
    assert (expected | {"mean_count": "1.0", "frames_sampled": "2"}).items() <= row.items()
    assert (directory / row["picture"]).exists()


@pytest.mark.parametrize("source", ["sample", "between samples"])
def test_track_includes_its_annotated_frame_between_samples(survey, tmp_path, source):
    directory = survey("out", encode_video(tmp_path / "a.mp4", [draw_school(1)] * 25))
    with open_session(directory) as session:
        session.apply_action("rename", targets=get_keys(session, 0), whole_track=True, name="eel")
        confirm_displayed(session, session.get_frame_at(0, 7.5 / 25))
        assert session.get_tracks()["total"] == 1
        targets = get_keys(session, 0 if source == "sample" else 1)
        session.apply_action("rename", targets=targets, whole_track=True, name="ray")
        assert read_maxima(report(directory).report.parent) == {("a.mp4", "ray"): (1, "no")}
        session.apply_action("delete", targets=get_keys(session, 0), whole_track=True)
    assert not read_maxima(report(directory).report.parent)


def test_maxn_is_unconfirmed_while_higher_count_is_disputed(survey_directory, tmp_path):
    copy = shutil.copytree(survey_directory, tmp_path / "copy")
    with open_session(survey_directory) as session:
        confirm_frame(session, 0, 4)  # with the fin, 3 fish
    with open_session(copy) as session:
        session.apply_action("delete", "Ben", targets=get_keys(session, 4)[1:2], whole_track=True)
        confirm_frame(session, 0, 0, "Ben")
    report(survey_directory, corrections=copy)
    assert read_maxima(survey_directory)["a.mp4", "fish"] == (2, "no")
    with open_session(survey_directory) as session:
        (maxn,) = session.counts.get_nonzero_maxima(session.counts.timelines[0])
        assert not maxn.is_confirmed
        confirm_frame(session, 0, 4)
    assert read_maxima(report(survey_directory).report.parent)["a.mp4", "fish"] == (2, "yes")


def test_geotagged_photo_keeps_its_review(survey, tmp_path):
    path = save_image(tmp_path / "study/a.png", draw_school(3))
    with open_session(directory := survey("out", path.parent)) as session:
        session.apply_action("rename", targets=get_keys(session, 0), name="eel")
        confirm_frame(session, 0, 0)
    report(directory)
    (exif := Image.Exif())[0x8825] = {1: "S", 2: (12.0, 0.0, 0.0), 3: "E", 4: (130.0, 0.0, 0.0)}
    Image.fromarray(cv2.imread(str(path))[..., ::-1]).save(path, exif=exif)
    assert read_maxima(survey("out", path.parent)) == {("study", "eel"): (3, "yes")}


def test_second_card_at_same_path_keeps_results_of_first(survey, tmp_path):
    def insert_card(*counts):
        for index, count in enumerate(counts):
            save_image(tmp_path / f"card/{index}.png", draw_school(count))
        return survey("out", tmp_path / "card")

    with open_session(insert_card(1, 2)) as session:
        confirm_frame(session, 0, 1)
    assert read_maxima(insert_card(4, 3)) == {
        ("card (earlier)", "fish"): (2, "yes"),
        ("card", "fish"): (4, "no"),
    }


def apply_random_action(session, rng, reviewer, confirmed):
    """Apply an action, and record in ``confirmed`` the counts of each frame that it confirms."""
    frame = session.get_frame(0, rng.choice([0, 4, 5]))
    action = rng.choice(["delete", "accept", "rename", "add", "move", "undo", *["confirm"] * 3])
    if action == "confirm":
        confirm_displayed(session, frame, reviewer)
        counts = Counter(animal["name"] for animal in frame["animals"] if animal["counts"])
        confirmed.append((("a.mp4", str(frame["key"][1] / 2)), dict(counts)))
    elif action == "undo":
        if history := session.get_overview()["history"]:
            change = rng.choice(history)
            toggle = session.undo_change if change["is_active"] else session.redo_change
            toggle(change["id"], reviewer)
    elif frame["animals"]:
        animal, offset = rng.choice(frame["animals"]), rng.choice([1, 60])
        request = {"name": rng.choice(["eel", "ray"]), "whole_track": rng.random() < 0.3}
        box = [value + offset * (index % 2 == 0) for index, value in enumerate(animal["box"])]
        with suppress(InputError):  # the box may be outside the image
            session.apply_action(
                action, reviewer, frame=frame["key"], targets=[animal["key"]], box=box, **request
            )


@pytest.mark.parametrize("seed", range(4))
def test_confirmed_counts_are_independent_of_merge_order_kills_and_model(
    survey_directory, tmp_path, seed
):
    rng, confirmed = random.Random(seed), []
    directories = [
        survey_directory,
        *(shutil.copytree(survey_directory, tmp_path / name) for name in "bc"),
    ]
    replace_model(directories[2], ShiftedDetector())
    for _ in range(4):
        directory, other = rng.sample(directories, 2)
        with open_session(directory) as session:
            for _ in range(6):
                apply_random_action(session, rng, directory.name, confirmed)
        if rng.random() < 0.5:
            report(other, corrections=directory)

    first, second, third = directories
    with open_session(third) as session:  # so that at least one frame is undisputed
        confirm_frame(session, 0, 11)
        confirmed.append((("a.mp4", "5.5"), Counter(key[3] for key in get_keys(session, 11))))
    killed = ShiftedDetector()
    killed.interrupt_at = rng.randint(1, 12)
    with pytest.raises(KeyboardInterrupt):
        replace_model(second, killed)
    for target, source in [(second, third), (second, first), (first, second), (third, first)]:
        report(target, corrections=source)
    replace_model(second, killed)
    expected = read_confirmed_counts(first)
    assert read_confirmed_counts(second) == read_confirmed_counts(third) == expected
    assert all(item in confirmed for item in expected.items())  # a person saw exactly these counts
