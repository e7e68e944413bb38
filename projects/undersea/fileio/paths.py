"""Walk directories, compare paths, and classify files by suffix."""

import glob
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


PHOTO_SUFFIXES = _parse_suffixes("bmp jfif jpe jpeg jpg png tif tiff webp")
VIDEO_SUFFIXES = _parse_suffixes(
    "264 265 360 3g2 3gp asf avi dav divx dv f4v flv h264 h265 hevc insv m1v m2t m2ts m2v m4v "
    "mjpeg mjpg mkv mod mov mp4 mpe mpeg mpg mts mxf ogv qt tod ts vob webm wmv y4m"
)
# A camera's auxiliary files. They include low-resolution proxies, which would be counted twice.
SIDECAR_SUFFIXES = _parse_suffixes("aae lrf lrv modd moff moi srt thm wav xml xmp")
# Photo formats that have no decoder here.
RAW_PHOTO_SUFFIXES = _parse_suffixes("arw avif cr2 cr3 dng gpr heic heif nef orf raf rw2")

_SYSTEM_DIRECTORIES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "lost+found",
    "system volume information",
    "thmbnl",
}
_MAX_COMPONENT_BYTES = 255
_MAX_SUFFIX_LENGTH = 8
# What Windows and exFAT reject: some characters, a trailing dot or space, and device names.
_ILLEGAL_NAME_PART = re.compile(
    r'[<>:"\\|?*\x00-\x1f]|(?<=.)\.$| $|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))',
    re.IGNORECASE | re.DOTALL,
)


def is_hidden_or_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


def walk_files(
    root: Path, prune: Callable[[Path, Collection[str]], Collection[str]]
) -> Iterator[Path]:
    """Yield the files under ``root``, except hidden ones. Each link is followed once.

    A directory that cannot be listed is yielded like a file, so that reading it reports the cause.

    Args:
        prune: takes a directory and the names of its entries, and returns the names to skip.
    """
    visited = set()

    def walk_directory(directory: Path) -> Iterator[Path]:
        if (real_path := directory.resolve()) in visited:
            return
        visited.add(real_path)
        try:
            with os.scandir(directory) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError:
            yield directory
            return
        for name in sorted(entries.keys() - set(prune(directory, entries))):
            if not is_hidden_or_system_file(name):
                path = directory / name
                yield from walk_directory(path) if entries[name].is_dir() else [path]

    return walk_directory(root)


def make_natural_sort_key(name: str | Path) -> tuple[list[list[str | int]], str]:
    """Return a sort key that compares digits numerically, so that dive2 precedes dive10."""
    text = name if isinstance(name, str) else name.as_posix()
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", segment))]
        for segment in text.casefold().split("/")
    ], text


def normalize_path(name: str | Path) -> str:
    """Normalize the case, separators and Unicode form of a path, for comparison."""
    return unicodedata.normalize("NFC", str(name).replace("\\", "/")).casefold()


def make_absolute(path: str | Path) -> Path:
    """Return an absolute path without "~" or "..". Symbolic links are not resolved."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def expand_wildcards(paths: Iterable[str | Path]) -> list[str | Path]:
    """Replace each pattern such as ``*.mp4`` by its matches, since Windows' shells do not."""
    expanded: list[str | Path] = []
    for path in paths:
        text = os.path.expanduser(path)  # noqa: PTH111
        # Only * and ? are wildcards: brackets are common in the names of directories.
        matches = [] if os.path.lexists(text) else glob.glob(text.replace("[", "[[]"))  # noqa: PTH207
        expanded += sorted(matches) or [path]
    return expanded


def make_portable_path(name: str) -> str:
    """Return a relative POSIX path that every file system accepts. Distinct names stay distinct."""
    return "/".join(map(_make_portable_component, name.split("/")))


def remove_private_directories(path: str) -> str:
    """Return ``path``, or only its last component if its directories may identify a user."""
    parsed = PureWindowsPath(path)  # which also parses POSIX paths
    is_private = parsed.anchor or ".." in parsed.parts or path.startswith("~")
    return parsed.name if is_private else path


def _make_portable_component(name: str) -> str:
    legal_name = _ILLEGAL_NAME_PART.sub("_", name)
    if legal_name == name and len(os.fsencode(name)) <= _MAX_COMPONENT_BYTES:
        return name
    stem, suffix = os.path.splitext(legal_name)  # noqa: PTH122
    if len(suffix) > _MAX_SUFFIX_LENGTH:
        stem, suffix = legal_name, ""
    ending = f"~{zlib.crc32(os.fsencode(name)):08x}{suffix}"
    max_bytes = _MAX_COMPONENT_BYTES - len(os.fsencode(ending))
    return os.fsencode(stem)[:max_bytes].decode(errors="ignore") + ending
