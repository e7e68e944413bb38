"""Locate a survey's inputs on this computer, and name its files in the outputs.

A path may contain a user name, so the survey's own file has only the relative paths that name no
directory above an input. The others are in a private record of the user. There, each is stored both
relative to the survey and as an absolute path, so that it resolves whether the survey was moved
with its inputs or without them.
"""

import json
import os
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from ...fileio.atomic_write import write_text_atomically
from ...fileio.directories import iterate_copy_names
from ...fileio.paths import PHOTO_SUFFIXES, make_absolute, make_natural_sort_key, make_portable_path
from ...fileio.private_state import PRIVATE_RECORD_KEY, load_private_record, save_private_record
from ..store import File, FileState, FileType, Store

_LOCATIONS_FILE = ".footage.json"


class Locations:
    """The paths of a survey's inputs and of its sheet of deployments."""

    def __init__(self, store: Store) -> None:
        self._directory = make_absolute(store.directory)
        saved: dict[str, Any] = {}
        with suppress(OSError, ValueError):  # the next run of predict locates the inputs again
            saved = json.loads((self._directory / _LOCATIONS_FILE).read_bytes())
        self.has_private_paths = bool(saved) and PRIVATE_RECORD_KEY not in saved  # up to 0.2.0
        saved |= load_private_record(saved.get(PRIVATE_RECORD_KEY))
        self.roots = {  # the current or last known path of each input
            input_id: self._select_path(saved.get(str(input_id), [f"../{name}"]))
            for input_id, name in store.get_input_names().items()
        }
        self.sheet_path = self._select_path(saved["sheet"]) if "sheet" in saved else None

    def get_path(self, file: File) -> Path:
        return self.roots[file.input_id] / file.path

    def find_path(self, file: File) -> Path | None:
        """Return the path of ``file`` if it exists and has the stored size."""
        with suppress(OSError):
            if (path := self.get_path(file)).stat().st_size == file.size:
                return path
        return None

    def get_shareable_path(self, file: File) -> str | None:
        """Return the path from the survey to ``file``, unless it names a parent of its input."""
        root = self.roots[file.input_id]
        if not self._directory.is_relative_to(root.parent):
            return None
        return Path(os.path.relpath(root / file.path, self._directory)).as_posix()

    def save(self) -> None:
        paths = {str(input_id): root for input_id, root in self.roots.items()}
        private: dict[str, list[str]] = {}
        shareable: dict[str, list[str]] = {}
        for key, path in (paths | ({"sheet": self.sheet_path} if self.sheet_path else {})).items():
            private[key] = [str(path)]
            if path.anchor == self._directory.anchor:  # Windows has no relative path across drives
                private[key].insert(0, Path(os.path.relpath(path, self._directory)).as_posix())
            if self._directory.is_relative_to(path.parent):
                shareable[key] = private[key][:1]
        with write_text_atomically(self._directory / _LOCATIONS_FILE) as file:
            json.dump(
                shareable | {PRIVATE_RECORD_KEY: save_private_record(private)}, file, indent=1
            )
        self.has_private_paths = False

    def _select_path(self, candidates: list[str]) -> Path:
        """Return the first of ``candidates`` that exists, or else the first."""
        paths = [make_absolute(self._directory / candidate) for candidate in candidates]
        return next(filter(os.path.exists, paths), paths[0])


def get_named_files(store: Store) -> list[File]:
    """Return the survey's current files in natural sort order, each with a unique ``name``.

    A name is the path that starts with the file's input, which is omitted if the survey has only
    one input and that is a directory.
    """
    files = [file for file in store.get_files() if file.state != FileState.REPLACED]
    prefixes, directory_ids = _assign_prefixes(store, files), store.get_directory_ids()
    for file in files:
        file.name = escape_filename(str(PurePosixPath(prefixes[file.input_id], file.path)))
        file.directory_id = 0 if file.path else directory_ids[file.input_id]
    return sorted(files, key=lambda file: make_natural_sort_key(file.name))


def get_image_name(file: File, frame_index: int) -> str:
    """Return the name of the JPEG that is exported for a photo or for a frame of a video."""
    if file.is_multi_frame:
        return make_portable_path(f"{file.name}/{frame_index:06}.jpg")
    # The names for a.png, a.jpg and a.png.jpg must differ.
    path = PurePosixPath(file.name)
    keeps_name = (
        path.suffix == ".jpg" and PurePosixPath(path.stem).suffix.lower() not in PHOTO_SUFFIXES
    )
    return make_portable_path(file.name if keeps_name else f"{file.name}.jpg")


def escape_filename(name: str) -> str:
    """Return ``name`` with a backslash escape for each byte that is not valid UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _assign_prefixes(store: Store, files: list[File]) -> dict[int, str]:
    """Return a unique name for each input id. Files whose names collide get a virtual directory."""
    names, directory_ids = store.get_input_names(), store.get_directory_ids()
    is_directory = {file.input_id: bool(file.path) for file in files}
    groups = defaultdict(list)  # each directory input, and the file inputs of each directory
    for input_id in sorted(is_directory):
        group_id = input_id if is_directory[input_id] else directory_ids[input_id]
        groups[is_directory[input_id], group_id].append(input_id)

    prefixes: dict[int, str] = {}
    used_names: set[str] = set()
    for (is_directory_input, _), input_ids in groups.items():
        group_names = [names[input_id] for input_id in input_ids]
        if is_directory_input:
            options = ([name] for name in iterate_copy_names(group_names[0]))
        else:
            parents = chain([""], (f"{name}/" for name in iterate_copy_names("folder")))
            options = ([parent + name for name in group_names] for parent in parents)
        selected = next(item for item in options if used_names.isdisjoint(map(_get_top_name, item)))
        used_names.update(map(_get_top_name, selected))
        prefixes |= zip(input_ids, selected, strict=True)
    media_input_ids = {file.input_id for file in files if file.kind != FileType.OTHER}
    if len(media_input_ids) == 1 and is_directory[only_id := min(media_input_ids)]:
        prefixes[only_id] = ""
    return prefixes


def _get_top_name(path: str) -> str:
    return path.partition("/")[0].casefold()
