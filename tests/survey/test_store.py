"""The store loses no results, and every output can be rebuilt from it."""

import itertools
import os
import random
import shutil
import sqlite3
from contextlib import suppress

import pytest

from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import (
    draw_indexed_frame,
    draw_school,
    encode_video,
    read_csv_rows,
    read_output_files,
    save_image,
    zero_out,
)
from undersea import InputError, predict, report
from undersea.cli import main
from undersea.survey.store import lock_survey


def read_tables(directory):
    return read_output_files(directory, "*.csv") | read_output_files(directory, "annotations.json")


def write_clip(path, seed=0, seconds=12):
    """Write a video of fish with varying scores, above a moving band that fills the file."""
    images = []
    for index in range(10 * seconds):
        image = draw_school((index // 7 + seed) % 5, size=(96, 160))
        image[:, 36:] //= 2 + index // 20 % 2
        image[48:] = draw_indexed_frame(index + seed)[48:] // 8
        images.append(image)
    return encode_video(path, images, rate=10)


@pytest.mark.parametrize("threshold", [0.2, 0.7])
def test_report_with_new_threshold_matches_new_survey(survey, footage, threshold):
    write_clip(footage / "clip.mp4")
    directory = survey()
    before = read_output_files(directory)
    main(["report", str(directory), "--threshold", str(threshold)])
    assert read_output_files(directory) == read_output_files(survey("fresh", threshold=threshold))
    assert read_tables(directory) != read_tables(survey("default"))

    expected = read_tables(directory)
    report(directory, threshold=0.5)
    assert read_output_files(directory) == before
    shutil.rmtree(footage)
    assert "could not be drawn" in report(directory, threshold=threshold).notes[0]
    assert read_tables(directory) == expected
    report(directory, threshold=0.5)
    peaks = {name: image for name, image in before.items() if name.startswith("maxn/")}
    assert peaks.items() <= read_output_files(directory).items()


def test_report_rejects_threshold_below_min_stored_score(survey):
    with pytest.raises(InputError, match=r"no detections with a score below 0\.1"):
        report(survey(), threshold=0.05)
    report(survey("low", threshold=0.02), threshold=0.05)


@pytest.mark.parametrize("interrupt_at", [2, 4, 9, 30])
def test_interrupted_run_resumes_with_identical_outputs(survey, footage, model, interrupt_at):
    write_clip(footage / "e.mp4")
    expected = read_output_files(survey("reference"))
    model.call_count, model.interrupt_at = 0, interrupt_at
    with pytest.raises(KeyboardInterrupt):
        survey()
    assert read_output_files(survey()) == expected
    assert model.call_count <= 37 + 11  # 11 frames were buffered for temporal rescoring


@pytest.mark.parametrize("interrupt_at", [None, 17])
def test_corrupt_frames_stay_reported_in_later_runs(survey, model, interrupt_at, tmp_path):
    path, model.interrupt_at = (
        zero_out(write_clip(tmp_path / "a.mp4", seconds=20), 0.1, 0.3),
        interrupt_at,
    )
    with suppress(KeyboardInterrupt):
        survey(inputs=path)
    result = predict(path, tmp_path / "out", detector=model)
    assert result.problems["a.mp4"].startswith("is damaged from ")
    assert {row["read_in_full"] for row in read_csv_rows(tmp_path / "out/maxn.csv")} == {"no"}
    assert [row["file"] for row in read_csv_rows(tmp_path / "out/skipped.csv")] == ["a.mp4"]

    before = read_csv_rows(tmp_path / "out/counts.csv")
    directory = survey(
        inputs=save_image(tmp_path / "b.png", draw_school(1))
    )  # new inputs delete no results
    assert read_csv_rows(directory / "counts.csv")[:-1] == before


@pytest.mark.parametrize("next_input", ["card", "other"])
def test_unreadable_files_on_ejected_card_stay_reported(survey, tmp_path, next_input):
    write_clip(tmp_path / "card/GX010001.MP4", seconds=1)
    (tmp_path / "card/GX020001.MP4").write_bytes(bytes(5000))
    before = read_csv_rows(survey(inputs=tmp_path / "card") / "skipped.csv")
    (tmp_path / "card").rename(tmp_path / "ejected")
    directory = survey(inputs=save_image(tmp_path / next_input / "a.png", draw_school(1)).parent)
    assert [row["problem"] for row in read_csv_rows(directory / "skipped.csv")] == [
        before[0]["problem"]
    ]
    assert (
        read_csv_rows(directory / "maxn.csv")[0 if next_input == "other" else -1]["read_in_full"]
        == "no"
    )


def test_duplicate_input_is_reported(survey, footage, model, tmp_path):
    copy = shutil.copytree(footage / "a", tmp_path / "disk")
    (note,) = predict(copy, survey(), detector=model, progress=False).notes
    assert "in/a/x.png and disk/x.png" in note


def test_rejected_run_registers_no_files(survey, tmp_path, monkeypatch):
    before = read_output_files(directory := survey())
    monkeypatch.setattr("undersea.survey.api.load_detector", lambda *_: ColourDetector(digest="x"))
    with pytest.raises(InputError, match="cannot continue with"):
        predict(save_image(tmp_path / "b.png", draw_school(1)), directory)
    assert read_output_files(report(directory).report.parent) == before


def test_corrupt_file_is_reported_and_retried(model, footage, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("undersea.survey.api.load_detector", lambda *_: model)
    for name in ("a/bad.jpg", "bad.mov"):
        (footage / name).write_text("nothing")
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"^3$"):
            main(["predict", str(footage), "--output", str(tmp_path / "out")])
        assert "a/bad.jpg is not a JPEG" in capsys.readouterr().err
    assert [row["file"] for row in read_csv_rows(tmp_path / "out/skipped.csv")] == [
        "a/bad.jpg",
        "bad.mov",
    ]
    assert len(read_csv_rows(tmp_path / "out/counts.csv")) == 13

    save_image(footage / "a/bad.jpg", draw_school(1))
    (footage / "bad.mov").unlink()
    predict(footage, tmp_path / "out")
    assert len(read_csv_rows(tmp_path / "out/counts.csv")) == model.call_count == 14
    assert not (tmp_path / "out/skipped.csv").exists()


def test_predict_resumes_after_inputs_are_moved_or_deleted(survey, footage, model, tmp_path):
    expected = read_output_files(directory := survey())
    os.utime(footage / "a/x.png", (0, 0))
    shutil.rmtree(directory / "overlays")
    assert read_output_files(survey()) == expected
    (footage / "a/x.png").unlink()
    (footage / "dive.mp4").unlink()
    (tmp_path / "moved").mkdir()
    for name in ("in", "out"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    (tmp_path / "moved/out/report.html").unlink()
    assert read_output_files(survey("moved/out", tmp_path / "moved/in")) == expected
    assert model.call_count == 13


def test_truncated_video_is_reread_when_complete(survey, tmp_path):
    data = (path := write_clip(tmp_path / "a.mp4")).read_bytes()
    expected = read_output_files(survey("reference", path, overlay_video=True))
    path.write_bytes(data[: len(data) // 2])
    assert (
        "truncated"
        in read_csv_rows(survey(inputs=path, overlay_video=True) / "skipped.csv")[0]["problem"]
    )
    path.write_bytes(data)
    assert read_output_files(survey(inputs=path)) == expected


def test_restoring_overwritten_file_restores_results(survey, footage, model, tmp_path):
    expected, data = read_output_files(survey()), (footage / "a/x.png").read_bytes()
    save_image(footage / "a/x.png", draw_school(3))
    (note,) = predict(footage, tmp_path / "out", detector=model).notes
    assert "x.png has changed" in note
    assert read_csv_rows(tmp_path / "out/counts.csv")[2]["count_fish"] == "3"
    (footage / "a/x.png").write_bytes(data)
    assert (read_output_files(survey()), model.call_count) == (expected, 14)


def test_edited_table_is_backed_up_before_update(survey, footage):
    directory = survey()
    for index, name in enumerate(["annotations.json", "annotations (2).json"]):
        (directory / "annotations.json").write_text(name)
        assert (survey() / "annotations.json").read_text() == name  # no new results
        save_image(footage / f"new{index}.png", draw_school(1))
        assert len(read_csv_rows(survey() / "counts.csv")) == 14 + index
        assert (directory / "edited" / name).read_text() == name
    assert len(list((directory / "edited").iterdir())) == 2


def test_predict_rejects_incompatible_or_concurrent_run(survey, footage):
    before = read_output_files(directory := survey())
    with pytest.raises(InputError, match=r"made with fps 2\.0, and cannot continue with 1\.0"):
        survey(fps=1)
    with pytest.raises(InputError, match="is not empty"):
        survey("in")
    with pytest.raises(InputError, match=r"made with colours \(SHA-256 0123456789ab\)"):
        survey(detector=ColourDetector(digest="another"))
    with (
        lock_survey(directory),
        pytest.raises(InputError, match="another undersea command is working"),
    ):
        survey()
    assert read_output_files(directory) == before


def test_full_disk_is_reported_and_survey_resumes(survey, monkeypatch):
    expected, connect = read_output_files(survey("reference")), sqlite3.connect

    def connect_to_full_disk(path, **options):
        connection = connect(path, **options)
        if path.name == "survey.sqlite":
            connection.execute("PRAGMA max_page_count = 1")  # the file cannot grow
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_to_full_disk)
        with pytest.raises(InputError, match=r"the disk may be full .* Free some space"):
            survey()
    assert read_output_files(survey()) == expected


@pytest.mark.parametrize(
    ("corrupt_store", "message"),
    [
        (lambda path: zero_out(path, 0, 0.5), "it is corrupt"),
        (lambda path: sqlite3.connect(path).execute("PRAGMA user_version = 9"), "upgrade undersea"),
        (lambda path: path.unlink(), "contains no survey"),
    ],
)
def test_unusable_store_raises_error_with_cause(survey, corrupt_store, message):
    corrupt_store((directory := survey()) / "survey.sqlite")
    with pytest.raises(InputError, match=message):
        report(directory)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_random_operation_sequence_matches_clean_run(seed, tmp_path):
    rng, counter, root = random.Random(seed), itertools.count(), tmp_path / "root"

    def add_file():
        index = next(counter)
        path = root / "in" / rng.choice(["", "a", "b/c"]) / f"{index}"
        if rng.random() < 0.4:
            write_clip(path.with_suffix(rng.choice([".mp4", ".mkv", ".mts"])), index, seconds=8)
        else:
            save_image(path.with_suffix(".png"), draw_school(index % 7, (64 + index, 160)))

    def choose_file():
        return rng.choice(sorted(path for path in (root / "in").rglob("*") if path.is_file()))

    def run_survey(interrupt_at=None, output="out"):
        model = ColourDetector(workers=rng.randint(1, 3))
        model.interrupt_at = interrupt_at
        with suppress(KeyboardInterrupt):
            predict(root / "in", root / output, detector=model, progress=False)
        return root / output

    def move_root():
        nonlocal root
        root = root.rename(tmp_path / f"root{next(counter)}")

    def move_file():
        path = choose_file()
        path.rename(root / "in" / f"moved{next(counter)}{path.suffix}")

    def corrupt_file():
        if (
            path := choose_file()
        ).stem.isdigit():  # a file that is both moved and changed is a new file
            zero_out(path, start := rng.uniform(0.2, 0.7), start + 0.2)
            run_survey(rng.choice([None, 1]))

    def change_threshold():
        if (root / "out/survey.sqlite").exists():
            report(root / "out", threshold=rng.random() / 2 + 0.2)

    steps = [add_file, add_file, run_survey, move_root, move_file, corrupt_file, change_threshold]
    steps += [
        lambda: run_survey(rng.randint(1, 20)),
        lambda: os.utime(choose_file(), (next(counter),) * 2),
    ]
    for step in [add_file, add_file, *rng.choices(steps, k=12)]:
        step()
    report(run_survey(), threshold=0.5)
    # An interrupted run may leave the overlay of a photo that it had not yet stored.
    actual, expected = (
        read_output_files(root / "out"),
        read_output_files(run_survey(output="clean")),
    )
    assert {name: actual[name] for name in expected} == expected
    assert all(name.startswith("overlays/") for name in actual.keys() - expected.keys())
