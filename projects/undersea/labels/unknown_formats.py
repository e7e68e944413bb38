"""Find label files in formats that have no reader, so that they are not silently ignored."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from .file_index import FileIndex

_TEXT_SUFFIXES = {".csv", ".geojson", ".json", ".jsonl", ".ndjson", ".tsv", ".txt", ".xml", ".yaml"}
# Cameras and photo editors save these with the stem of a photo.
_SIDECAR_SUFFIXES = re.compile(
    r"\.(aae|arw|avi|cr[23w]|dng|dop|gif|gpr|hei[cf]|lrv|mov|mp4|nef|orf|pef|pp3|psd|ra[fw]|rw2|"
    r"srw|[jpt][fg]w|thm|wav|xmp)"
)
_LABEL_FILE_NAME = re.compile(r"annotation|points|(?<![a-z])(masks|boxes|rois?)(?![a-z])")
_GEOMETRY_WORDS = re.compile(
    r"(?i)(?<![a-z])([xy]|row|col(umn)?|points?|bbox|box(es)?|polygons?|coordinates)(?![a-z])"
)
_SAMPLE_BYTES = 2**16


def reject_eventmeasure_exports(files: Sequence[Path]) -> None:
    for path in (path for path in files if path.suffix.lower() in (".csv", ".txt")):
        if {"imagecol", "imagerow"} <= set(re.findall(r"\w+", _read_sample(path).casefold())):
            raise InputError(
                f"{path} is an export of SeaGIS EventMeasure. Its points mark animals without "
                "their extent, so they cannot train a model: label boxes or polygons, or review a "
                "survey of this footage"
            )


def find_unread_label_files(index: FileIndex) -> list[Path]:
    """Return the files that seem to label the images of ``index``."""
    images, stems = set(index.images), {image.stem for image in index.images}
    names = {image.name for image in index.images}

    def is_label_file(path: Path) -> bool:
        if path in images or _SIDECAR_SUFFIXES.fullmatch(path.suffix.lower()):
            return False
        if path.stem in stems or path.stem in names or _LABEL_FILE_NAME.search(path.stem.lower()):
            return True
        if path.suffix.lower() not in _TEXT_SUFFIXES or path.stem.lower() == "readme":
            return False
        text = _read_sample(path)
        words = re.split(r"""\s*["'<>,;\t\r\n/\\]\s*""", text)
        return bool(_GEOMETRY_WORDS.search(text)) and not (stems | names).isdisjoint(words)

    return list(filter(is_label_file, index.files))


def _read_sample(path: Path) -> str:
    with path.open("rb") as file:  # without its zero bytes, UTF-16 reads like ASCII
        return file.read(_SAMPLE_BYTES).replace(b"\0", b"").decode(errors="replace")
