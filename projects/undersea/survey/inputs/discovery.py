"""Find the photos and videos under the paths that the user passed."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...fileio.paths import (
    PHOTO_SUFFIXES,
    RAW_PHOTO_SUFFIXES,
    SIDECAR_SUFFIXES,
    VIDEO_SUFFIXES,
    expand_wildcards,
    make_absolute,
    make_natural_sort_key,
    walk_files,
)
from ..store import FileType


class DiscoveredFile(NamedTuple):
    path: Path
    root: Path  # the input that contains it, which may be the file itself
    kind: FileType
    skip_reason: str | None = None


def discover_files(
    inputs: str | Path | Sequence[str | Path],
    store_names: Collection[str],
    excluded_paths: Collection[Path] = (),
) -> list[DiscoveredFile]:
    """List every file in ``inputs`` once, in natural sort order, except ``excluded_paths``.

    A directory with a file in ``store_names`` is a survey, whose overlays must not be counted.
    """

    def exclude_survey(_: Path, names: Collection[str]) -> Collection[str]:
        return () if set(store_names).isdisjoint(names) else names

    inputs = expand_wildcards([inputs] if isinstance(inputs, str | Path) else inputs)
    paths = [make_absolute(path) for path in inputs]
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    roots = dict(zip(paths, _find_roots(inputs, paths), strict=True))
    file_roots = {
        file: roots[path]
        for path in paths
        for file in (walk_files(path, exclude_survey) if path.is_dir() else [path])
    }
    ordered = sorted(file_roots, key=make_natural_sort_key)
    unique = set({file.resolve(): file for file in reversed(ordered)}.values())
    photo_stems = {
        file.with_suffix("") for file in ordered if file.suffix.lower() in PHOTO_SUFFIXES
    }
    discovered = [
        DiscoveredFile(file, file_roots[file], *_classify_file(file, file in roots, photo_stems))
        for file in ordered
        if file in unique and file not in excluded_paths
    ]
    if all(entry.kind == FileType.OTHER for entry in discovered):
        raise InputError(f"there is no photo or video in {', '.join(map(str, inputs))}")
    return discovered


def _find_roots(inputs: Sequence[str | Path], absolute_paths: list[Path]) -> list[Path]:
    """Return, for each input, the path whose last component starts its files' names.

    That is the input itself, since its parent directories are private. Only the directories in
    relative paths, as in site1/a.mp4 site2/a.mp4, are kept to distinguish the inputs.
    """
    paths = [Path(path).expanduser() for path in inputs]
    if any(path.anchor or ".." in path.parts or not path.parts for path in paths):
        return absolute_paths
    common = Path(os.path.commonpath([path.parent for path in absolute_paths]))
    return [common / path.relative_to(common).parts[0] for path in absolute_paths]


def _classify_file(
    file: Path, is_explicit: bool, photo_stems: Collection[Path]
) -> tuple[FileType, str | None]:
    """Return the type of ``file``, and the reason if it is skipped."""
    suffix = file.suffix.lower()
    if suffix in VIDEO_SUFFIXES and not file.is_dir():
        return FileType.VIDEO, None
    if suffix in SIDECAR_SUFFIXES:
        return FileType.OTHER, "is a camera's sidecar file"
    if suffix in RAW_PHOTO_SUFFIXES and file.with_suffix("") in photo_stems:
        return FileType.OTHER, "has a copy beside it, which was read"
    # Anything that the user evidently intended is read, so that its error is reported.
    if is_explicit or suffix in PHOTO_SUFFIXES | RAW_PHOTO_SUFFIXES or file.is_dir():
        return FileType.PHOTO, None
    return FileType.OTHER, "is not a kind of photo or video that undersea reads"
