"""Discovery of a survey's input files, and their names in the outputs."""

import json
import shutil

import cv2
import pytest

from helpers.synthetic_media import (
    draw_school,
    encode_video,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import report
from undersea.survey.inputs import discover_files, get_image_name
from undersea.survey.migration_0_1 import STORE_FILES
from undersea.survey.store import File, FileType, open_store
from undersea.survey.training_data import read_training_data


def test_discover_files_classifies_and_excludes_files(tmp_path):
    footage = ["a/dive2.JPG", "a/dive10.tiff", "a/only.HEIC", "b/dive2.JPG", "b/GX01.MP4"]
    skipped = ["a/dive2.CR2", "a/notes.txt", "b/GL01.LRV", "b/GX01.THM"]
    unlisted = ["a/._dive2.JPG", ".trash/x.jpg", "__MACOSX/x.jpg", "old/.progress.sqlite"]
    for name in [*footage, *skipped, *unlisted, "old/x.jpg", "new/survey.sqlite", "new/x.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    discovered = discover_files(
        [tmp_path, tmp_path / "a/dive2.JPG", tmp_path / "b/GX01.THM"], STORE_FILES
    )
    names = [
        (entry.path.relative_to(tmp_path).as_posix(), entry.kind == FileType.OTHER)
        for entry in discovered
    ]
    assert [name for name, is_other in names if not is_other] == footage
    assert [name for name, is_other in names if is_other] == skipped


def test_all_video_containers_are_read_and_other_files_listed(survey, tmp_path):
    containers = {"vob": "mpeg", "mod": "mpeg", "m2t": "mpegts", "asf": "asf", "flv": "flv"}
    containers |= {"3gp": "3gp", "insv": "mp4", "360": "mp4", "h264": "h264"}
    for index, (suffix, container) in enumerate(containers.items()):
        encode_video(
            tmp_path / f"card/a.{suffix}", [draw_school(2)] * (12 + index), format=container
        )
    save_image(tmp_path / "card/b.jpg", draw_school(2)).rename(tmp_path / "card/b.jfif")
    (tmp_path / "card/notes.docx").touch()
    directory = survey("out", tmp_path / "card")
    actual = {row["file"]: row["count_fish"] for row in read_csv_rows(directory / "counts.csv")}
    assert actual == dict.fromkeys([*(f"a.{suffix}" for suffix in containers), "b.jfif"], "2")
    assert [row["file"] for row in read_csv_rows(directory / "passed_over.csv")] == ["notes.docx"]
    assert "notes.docx" in (directory / "report.html").read_text("utf-8")


def test_image_names_are_unique():
    names = ["a.jpg", "a.png", "a.png.jpg", "a.JPG", "a.jpg.jpg", "a.jpeg"]
    assert len(
        {get_image_name(File(0, 0, "", FileType.PHOTO, name=name), 0) for name in names}
    ) == len(names)


def test_shared_outputs_omit_parent_directories(survey, tmp_path):
    first = save_image(tmp_path / "home/alice/DCIM/a.png", draw_school(1)).parent
    second = save_image(tmp_path / "mnt/alices_drive/DCIM/a.png", draw_school(2)).parent
    video = encode_video(tmp_path / "mnt/alices_drive/b.mp4", [draw_school(3)] * 5)
    (first / "bad.jpg").touch()
    directory = survey("out", [first, second, video])
    names = [row["file"] for row in read_csv_rows(directory / "counts.csv")]
    assert names == ["b.mp4", "DCIM/a.png", "DCIM (2)/a.png"]
    outputs = read_output_files(directory, "*") | {
        "survey.sqlite": (directory / "survey.sqlite").read_bytes()
    }
    leaks = [
        name
        for name, content in outputs.items()
        if b"alice" in name.encode() + content or tmp_path.name.encode() in content
    ]
    assert ".footage.json" in outputs
    assert leaks == []
    actual = read_training_data(directory).splits["train"]  # the photos can still be located
    assert [row["file_name"] for row in actual] == [str(first / "a.png"), str(second / "a.png")]


def test_relative_input_paths_keep_distinguishing_directories(survey, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["site1/a.png", "site2/a.png"]
    inputs = [
        save_image(tmp_path / "day" / name, draw_school(count)).relative_to(tmp_path)
        for count, name in enumerate(names)
    ]
    directory = survey("out", inputs)
    assert [row["file"] for row in read_csv_rows(directory / "counts.csv")] == names


@pytest.mark.parametrize(("output", "path"), [("out", "../in/a/x.png"), ("in/out", "../a/x.png")])
def test_coco_export_has_relative_paths_to_adjacent_photos(survey, output, path):
    images = json.loads((survey(output) / "annotations.json").read_bytes())["images"]
    assert images[2]["path"] == path


def test_raw_file_and_truncated_tiff_are_reported(survey, tmp_path):
    save_image(tmp_path / "card/a.tif", draw_school(1)).rename(tmp_path / "card/a.dng")
    stack, uncompressed = tmp_path / "card/b.tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    cv2.imwritemulti(str(stack), [draw_school(count) for count in range(6)], uncompressed)
    stack.write_bytes(stack.read_bytes()[: stack.stat().st_size * 6 // 10])
    directory = survey("out", tmp_path / "card")
    assert [row["file"] for row in read_csv_rows(directory / "skipped.csv")] == ["a.dng", "b.tif"]
    assert [row["count_fish"] for row in read_csv_rows(directory / "counts.csv")] == ["0", "1", "2"]


def test_wildcards_are_expanded_without_shell(tmp_path):
    for name in ("a.png", "b.png", "c.jpg"):
        save_image(tmp_path / "dive [1]" / name, draw_school(1))
    discovered = discover_files([tmp_path / "dive [1]/*.png"], STORE_FILES)
    assert [entry.path.name for entry in discovered] == ["a.png", "b.png"]
    with pytest.raises(FileNotFoundError, match=r"\*\.mp4 does not exist"):
        discover_files([tmp_path / "*.mp4"], STORE_FILES)


def test_private_paths_of_sheet_and_older_survey_are_removed(survey, footage, tmp_path):
    paths = ["~/alice/a", "C:\\Users\\alice\\b", "../alice/c", footage]
    (sheet := tmp_path / "a.csv").write_text("deployment,path" + "".join(f"\nA,{p}" for p in paths))
    directory = survey(deployments=sheet)

    def read_all_bytes():
        return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())

    assert b"alice" not in read_all_bytes()
    with open_store(directory) as store:  # as release 0.2.0 stored them
        stored = store.get_property("sheet")
        stored["unmatched"][0]["path"], stored["matches"]["A/~/alice/a"] = "~/alice/a", []
        store.set_property("sheet", stored)
    (directory / ".footage.json").write_text(json.dumps({"1": ["../alice", str(footage)]}))
    shutil.rmtree(directory / "overlays")
    report(directory)
    assert b"alice" not in read_all_bytes()
    assert (directory / "overlays/a/x.png.jpg").exists()


def test_long_and_illegal_names_have_portable_outputs(survey, tmp_path):
    save_image(tmp_path / "card" / f"{'a' * 249}.png", draw_school(1))
    encode_video(tmp_path / "card" / f"08:00 {'b' * 243}.mp4", [draw_school(2)] * 5)
    directory = survey("out", tmp_path / "card", save_frames=True, overlay_video=True)
    assert [row["count_fish"] for row in read_csv_rows(directory / "counts.csv")] == ["2", "1"]
    assert not any(":" in name for name in read_output_files(directory))
