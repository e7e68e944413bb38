"""The outputs of a survey with a stub detector."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from helpers.stub_detector import CLASS_NAMES, ColourDetector, make_joint_detector
from helpers.synthetic_media import (
    draw_school,
    read_csv_cells,
    read_csv_rows,
    save_image,
    write_video,
)
from undersea import InputError
from undersea.labels.formats.coco import read_coco


def test_counts_table_has_counts_and_cover(survey, counts):
    actual = read_csv_rows(survey() / "counts.csv")
    names = ["<img src=x>/x.png", "a/=1+1.png", "a/x.png", "dive.mp4"]
    assert [row["file"] for row in actual[:4]] == names
    assert [int(row["count_fish"]) for row in actual] == [4, 2, 0, *counts[:10]]
    assert [row["seconds"] for row in actual[2:6]] == ["", "0.0", "0.5", "1.0"]
    cover = [float(actual[1][f"cover_{name}"]) for name in CLASS_NAMES]
    assert cover == pytest.approx(100 * np.array([128, 480, 1200]) / (64 * 160), abs=1e-4)


def test_maxn_table_image_and_overlay_video(survey, model):
    directory = survey(start=0.5, end=4.5, overlay_video=True)
    *photos, fish, absent_class, _ = read_csv_rows(directory / "maxn.csv")
    peaks = [(row["video"], row["file"], row["maxn"]) for row in photos if row["class"] == "fish"]
    assert peaks == [("", "<img src=x>/x.png", "4"), ("", "a/=1+1.png", "2")]
    expected = ["dive.mp4", "fish", "5", "6", "3.0", "2.375", "8", "2.0", "0.5"]
    assert list(fish.values())[:9] == expected
    overlay = cv2.imread(str(directory / fish["picture"]))
    has_label = [overlay[4, 16 * index + 4, 2] > 127 for index in range(7)]
    assert has_label == [True] * 5 + [False] * 2
    assert (absent_class["class"], absent_class["maxn"], absent_class["frame"]) == (
        f"'{CLASS_NAMES[1]}",
        "0",
        "",
    )
    with av.open(str(directory / "overlay_videos/dive.mp4.mp4")) as video:
        assert [frame.time for frame in video.decode(video=0)] == [index / 2 for index in range(8)]


def test_tables_escape_spreadsheet_formulas(survey, footage):
    directory = survey(
        inputs=[footage / "a/=1+1.png", shutil.copy(footage / "dive.mp4", footage / "a/@x.mp4")]
    )
    cells = [
        cell
        for name in ("counts", "maxn")
        for row in read_csv_cells(directory / f"{name}.csv")
        for cell in row
    ]
    assert {"'=1+1.png", "'@x.mp4"} <= set(cells)
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_viame_export_has_polygons_holes_and_tracks(survey, counts, footage):
    directory = survey()
    _, *photos = read_csv_cells(directory / "sequences/a/detections.csv")
    assert [row[0] for row in photos] == ["1", "2", "3", "4"]
    ring = photos[3]
    assert ring[1:7] == ["=1+1.png", "0", "20.0", "20.0", "60.0", "60.0"]
    assert ring[7:11] == ["0.9", "-1", CLASS_NAMES[2], "0.9"]
    areas = [
        cv2.contourArea(np.array(cell.split()[1:], np.float32).reshape(-1, 2)) for cell in ring[11:]
    ]
    assert [cell.split()[0] for cell in ring[11:]] == ["(poly)", "(hole)"]
    assert areas == pytest.approx([1600, 400], rel=0.06)

    _, metadata, *frames = read_csv_cells(survey("video", footage / "dive.mp4") / "detections.csv")
    assert metadata == ["# metadata", "fps: 2"]
    assert frames[-1][1:3] == ["00:00:04.500000", "9"]
    assert max(counts) <= len({row[0] for row in frames}) < len(frames) == sum(counts)  # tracks


def test_coco_export_round_trips_masks(survey, counts, footage):
    survey()
    directory = survey(save_frames=True)
    coco = COCO(directory / "annotations.json")
    assert [item["name"] for item in coco.dataset["categories"]] == CLASS_NAMES
    expected = cv2.imread(str(footage / "a/=1+1.png")) > 127
    for label in range(3):
        masks = [
            coco.annToMask(item) for item in coco.imgToAnns[2] if item["category_id"] == label + 1
        ]
        assert (np.any(masks, axis=0) == expected[..., label]).all()

    records = read_coco(directory / "annotations.json", directory).records
    assert [len(item["annotations"]) for item in records] == [4, 4, 0, *counts]
    assert all(os.path.isfile(item["file_name"]) for item in records)  # noqa: PTH113


def test_classes_option_filters_columns(survey):
    assert read_csv_cells(survey(classes="FISH") / "counts.csv")[0][6:-2] == [
        "count_fish",
        "cover_fish",
    ]
    with pytest.raises(InputError, match="no class 'eel', only fish"):
        survey("other", classes=["eel"])


@pytest.mark.parametrize("seed", range(6))
def test_tiled_survey_matches_untiled_survey(survey, seed, tmp_path):
    rng, image = np.random.default_rng(seed), np.zeros((300, 420, 3), np.uint8)
    for label in rng.integers(3, size=25):
        centre, axes = rng.integers((420, 300)), rng.integers(3, (70, 14))
        channel = np.ascontiguousarray(image[..., label])
        ellipse = cv2.ellipse(
            np.zeros_like(channel), centre, axes, rng.uniform(0, 180), 0, 360, 255, -1
        )
        if not (cv2.dilate(ellipse, np.ones((5, 5))) & channel).any():
            image[..., label] |= ellipse
    path = save_image(tmp_path / "mosaic.png", image)

    def read_annotations(directory):
        coco = json.loads((directory / "annotations.json").read_text())
        return sorted(
            (item["category_id"], item["bbox"], item["area"]) for item in coco["annotations"]
        )

    expected = read_annotations(survey("untiled", path, tile=0))
    assert read_annotations(survey("tiled", path, tile=96)) == expected


@pytest.mark.slow
def test_report_renders_standalone_in_browser(survey, counts, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    report_path = shutil.copy(
        survey(all_overlays=True) / "report.html", tmp_path / "standalone.html"
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", report_path.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout

    assert "&lt;b&gt;récif&lt;/b&gt;" in page
    assert "<b>récif" not in page
    assert "Methods" in page
    sources = re.findall(r'<img src="?([^" >]{0,15})', re.sub(r'href="[^"]*"', "", page))
    assert sources == ["data:image/jpeg"] * len(sources)
    assert len(sources) > 13  # the gallery, and the MaxN frames


@pytest.mark.slow
def test_report_size_is_independent_of_video_length(survey, tmp_path):
    sizes = []
    for count in (160, 640):
        path = write_video(
            tmp_path / f"{count}.mp4",
            [draw_school(index % 5) for index in range(count)],
            range(0, 500 * count, 500),
        )
        directory = survey(f"out{count}", path, all_overlays=True)
        sizes.append((directory / "report.html").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


def test_joint_model_computes_cover_from_class_map(survey):
    directory = survey(detector=make_joint_detector())
    photo = read_csv_rows(directory / "counts.csv")[1]
    cover = [float(photo[f"cover_{name}"]) for name in (*CLASS_NAMES, "water")]
    assert cover == pytest.approx(np.array([128, 480, 1000, 8632]) / 102.4, abs=1e-3)
    assert [key for key in photo if key.startswith("count_")] == [
        "count_fish",
        f"count_{CLASS_NAMES[1]}",
    ]
    assert [row["class"] for row in read_csv_rows(directory / "maxn.csv")] == [
        "fish",
        f"'{CLASS_NAMES[1]}",
    ] * 3


@pytest.mark.parametrize(
    "detector", [ColourDetector(), make_joint_detector()], ids=["masks", "class map"]
)
def test_cover_excludes_transparent_pixels(survey, detector, tmp_path):
    mosaic = np.dstack(
        [np.hstack([draw_school(4), draw_school(9)]), np.full((64, 320), 255, np.uint8)]
    )
    mosaic[:, 160:, 3] = mosaic[32:, 80:, 3] = 0
    (row,) = read_csv_rows(
        survey("out", save_image(tmp_path / "a.png", mosaic), detector=detector) / "counts.csv"
    )
    assert (int(row["count_fish"]), float(row["cover_fish"])) == (4, round(25600 / 7680, 4))


def test_tiff_pages_are_surveyed_as_frames(survey, tmp_path):
    cv2.imwritemulti(str(tmp_path / "stack.tif"), [draw_school(count) for count in (2, 0, 3)])
    directory = survey("out", tmp_path / "stack.tif", save_frames=True)
    actual = [
        (row["frame"], row["seconds"], row["count_fish"])
        for row in read_csv_rows(directory / "counts.csv")
    ]
    assert actual == [("0", "", "2"), ("1", "", "0"), ("2", "", "3")]
    assert [row[2] for row in read_csv_cells(directory / "detections.csv")[1:]] == list("00222")
    assert len(list(directory.glob("frames/stack.tif/*.jpg"))) == 3


def test_viame_frame_indices_follow_dive_sort_order(survey, tmp_path):
    names = ["2.jpg", "10.jpg", "GOPR0001.JPG", "anemone.jpg", "dive_2.jpg", "dive_10.jpg"]
    for name in names:
        save_image(tmp_path / "photos" / name, draw_school(1))
    actual = read_csv_cells(survey("out", tmp_path / "photos") / "detections.csv")[1:]
    assert {row[1]: int(row[2]) for row in actual} == {
        name: index for index, name in enumerate(names)
    }


def test_viame_frame_rate_is_not_below_1_fps(survey, footage):
    _, metadata, *actual = read_csv_cells(
        survey("out", footage / "dive.mp4", fps=0.4) / "detections.csv"
    )
    assert metadata[1] == "fps: 1.2"
    assert actual[0][1:3] == ["00:00:00.000000", "0"]
    _, metadata, *actual = read_csv_cells(
        survey("b", footage / "dive.mp4", fps=0.25) / "detections.csv"
    )
    assert (metadata[1], actual[-1][1:3]) == ("fps: 1", ["00:00:04.000000", "4"])


def test_coco_category_ids_avoid_zero_reserved_by_cvat(survey):
    directory = survey(detector=ColourDetector(class_ids=[0, 1, 7]))
    coco = json.loads((directory / "annotations.json").read_bytes())
    assert [item["id"] for item in coco["categories"]] == [1, 2, 8]
    assert {item["category_id"] for item in coco["annotations"]} == {1, 2, 8}


def test_byte_order_mark_is_written_only_for_non_ascii_tables(survey):
    assert (survey("a", classes="fish") / "maxn.csv").read_bytes().startswith(b"video,")
    assert (survey("b") / "maxn.csv").read_bytes().startswith(b"\xef\xbb\xbfvideo,")


def test_survey_runs_without_torch(footage, tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "detectron2", "resource", "pwd"]))
import undersea, undersea.labels
from helpers.stub_detector import make_joint_detector
from undersea.cli import main
undersea.predict(sys.argv[1], sys.argv[2], detector=make_joint_detector())
main(["report", sys.argv[2], "--threshold", "0.99"])
"""
    tests = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", code, footage, tmp_path / "out"], cwd=tests, check=True)
    assert [row["maxn"] for row in read_csv_rows(tmp_path / "out/maxn.csv")] == ["0"] * 6
