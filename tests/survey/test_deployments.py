"""Chapters, the sheet of deployments, and the per-deployment tables."""

import statistics

import numpy as np
import pytest

from helpers.stub_detector import CLASS_NAMES, ColourDetector, make_joint_detector
from helpers.synthetic_media import (
    draw_school,
    encode_video,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import predict


def write_clip(path, counts):
    """Write a video at 10 fps that shows each of ``counts`` for two seconds."""
    return encode_video(path, [draw_school(count) for count in counts for _ in range(20)], rate=10)


def read_fish_rows(directory, name="maxn.csv"):
    return {
        row["deployment"]: row for row in read_csv_rows(directory / name) if row["class"] == "fish"
    }


@pytest.fixture
def study(tmp_path):
    write_clip(tmp_path / "study/Día 1/GX010042.MP4", [7, 1, 2])
    write_clip(tmp_path / "study/Día 1/GX020042.MP4", [3, 5, 8])
    write_clip(tmp_path / "study/Día 1/GX010043.MP4", [0])
    for index, count in enumerate([1, 2, 6]):
        save_image(tmp_path / f"study/transect/{index}.png", draw_school(count))
    return tmp_path / "study"


def test_split_avchd_stream_is_single_recording(survey, tmp_path):
    data = write_clip(tmp_path / "stream.ts", [1, 2, 3, 4, 5, 4]).read_bytes()
    (tmp_path / "card").mkdir()
    split_offset = len(data) // 2 // 188 * 188
    for name, content in (
        ("00000.MTS", data[:split_offset]),
        ("00001.MTS", data[split_offset:]),
        ("00002.MTS", data),
    ):
        (tmp_path / "card" / name).write_bytes(content)
    assert list(read_fish_rows(survey("out", tmp_path / "card"))) == ["00000.MTS", "00002.MTS"]


def test_chapters_have_common_timeline(survey, study):
    directory = survey("out", study, start=3, end=10)
    row = read_fish_rows(directory)["Día 1/GX010042.MP4"]
    expected = {"maxn": "5", "file": "Día 1/GX020042.MP4", "seconds": "2.0", "frame": "4"}
    expected |= {"video_frame": "20", "deployment_seconds": "8.0", "start": "3.0", "end": "10.0"}
    expected |= {"frames_sampled": "14", "confirmed": "no", "read_in_full": "yes"}
    assert {key: row[key] for key in expected} == expected
    assert "lasts 0:02.0" in read_csv_rows(directory / "skipped.csv")[0]["problem"]


def test_start_and_end_can_change_in_later_run(survey, study, model):
    survey("out", study, start=1, end=3)
    survey("out", study, start=0, end=11)
    assert model.call_count == 3 + 22 + 4
    for span in ({"start": 0, "end": 11}, {"start": 1, "end": 1.6}):
        expected = read_output_files(survey(f"clean{span['end']}", study, **span), "*.csv")
        actual = read_output_files(survey("out", study, **span), "*.csv")
        for name in ("maxn.csv", "counts.csv"):
            assert actual[name] == expected[name]


SHEETS = {
    "comma": "deployment,path,start,end,site,depth,lat\n"
    "007,Día 1/GX010042.MP4,0:03,10,=A,12.5,-16.5\n"
    "007,Día 1/GX020042.MP4,,,,,\nT1,transect,,,=A,3,-16\n",
    "excel": "\ufeffsep=;\r\nMy study;;\r\n;;;\r\nDeployment; PATH ;Start;END;site;depth;lat;\r\n"
    '007;"día 1\\gx010042.mp4";3,0;00:00:10;=A;12,5;-16,5;\r\n'
    ";;;;\r\n\r\nT1;.\\transect\\;;;=A;3;-16;\r\n",
    "tabs": "site\tpath\tdeployment\tend\tstart\tdepth\tlat\n"
    "=A\tDía 1/GX010042.MP4\t007\t12:00:10 AM\t3\t12,5\t-16.5\n"
    "=A\ttransect\tT1\t\t\t3\t-16",
}


@pytest.mark.parametrize("style", SHEETS)
def test_sheet_columns_appear_in_all_tables(style, study, tmp_path):
    (sheet := study / "sheet.csv").write_text(SHEETS[style], "utf-8", newline="")
    result = predict(study, tmp_path / "out", detector=ColourDetector(), deployments=sheet)
    assert result.notes[0] == "No row of the sheet claims Día 1/GX010043.MP4."
    actual = read_fish_rows(tmp_path / "out")
    assert {name: row["maxn"] for name, row in actual.items()} == {
        "007": "5",
        "T1": "6",
        "Día 1/GX010043.MP4": "0",
    }
    for name in ("maxn.csv", "cover.csv", "counts.csv"):
        first = read_csv_rows(tmp_path / "out" / name)[0]
        cells = [first[key] for key in ("deployment", "site", "depth", "lat")]
        assert cells == ["007", "'=A", "12.5", "-16.5"]
    checkem = read_csv_rows(tmp_path / "out/checkem_count.csv")[0]
    assert checkem == {
        "sample": "007",
        "family": "Unknown",
        "genus": "Unknown",
        "species": "spp",
        "count": "5",
    }
    assert "Mean MaxN by site" in (tmp_path / "out/report.html").read_text("utf-8")


def test_sheet_splits_video_and_reports_unmatched_path(survey, study):
    video = "Día 1/GX010042.MP4"
    text = f"deployment,path,start,end,class\nA,{video},0,2,x\nB,{video},2,6,y\nB,Día 2,,,\n"
    (study / "sheet.csv").write_text(text, "utf-8")
    actual = read_fish_rows(
        directory := survey("out", study / video, deployments=study / "sheet.csv")
    )
    assert [(row["maxn"], row["read_in_full"], row["sheet_class"]) for row in actual.values()] == [
        ("7", "yes", "x"),
        ("2", "no", "y"),
    ]
    assert len({row["picture"] for row in actual.values()}) == 2
    assert read_csv_rows(directory / "skipped.csv")[0]["file"] == "Día 2"

    write_clip(study / "Día 2/a.mp4", [4])  # the sheet's path is stored
    assert read_fish_rows(survey("out", study / "Día 2"))["B"]["read_in_full"] == "yes"


def test_cover_table_has_image_and_seabed_cover(survey, tmp_path):
    reds, greens = [16, 32, 80, 0], [16, 96, 0, 0]
    for index, (red, green) in enumerate(zip(reds, greens, strict=True)):
        image = np.zeros((80, 160, 3), np.uint8)
        image[:, :red, 2] = image[:, red : red + green, 1] = 255
        save_image(tmp_path / f"transect/{index}.png", image)
    model = make_joint_detector()
    model.info.cover_classes.append(1)
    actual = {
        row["class"]: row
        for row in read_csv_rows(survey("out", tmp_path / "transect", detector=model) / "cover.csv")
    }
    for prefix, values in (("", [10, 20, 50, 0]), ("seabed_", [50, 25, 100])):
        cells = [
            float(actual[CLASS_NAMES[2]][prefix + key]) for key in ("cover", "cover_se", "photos")
        ]
        error = statistics.stdev(values) / len(values) ** 0.5
        assert cells == pytest.approx([statistics.mean(values), error, len(values)], abs=1e-3)
    cells = [actual["water"][key] for key in ("deployment", "cover", "seabed_cover")]
    assert cells == ["transect", "62.5", ""]


def test_unlisted_chapter_joins_previous_deployment(survey, study):
    write_clip(study / "Día 1/GX030042.MP4", [9])
    save_image(study / "Día 1/GOPR0044.JPG", draw_school(9))
    (sheet := study / "a.csv").write_text(
        "deployment,path\nA,Día 1/GX010042.MP4\nB,Día 1/GX020042.MP4\nC,Día 1", "utf-8"
    )
    actual = read_fish_rows(survey("out", study / "Día 1", deployments=sheet))
    assert [(actual[key]["maxn"], actual[key]["end"]) for key in "AC"] == [
        ("7", "6.0"),
        ("9", "16.0"),
    ]
    sheet.write_text(sheet.read_text("utf-8").rpartition("\n")[0], "utf-8")
    actual = read_fish_rows(survey("out", study / "Día 1"))
    assert [(actual[key]["maxn"], actual[key]["end"]) for key in "AB"] == [
        ("7", "6.0"),
        ("9", "8.0"),
    ]


def test_missing_chapter_is_reported_and_moved_files_keep_deployment(survey, study):
    (study / "Día 1/GX020042.MP4").rename(study / "Día 1/GX030042.MP4")
    (study / "a.csv").write_text("deployment,path,start\nA,Día 1/GX010042.MP4,3", "utf-8")
    directory = survey("out", study / "Día 1", deployments=study / "a.csv")
    assert "chapter that is missing" in read_csv_rows(directory / "skipped.csv")[0]["problem"]
    before = read_fish_rows(directory)
    assert read_fish_rows(survey("out", (study / "Día 1").rename(study / "disk"))) == before


def test_individual_file_inputs_are_grouped_by_directory(survey, tmp_path):
    for site, count in (("north", 1), ("south", 5)):
        save_image(tmp_path / site / "IMG_1.png", draw_school(count))
        for chapter in range(1, 2 + (site == "south")):
            write_clip(tmp_path / site / f"GX0{chapter}0001.MP4", [count + chapter])
    actual = read_fish_rows(survey("out", sorted(tmp_path.glob("*th/*"))))
    expected = {"GX010001.MP4": "2", "photos": "1", "folder/GX010001.MP4": "7", "folder": "5"}
    assert {name: row["maxn"] for name, row in actual.items()} == expected
