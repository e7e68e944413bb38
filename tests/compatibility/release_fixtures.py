"""Extract the archives in ``fixtures/`` and compare outputs, without importing torch."""

import csv
import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import undersea

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")

# Commit 0f5b97a wrote a count for the cover class. Cover classes no longer have one.
REMOVED_COLUMN = "count_récif"


def extract_fixture(name, output_directory):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / f"{name}.zip") as archive:
        archive.extractall(output_directory)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def remove_column(rows, column_name):
    index = rows[0].index(column_name)
    return [row[:index] + row[index + 1 :] for row in rows]


def read_store_property(survey_directory, name):
    """Return the JSON value that ``survey.sqlite`` holds for the property ``name``."""
    with closing(sqlite3.connect(Path(survey_directory, "survey.sqlite"))) as database:
        query = "SELECT json FROM properties WHERE name = ?"
        return json.loads(database.execute(query, [name]).fetchone()[0])


def assert_contains_items(actual, expected):
    """Assert that ``actual`` has each item of ``expected``. A later release may add keys."""
    assert {key: actual[key] for key in expected if key in actual} == expected


def subtract_logits(scores, thresholds):
    """Return ``scores`` on the scale of a loaded model, where ``thresholds`` are 0.5."""
    scores, thresholds = np.array(scores), np.array(thresholds)
    return 1 / (1 + (1 / scores - 1) / (1 / thresholds - 1))


def assert_model_reproduces_survey(weights, expected_directory):
    """Survey ``image.png`` with ``weights``, and compare with ``expected_directory``.

    Coordinates, scores and cover have a tolerance, because kernels differ between CPUs.
    """
    options = {"device": "cpu", "precision": "float32", "tile": 0, "threshold": 0.3}
    undersea.predict("image.png", "survey", weights=weights, progress=False, **options)
    expected_directory = Path(expected_directory)

    expected_info = read_json(expected_directory / "model_info.json")
    stored_info = read_store_property("survey", "model")
    counts, maxn = expected_info.pop("count_thresholds"), expected_info.pop("maxn_thresholds")
    assert_contains_items(stored_info, expected_info)
    assert stored_info["count_thresholds"] == [0.5] * len(counts)
    assert stored_info["maxn_thresholds"] == pytest.approx(subtract_logits(maxn, counts))
    expected_maxn = read_csv(expected_directory / "maxn.csv")
    column_count = len(expected_maxn[0])  # a later release may append columns
    assert [row[:column_count] for row in read_csv("survey/maxn.csv")] == expected_maxn

    header, row = read_csv("survey/counts.csv")
    expected_counts = remove_column(read_csv(expected_directory / "counts.csv"), REMOVED_COLUMN)
    assert header == expected_counts[0]
    for column_name, cell, expected_cell in zip(header, row, expected_counts[1], strict=True):
        if column_name.startswith("cover_"):
            assert float(cell) == pytest.approx(float(expected_cell), abs=0.05), column_name
        else:
            assert cell == expected_cell, column_name

    coco = read_json("survey/annotations.json")
    expected_coco = read_json(expected_directory / "annotations.json")
    assert coco["categories"] == expected_coco["categories"]
    for actual, expected in zip(coco["annotations"], expected_coco["annotations"], strict=True):
        assert actual["category_id"] == expected["category_id"]
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)
        assert actual["bbox"] == pytest.approx(expected["bbox"], abs=0.11)
        assert actual["area"] == pytest.approx(expected["area"], rel=0.01)
