"""Stereo rigs, incomplete footage and copies, from the plan to the tables."""

import shutil

import av
import pytest

from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import draw_school, read_csv_rows, save_image
from undersea import InputError, predict
from undersea.cli import main


def write_clip(path, counts, second=None, track_count=1):
    """Write a video that shows each of ``counts`` for 2 s, from ``second`` after 08:00."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        if second is not None:
            container.metadata["creation_time"] = f"2024-05-05T08:00:{second:02}Z"
        streams = [
            container.add_stream("h264", 2, width=160, height=64) for _ in range(track_count)
        ]
        for stream in streams:
            for count in (count for count in counts for _ in range(4)):
                frame = av.VideoFrame.from_ndarray(draw_school(count), "bgr24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


@pytest.fixture
def cards(tmp_path):
    """One drop of a stereo rig, whose first two seconds are on deck."""
    write_clip(tmp_path / "cards/drop1/Left_MAH00354.MP4", [9, 1], 0)
    write_clip(tmp_path / "cards/drop1/Left_MAH00355.MP4", [3, 2], 4)
    write_clip(tmp_path / "cards/drop1/Right_MAH00343.MP4", [8, 1], 1)
    write_clip(tmp_path / "cards/drop1/Right_MAH00344.MP4", [4, 2], 5)
    return tmp_path / "cards"


@pytest.fixture
def run_sheet(tmp_path):
    """A function that returns the MaxN and ``read_in_full`` of each deployment, and the result."""

    def run_survey(text=None):
        if text:
            (tmp_path / "sheet.csv").write_text(text)
        options = {"deployments": text and tmp_path / "sheet.csv", "single_frames": True}
        result = predict(tmp_path / "cards", tmp_path / "out", detector=ColourDetector(), **options)
        rows = [row for row in read_csv_rows(tmp_path / "out/maxn.csv") if row["class"] == "fish"]
        return {row["deployment"]: (int(row["maxn"]), row["read_in_full"]) for row in rows}, result

    return run_survey


def test_maxn_is_of_first_camera(cards, run_sheet, tmp_path):
    maxima, result = run_sheet("deployment,path,start\nA,cards/drop1,2")
    assert (maxima, result.image_count) == ({"A": (3, "yes")}, 12)
    unused = [row["file"] for row in read_csv_rows(tmp_path / "out/passed_over.csv")]
    assert unused == ["drop1/Right_MAH00343.MP4", "drop1/Right_MAH00344.MP4"]

    rows = "A,cards/drop1/Right_MAH00343.MP4,R001,2\nA,cards/drop1/Left_MAH00354.MP4,L002,3"
    assert run_sheet(f"deployment,path,camera,start\n{rows}")[0] == {"A": (4, "yes")}
    assert read_csv_rows(tmp_path / "out/maxn.csv")[0]["camera"] == "R001"


def test_rig_without_sheet_is_noted(cards, run_sheet):
    maxima, result = run_sheet()
    assert list(maxima) == ["drop1/Left_MAH00354.MP4", "drop1/Right_MAH00343.MP4"]
    assert "cameras side by side" in result.notes[0]


def test_ambiguous_cameras_stop_until_sheet_decides(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/x/a.mp4", [9, 1])
    write_clip(tmp_path / "cards/y/a.mp4", [8, 2])
    with pytest.raises(InputError, match=r"(?s)A \(row 2\): x/a\.mp4 and y/a\.mp4.*`camera`"):
        run_sheet("deployment,path,start\nA,cards,2")
    template = "deployment,path,start,{}\nA,cards/x,2,1\nA,cards/y,2,2"
    assert run_sheet(template.format("camera"))[0] == {"A": (1, "yes")}
    assert run_sheet(template.format("chapter"))[0] == {"A": (8, "yes")}


def test_cameras_in_separate_rows_of_one_directory_are_ambiguous(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/GX010001.MP4", [9, 1])
    write_clip(tmp_path / "cards/GX010007.MP4", [8, 2])
    with pytest.raises(InputError, match="have no clocks"):
        run_sheet("deployment,path,start\nA,cards/GX010001.MP4,2\nA,cards/GX010007.MP4,2")


def test_card_that_was_not_erased_is_rejected(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/A/GX010001.MP4", [9, 5], 0)
    shutil.copytree(tmp_path / "cards/A", tmp_path / "cards/B")
    write_clip(tmp_path / "cards/B/GX010002.MP4", [9, 1], 50)
    template = "deployment,path,start,end\nA,cards/A,2,4\nB,cards/B{},2,4"
    with pytest.raises(
        InputError, match=r"ambiguous:\s+B \(row 3\): B/GX010001.MP4 is a copy of A/"
    ):
        run_sheet(template.format(""))
    assert run_sheet(template.format("/GX010002.MP4"))[0] == {"A": (5, "yes"), "B": (1, "yes")}


def test_start_after_test_clip_is_ambiguous(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/GX010001.MP4", [0], 0)
    write_clip(tmp_path / "cards/GX010002.MP4", [9, 9, 9, 1], 5)
    with pytest.raises(InputError, match=r"stopped before GX010002\.MP4"):
        run_sheet("deployment,path,start\nA,cards,6")
    assert run_sheet("deployment,path,start\nA,cards/GX010002.MP4,6")[0]["A"] == (1, "yes")


def test_span_that_fits_two_recordings_is_ambiguous(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/GX010001.MP4", [9, 5], 0)
    write_clip(tmp_path / "cards/GX010002.MP4", [9, 1], 50)
    template = "deployment,path,start,end\nA,cards{},2,4"
    with pytest.raises(InputError, match=r"stopped before GX010002\.MP4"):
        run_sheet(template.format(""))
    assert run_sheet(template.format("/GX010002.MP4"))[0]["A"] == (1, "yes")


def test_read_in_full_depends_on_requested_span(run_sheet, tmp_path):
    write_clip(tmp_path / "cards/MAH00001.MP4", [1, 2], 0)
    write_clip(tmp_path / "cards/MAH00003.MP4", [3, 4], 8)
    spans = {"before": "0,4", "across": "2,10", "after": "8,12", "beyond": "8,20"}
    rows = "".join(f"\n{name},cards,{span}" for name, span in spans.items())
    maxima, result = run_sheet(f"deployment,path,start,end{rows}")
    expected = {"before": (2, "yes"), "across": (3, "no"), "after": (4, "yes"), "beyond": (4, "no")}
    assert maxima == expected
    assert "no footage from 0:04.0 to 0:08.0" in result.problems["MAH00003.MP4"]
    assert "ends at 0:12.0, before the requested end at 0:20.0" in result.problems["MAH00003.MP4"]


@pytest.mark.parametrize(
    ("clips", "end", "problem"),
    [
        ({"GX020001.MP4": [[1]]}, "", "follows a chapter that is missing"),
        ({"GS010001.mp4": [[1], 0, 2]}, "", "has 2 video tracks"),
        ({"L.mp4": [[1]], "R.mp4": [[1, 2]]}, "", "the camera of R.mp4 ends at 0:04.0"),
        ({"a.mts": [[1, 2]]}, "9", "before the requested end"),
        ({"a.h264": [[1, 2]]}, "9", "before 9.0 s"),  # which has no duration
    ],
)
def test_incomplete_footage_is_reported(run_sheet, tmp_path, clips, end, problem):
    for name, arguments in clips.items():
        write_clip(tmp_path / "cards" / name, *arguments)
    maxima, result = run_sheet(f"deployment,path,end\nA,cards,{end}")
    assert maxima["A"][1] == "no"
    assert problem in "".join(result.problems.values())


@pytest.mark.parametrize("sheet", [None, "deployment,path\nA,cards"])
def test_copies_are_counted_once(run_sheet, tmp_path, sheet):
    write_clip(tmp_path / "cards/drop/GX010001.MP4", [1])
    shutil.copytree(tmp_path / "cards/drop", tmp_path / "cards/bak")  # an incomplete backup
    write_clip(tmp_path / "cards/drop/GX020001.MP4", [2])
    shutil.copy(tmp_path / "cards/drop/GX020001.MP4", tmp_path / "cards/renamed.mp4")
    maxima, result = run_sheet(sheet)
    assert (list(maxima.values()), result.image_count) == ([(2, "yes")], 8)
    assert "drop/GX010001.MP4 and bak/GX010001.MP4" in result.notes[0]


def test_column_may_differ_between_photos_but_not_chapters(run_sheet, tmp_path):
    for name, count in {"a.png": 1, "a - Copy.png": 1, "b.png": 2}.items():
        save_image(tmp_path / "cards" / name, draw_school(count))
    run_sheet("deployment,path,depth,site\nT,cards/a.png,3,N\nT,cards/b.png,4,N")
    rows = read_csv_rows(tmp_path / "out/counts.csv")
    assert [(row["depth"], row["site"]) for row in rows] == [("3", "N"), ("4", "N")]
    row = read_csv_rows(tmp_path / "out/maxn.csv")[0]
    assert (row["depth"], row["site"]) == ("", "N")

    write_clip(tmp_path / "cards/1.mp4", [1])
    write_clip(tmp_path / "cards/2.mp4", [2])
    with pytest.raises(InputError, match="row 3 has the site S, but an earlier row"):
        run_sheet("deployment,path,site\nA,cards/1.mp4,N\nA,cards/2.mp4,S")


def test_dry_run_writes_sheet_that_gives_same_plan(cards, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_clip(cards / "drop2/R/DCIM/100GOPRO/GX010009.MP4", [6])
    write_clip(cards / "drop2/L/DCIM/100GOPRO/GX010002.MP4", [5])
    save_image(cards / "transect/a.png", draw_school(1))
    main(["predict", "cards", "--write-sheet", "sheet.csv", "--replace-model"])
    assert [list(row.values())[:3] for row in read_csv_rows(tmp_path / "sheet.csv")] == [
        ["drop1", "cards/drop1/Left_MAH00354.MP4", "1"],
        ["drop1", "cards/drop1/Right_MAH00343.MP4", "2"],
        ["drop2", "cards/drop2/L/DCIM/100GOPRO/GX010002.MP4", "1"],
        ["drop2", "cards/drop2/R/DCIM/100GOPRO/GX010009.MP4", "2"],
        ["transect", "cards/transect", ""],
    ]
    with pytest.raises(SystemExit, match="exists already"):
        main(["predict", "cards", "--write-sheet", "sheet.csv"])

    capsys.readouterr()
    write_clip(cards / "stray.mp4", [7])
    main(["predict", "cards", "--deployments", "sheet.csv", "--dry-run", "--end", "6"])
    plan = " ".join(capsys.readouterr().out.split())
    assert plan.startswith(
        "drop1: 0:00.0 to 0:06.0 of 0:08.0 camera 1, analysed 0:00.0 drop1/Left_MAH00354.MP4 "
        "0:04.0 drop1/Left_MAH00355.MP4 camera 2, not analysed"
    )
    for text in ("claims stray.mp4", "last video of drop2", "4 deployments, 21 images"):
        assert text in plan
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cards", "sheet.csv"]
