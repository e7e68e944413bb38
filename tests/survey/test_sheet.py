"""The headings and times of a sheet, as people type them."""

import pytest

from undersea import InputError
from undersea.formatting import parse_time
from undersea.survey.deployments import read_sheet
from undersea.survey.deployments.sheet_times import check_against_footage, parse_sheet_time


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text):
        (tmp_path / "a.csv").write_text(text, "utf-8")
        return read_sheet(tmp_path / "a.csv")

    return write_and_read


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("deployment,path,start time,end time", "0:02:30,1:02:30"),
        ("OpCode,File name,Start_Time,Stop", "2:30,62:30"),
        ("sample,folder,startTime (s),TIME END [hh:mm:ss]", "150.00,1:02:30"),
        ("Deployment ID,path,start (min),end", "2.50,62.5 min"),
        ("deployment,path,start,end,start_time", "150 s,3750,09:15"),
    ],
)
def test_headings_and_units_are_recognised(read_text, header, cells):
    (entry,) = read_text(f"{header}\nA,a.mp4,{cells}").entries
    assert (entry.name, entry.rows[0].path, entry.start, entry.end) == ("A", "a.mp4", 150, 3750)


@pytest.mark.parametrize("text", ["NA", "n/a", "-", "#N/A"])
def test_placeholder_is_no_time(read_text, text):
    (entry,) = read_text(f"deployment,path,start,site\nA,a,{text},{text}").entries
    assert (entry.start, entry.rows[0].values) == (None, {"site": text})


def test_names_that_look_equal_are_one_deployment(read_text):
    (entry,) = read_text("deployment,path\nRe\u0301cif\xa01,a\nRécif 1,b").entries
    assert entry.name == "Récif 1"


def test_unused_time_column_is_noted(read_text):
    sheet = read_text("deployment,path,start_lat,start frame,End (UTC)\nA,a,-21.5,120,09:15")
    assert [note.split("'")[1] for note in sheet.notes] == ["start frame", "End (UTC)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,file\na,b", "needs a header row"),
        ("deployment,path\n", "lists no deployments"),
        ("deployment,path\n,a", "row 2 has no deployment"),
        ("deployment,path,start\n\na,b,soon", "row 3 has an invalid start: 'soon' is not a time"),
        ("deployment,path,start\na,b,1\nA,c,2", "row 3 gives a the start 2, but an earlier row"),
        ("deployment,path,start,end\na,b,5,4", "end before it starts"),
        ("deployment,path,depth\na,b,12,5", "a column without a header"),
        ("deployment,path,Site,site\na,b,c,d", "two columns that are named 'site'"),
        ("deployment,path,start\na,b,2.30", "may be seconds, or minutes and seconds"),
        ("deployment,path,start\na,b,1:75", "more than 59"),
        ('deployment,path,end\na,b,"3,600"', "may separate thousands"),
        ("deployment,path,start,end\na,b,09:15,10:15", "09:15 to 10:15 may be the time of day"),
        ("deployment,path,start time\na,b,9:15", "may be the time of day"),
        ("deployment,path,start time,video start\na,b,1,2", "'start time' and 'video start'"),
        ("deployment,path,chapter\na,b,first", "not a whole number"),
    ],
)
def test_read_sheet_rejects_ambiguous_input(read_text, text, message):
    with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
        read_text(text)


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("0:02:30", "30:00:00", "30 hours"),
        ("09:15:00", "10:15:00", "time of day"),
        ("9:15 AM", "10:15 AM", "time of day"),
        ("2", "62", "selects only 60 s"),
        ("0:02", "1:02", "selects only 60 s"),
        ("2.3", "1:00:00", "seconds or minutes"),
        ("0.001736", "1:00:00", "seconds or minutes"),  # a fraction of a day, as Excel stores it
    ],
)
def test_times_that_fit_footage_in_another_unit_are_rejected(start, end, message):
    with pytest.raises(ValueError, match=message):
        check_against_footage(parse_sheet_time(start, None), parse_sheet_time(end, None), 4000)


def test_parse_time_accepts_spreadsheet_formats():
    texts = ["90", "1:30", "0:01:30", "1:30,0", "12:01:30 AM", "1:00 AM"]
    assert list(map(parse_time, texts)) == [90] * 5 + [3600]
