"""Surveys that commit 0f5b97a wrote. This module must not import torch."""

import shutil
from pathlib import Path

import cv2
import pytest
from release_fixtures import (
    REMOVED_COLUMN,
    assert_contains_items,
    extract_fixture,
    read_csv,
    read_json,
    read_store_property,
    remove_column,
)

import undersea
from undersea.inference import ModelInfo

SURVEY_NAMES = ["survey", "boxes"]


class UncallableDetector:
    """A detector with the digest of the survey's model, which fails on any image."""

    workers = 1

    def __init__(self, survey_directory):
        self.info = ModelInfo(**read_store_property(survey_directory, "model"))

    def __call__(self, image, min_score):
        pytest.fail("an image that is already in the store was passed to the detector")


@pytest.fixture(autouse=True)
def _extract_surveys(tmp_path, monkeypatch):
    extract_fixture("survey_0f5b97a", tmp_path)
    monkeypatch.chdir(tmp_path)


def find_tables(directory):
    paths = [*Path(directory).rglob("*.csv"), *Path(directory).rglob("annotations.json")]
    return {path.relative_to(directory).as_posix(): path for path in paths}


def read_tables(directory):
    return {
        name: read_csv(path) if path.suffix == ".csv" else read_json(path)
        for name, path in find_tables(directory).items()
    }


def read_expected_tables(directory):
    tables = read_tables(directory)
    for row in tables["checkem_count.csv"][1:]:
        if row[1] == "Unknown" and row[2] != "Unknown":  # the genus was guessed from the name
            row[2:4] = "Unknown", " ".join(row[2:4])
    if directory != "boxes":  # whose model has no cover class
        remove_invalid_errors(tables["cover.csv"])
        tables["counts.csv"] = remove_column(tables["counts.csv"], REMOVED_COLUMN)
    return tables


def remove_invalid_errors(cover_table):
    """Clear the standard errors of 0, and those of videos, which are too short to have one."""
    for row in cover_table[1:]:
        for index in map(cover_table[0].index, ["cover_se", "seabed_cover_se"]):
            if row[index - 1] == "0.0" or row[0] in ("drop 1", "tow"):
                row[index] = ""


def delete_tables(directory):
    for path in find_tables(directory).values():
        path.unlink()


def assert_tables_equal(directory, expected_tables):
    """Compare the tables, columns and keys that release 0.2.0 had."""
    actual_tables = read_tables(directory)
    for name, expected in expected_tables.items():
        assert remove_additions(name, actual_tables[name]) == expected, name


def remove_additions(name, table):
    if name == "cover.csv":
        first, last = map(table[0].index, ["checked", "corrected_seabed_cover_high"])
        return [row[:first] + row[last + 1 :] for row in table]
    if name == "maxn.csv":
        return remove_column(remove_column(table, "confirmed_by"), "first_seconds")
    if name.endswith("detections.csv"):
        prefixes = "revision: ", "model: "
        rows = ([cell for cell in row if not cell.startswith(prefixes)] for row in table)
        return [row for row in rows if row != ["# metadata"]]
    if name == "annotations.json":
        for record in (table, table["info"], *table["images"], *table["annotations"]):
            for key in ("videos", "revision", "video_id", "attributes", "confirmed_counts"):
                record.pop(key, None)
    return table


def assert_image_matches(path, expected_image):
    assert cv2.absdiff(cv2.imread(str(path)), expected_image).mean() < 1


@pytest.mark.parametrize("survey_name", SURVEY_NAMES)
def test_report_rebuilds_recorded_tables(survey_name):
    expected_tables = read_expected_tables(survey_name)
    delete_tables(survey_name)
    undersea.report(survey_name)
    assert_tables_equal(survey_name, expected_tables)


def test_report_with_lowest_threshold_and_all_classes_matches_recorded_tables():
    undersea.report("survey", threshold=0.05, classes=[])
    assert_tables_equal("survey", read_expected_tables("expected/low_threshold"))


def test_import_of_older_export_applies_only_its_edits():
    """``pending.json`` predates a deletion, and was exported with other classes and threshold."""
    expected, previous = (
        read_expected_tables(name)["counts.csv"] for name in ("expected/pending_import", "survey")
    )
    undersea.report("survey", corrections="pending.json", reviewer="Reviewer C")
    actual = read_csv("survey/counts.csv")
    # Release 0.2.0 confirmed the edited images, and with one a fish below the current threshold.
    next(row for row in expected if row[0].endswith("récif 3.png"))[6] = "0"
    assert remove_column(actual, "confirmed") == remove_column(expected, "confirmed")
    assert [row[-3] for row in actual] == [row[-3] for row in previous]


def test_report_draws_stored_class_map_on_overlay():
    (overlay_path,) = Path("survey/overlays").rglob("*.jpg")
    expected = cv2.imread(str(overlay_path))
    overlay_path.unlink()
    undersea.report("survey")
    assert_image_matches(overlay_path, expected)


def test_report_without_footage_draws_overlay_from_stored_preview():
    shutil.rmtree("footage")
    Path("survey/.footage.json").unlink()  # its absolute paths could exist on this machine
    undersea.report("survey", all_overlays=False)
    (expected_path,) = Path("expected/without_footage").rglob("*.jpg")
    image_path = "survey" / expected_path.relative_to("expected/without_footage")
    assert_image_matches(image_path, cv2.imread(str(expected_path)))


@pytest.mark.parametrize("survey_name", SURVEY_NAMES)
@pytest.mark.parametrize("property_name", ["settings", "model"])
def test_report_preserves_serialized_fields(survey_name, property_name):
    expected = read_store_property(survey_name, property_name)
    undersea.report(survey_name, threshold=0.7)
    if property_name == "settings":
        expected["threshold"] = 0.7
    assert_contains_items(read_store_property(survey_name, property_name), expected)


def test_merge_of_unmigrated_copy_changes_neither_survey():
    expected_tables, data = (
        read_expected_tables("survey"),
        Path("survey/survey.sqlite").read_bytes(),
    )
    shutil.copytree("survey", "copy")
    assert "nothing was changed" in undersea.report("survey", corrections="copy").notes[0]
    assert_tables_equal("survey", expected_tables)
    assert Path("copy/survey.sqlite").read_bytes() == data


def test_predict_on_same_footage_reuses_stored_results():
    expected_tables = read_expected_tables("survey")
    detector = UncallableDetector("survey")
    delete_tables("survey")
    undersea.predict("footage", "survey", detector=detector, progress=False)
    assert_tables_equal("survey", expected_tables)
