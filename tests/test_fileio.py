"""Portable names, private paths and atomic writes."""

import random
from pathlib import Path, PureWindowsPath

import pytest

from undersea.fileio import atomic_write
from undersea.fileio.paths import make_portable_path, remove_private_directories
from undersea.fileio.private_state import load_private_record, save_private_record


def test_portable_paths_are_legal_and_distinct():
    rng = random.Random(0)
    pieces = ["a", "é" * 63, ":", "_", "?", "\\", ".", " ", "con", "NUL", ".jpg", "\n"]
    names = {"".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(3000)} - {"."}
    portable_names = set(map(make_portable_path, names))
    assert len(portable_names) == len(names)
    for name in portable_names:
        assert len(name.encode()) <= 255
        assert set(name).isdisjoint(":?\\\n")
        assert name[-1] not in ". "
        assert PureWindowsPath(name).name.split(".")[0].upper() not in ("CON", "NUL")


@pytest.mark.parametrize("name", ["Día 1/a b.MP4/000001.jpg", "./detections.csv", "=1+1.png.jpg"])
def test_legal_path_is_unchanged(name):
    assert make_portable_path(name) == name


@pytest.mark.parametrize(
    "path",
    ["/home/al/a.mp4", "C:\\Users\\al\\a.mp4", "~al/a.mp4", "../../al/a.mp4", "\\\\nas\\al\\a.mp4"],
)
def test_private_directories_are_removed(path):
    assert remove_private_directories(path) == "a.mp4"


def test_private_record_is_found_only_by_its_key():
    key = save_private_record({"1": "/home/al"})
    assert load_private_record(key) == {"1": "/home/al"}
    assert load_private_record(f"../paths/{key}") == load_private_record(None) == {}


def test_briefly_locked_file_is_replaced(tmp_path, monkeypatch):
    replace, errors = Path.replace, [PermissionError(), PermissionError()]

    def replace_if_unlocked(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_if_unlocked)
    with atomic_write.write_text_atomically(tmp_path / "a.csv") as file:
        file.write("new")
    assert (tmp_path / "a.csv").read_text() == "new"
