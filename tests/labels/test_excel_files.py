"""A table gives the same result in each file format that Excel saves."""

import csv
import datetime

import numpy as np
import openpyxl
import pytest

from helpers import synthetic_media
from helpers.label_writers import HEIGHT, WIDTH, make_scenes
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import draw_school, encode_video, read_csv_cells, save_image
from undersea import InputError, predict, report
from undersea.fileio.text import read_text
from undersea.labels import read_labels
from undersea.survey.deployments import read_sheet

# The suffix, the encoding and the delimiter.
FILE_FORMATS = [
    (".csv", "utf-8", ","),
    (".csv", "utf-8-sig", ";"),
    (".csv", "cp1252", ","),
    (".csv", "cp1252", ";"),
    (".csv", "utf-16", "\t"),
    (".txt", "utf-16", "\t"),
    (".xlsx", None, None),
]


def write_workbook(path, rows):
    """Write ``rows`` to the second worksheet. A tuple is a value and its number format."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    worksheet = workbook.create_sheet()
    for row_number, row in enumerate(rows, 1):
        for column, value in enumerate(row, 1):
            cell = worksheet.cell(row_number, column)
            if isinstance(value, tuple):
                cell.value, cell.number_format = value
            else:
                cell.value = value
    workbook.save(path)
    return path


@pytest.fixture(params=FILE_FORMATS, ids=str)
def write_table(request, tmp_path):
    suffix, encoding, delimiter = request.param

    def write_rows(rows):
        path = tmp_path / f"table{suffix}"
        if suffix == ".xlsx":
            (tmp_path / "~$table.xlsx").write_bytes(b"\x05owner")  # Excel's lock file
            return write_workbook(path, rows)
        decimal_mark = "," if delimiter == ";" else "."
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(
                [
                    str(cell).replace(".", decimal_mark) if type(cell) is float else cell
                    for cell in row
                ]
                for row in rows
            )
        return path

    return write_rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "Ñ;Ñ", "12°S", "€", "“São Tomé”", "coding: utf-16 µm"])
def test_read_text_decodes_short_files(text, encoding, tmp_path):
    (tmp_path / "a.csv").write_text(text, encoding)
    assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("name", ["Día 1", "Ærø", "Müller\u2019s reef", "12°S, 3°W"])
def test_short_sheet_keeps_accents(name, write_table):
    rows = [["Étude; 2024, v2"], [], ["deployment", "path", "depth, m"], [name, "é.mp4", 12.5]]
    (entry,) = read_sheet(write_table(rows)).entries
    (row,) = entry.rows
    assert (entry.name, row.path, row.number, row.values) == (
        name,
        "é.mp4",
        4,
        {"depth, m": "12.5"},
    )


def test_viame_file_returns_boxes(write_table, tmp_path):
    make_scenes(0)[0].save(tmp_path)
    write_table(
        [["# 1: Track-id"], [1, "épave 0.png", 0, 1.5, 2.5, 30.5, 20.5, 1, -1, "mérou", 0.9]]
    )
    data = read_labels(tmp_path)
    assert (data.classes, data.problems) == (["mérou"], [])
    assert data.records[0]["annotations"][0]["bbox"] == [1.5, 2.5, 29, 18]


def test_viame_corrections_rename_detection(write_table, tmp_path):
    survey = tmp_path / "survey"
    predict(
        save_image(tmp_path / "photos/é.png", draw_school(2)).parent,
        survey,
        detector=ColourDetector(),
    )
    *unchanged, last = read_csv_cells(survey / "detections.csv")
    report(survey, corrections=write_table([*unchanged, [*last[:9], "mérou", 1]]))
    (counts,) = synthetic_media.read_csv_rows(survey / "counts.csv")
    assert (counts["count_fish"], counts["count_mérou"]) == ("1", "1")


def test_coralnet_file_returns_points(write_table, tmp_path):
    make_scenes(0)[0].save(tmp_path)
    write_table([["Name", "Row", "Column", "Label"], ["épave 0.png", 3, 40, "éponge"]])
    data = read_labels(tmp_path)
    assert (data.classes, data.records[0]["points"].tolist()) == (["éponge"], [[3, 40, 0]])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (90, 90),
        ((datetime.time(1, 30), "h:mm"), 90),  # how Excel stores a typed 1:30
        ((datetime.time(0, 1, 30), "h:mm:ss"), 90),
        ((datetime.time(1, 30), "h:mm:ss"), 5400),
        ((datetime.time(0, 1, 30, 500_000), "mm:ss.0"), 90.5),
        ((datetime.timedelta(minutes=61), "[h]:mm:ss"), 3660),
    ],
)
def test_workbook_time_reads_as_displayed(cell, expected, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["deployment", "path", "end"], ["A", "a", cell]])
    assert read_sheet(path).entries[0].end == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (3.0, "3"),
        (0.1 + 0.2, "0.3"),
        (20240301091500, "20240301091500"),
        ((7, "000"), "007"),
        ((0.45, "0%"), "45%"),
        (True, "TRUE"),
        (datetime.date(2024, 3, 1), "2024-03-01"),
        ((datetime.datetime(2024, 3, 1, 9, 15), "m/d/yy hh:mm"), "2024-03-01 09:15"),
    ],
)
def test_workbook_value_reads_as_text(cell, expected, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["deployment", "path", "note"], ["A", "a", cell]])
    assert read_sheet(path).entries[0].rows[0].values == {"note": expected}


@pytest.mark.parametrize("timestamp", [(datetime.time(0, 0, 0, 400_000), "mm:ss.0"), "00:00.4"])
def test_viame_timestamp_from_excel_gives_frame_rate(timestamp, tmp_path):
    encode_video(tmp_path / "dive.mp4", [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * 6, rate=10)
    write_workbook(tmp_path / "dive.xlsx", [[1, timestamp, 2, 1, 1, 5, 5, 1, -1, "eel", 1]])
    assert read_labels(tmp_path).records[0]["image_id"] == "dive.mp4/frame000004.jpg"


def test_table_in_two_file_formats_is_read_once(tmp_path):
    make_scenes(0)[0].save(tmp_path)
    row = [1, "épave 0.png", 0, 1, 1, 5, 5, 1, -1, "eel", 1]
    write_workbook(tmp_path / "a.xlsx", [row])
    (tmp_path / "a.csv").write_text(",".join(map(str, row)), "utf-8")
    data = read_labels(tmp_path)
    assert len(data.records[0]["annotations"]) == 1
    assert "a.xlsx is not read" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.xlsx", "is not a readable .xlsx workbook"),
        ("a.xls", "save it as .xlsx or CSV"),
        ("a.csv", "is not UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_unreadable_sheet_raises(name, cause, tmp_path):
    (tmp_path / name).write_bytes(b"deployment,path\n\x81,a")
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        read_sheet(tmp_path / name)
