"""Migrate surveys that commit 88d0fca made from synthetic footage, with a stub detector."""

import hashlib
import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import (
    draw_school,
    read_csv_cells,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import InputError, predict, report

DETECTOR_OPTIONS = {"digest": hashlib.sha256(b"1").hexdigest()[:12]}


@pytest.fixture
def root(tmp_path):
    """The directory with the old surveys and their footage."""
    with zipfile.ZipFile(Path(__file__).with_name("release_0_1.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def read_outputs(directory):
    """Return the outputs that release 0.1 also wrote, excluding the photos' paths."""
    coco = json.loads((directory / "annotations.json").read_bytes())
    for image in coco["images"]:
        image.pop("path", None)
        image.pop("video_id", None)
    for annotation in coco["annotations"]:
        annotation.pop("track_id", None)
        annotation.pop("attributes", None)
    return {
        "coco": [coco[key] for key in ("categories", "images", "annotations")],
        "viame": [  # the first column now links detections into tracks
            [[cell for cell in row[1:] if "SHA-256" not in cell] for row in read_csv_cells(path)]
            for path in sorted(directory.glob("sequences/*/detections.csv"))
        ],
        **{
            name: read_csv_rows(directory / f"{name}.csv") for name in ("counts", "maxn", "skipped")
        },
    }


@pytest.mark.parametrize("name", ["all", "chosen"])
def test_migration_preserves_outputs_without_model_or_footage(root, name):
    expected, images = read_outputs(root / name), read_output_files(root / name, "*.jpg")
    (root / "in").rename(root / ".moved")
    # The MaxN image of the photos is new, and cannot be rendered without them.
    (note,) = report(root / name).notes
    assert note.startswith("The overlays of 1 files, such as a/ring.png, could not be drawn")
    actual = read_outputs(root / name)
    actual["maxn"] = [row for row in actual["maxn"] if row["video"]]  # rows for photos are new
    for key in ("counts", "maxn"):  # these tables have new columns
        actual[key] = [{column: row[column] for column in expected[key][0]} for row in actual[key]]
    assert actual == expected
    assert read_output_files(root / name, "*.jpg") == images

    report(root / name, threshold=0.95)
    assert {row["count_fish"] for row in read_csv_rows(root / name / "counts.csv")} == {"0"}


@pytest.mark.parametrize("name", ["all", "chosen"])
def test_migrated_survey_accepts_new_files_and_backs_up_edited_table(root, name):
    expected, detector = (
        read_csv_rows(root / name / "counts.csv"),
        ColourDetector(**DETECTOR_OPTIONS),
    )
    (root / name / "maxn.csv").write_text("checked")
    save_image(root / "in/z.png", draw_school(4))
    predict(root / "in", root / name, detector=detector, progress=False)
    *actual, new_row = read_csv_rows(root / name / "counts.csv")
    assert [{column: row[column] for column in expected[0]} for row in actual] == expected
    assert (new_row["file"], new_row["count_fish"], detector.call_count) == ("z.png", "4", 1)
    assert (root / name / "edited/maxn.csv").read_text() == "checked"


def test_predict_resumes_interrupted_migrated_survey(root):
    detector = ColourDetector(**DETECTOR_OPTIONS)
    predict(root / "in", root / "stopped", detector=detector, progress=False)
    report(root / "all")
    assert read_csv_rows(root / "stopped/counts.csv") == read_csv_rows(root / "all/counts.csv")
    assert detector.call_count == 2


def test_migration_requires_model_when_classes_are_ambiguous(root):
    with closing(sqlite3.connect(root / "stopped/.progress.sqlite")) as database, database:
        settings = json.loads(database.execute("SELECT settings FROM run").fetchone()[0])
        settings["classes"].append("urchin")  # a class with no detections
        database.execute("UPDATE run SET settings = ?", [json.dumps(settings)])
    with pytest.raises(InputError, match="cannot identify the classes"):
        report(root / "stopped")
    detector = ColourDetector(
        **DETECTOR_OPTIONS, classes=settings["classes"], class_ids=[5, 6, 7, 8]
    )
    predict(root / "in", root / "stopped", detector=detector, progress=False)
    coco = json.loads((root / "stopped/annotations.json").read_bytes())
    assert [category["id"] for category in coco["categories"]] == [5, 6, 7, 8]


def test_migrated_survey_counts_renamed_video_once(root):
    detector = ColourDetector(**DETECTOR_OPTIONS)
    predict(root / "in", root / "all", detector=detector, progress=False)
    expected = len(read_csv_rows(root / "all/counts.csv"))
    next((root / "in").rglob("*.mp4")).rename(root / "in/renamed.mp4")
    predict(root / "in", root / "all", detector=detector, progress=False)
    assert (len(read_csv_rows(root / "all/counts.csv")), detector.call_count) == (expected, 0)
