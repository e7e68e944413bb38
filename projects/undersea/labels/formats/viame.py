"""Read the tables of VIAME and DIVE, which have a row for each detection."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...fileio.csv_tables import Row, read_rows
from ...fileio.paths import PHOTO_SUFFIXES
from ...formatting import parse_time
from ...geometry import Box
from ..dataset import LabelledData
from ..file_index import FileIndex
from ..image_resolver import ImageResolver, report_unlabelled_images
from ..records import Record
from .record_builder import RawImage, RawObject, add_images, make_bounding_box
from .video_frames import extract_frames, find_video

_FPS = re.compile(r"(?i)fps: *\"?([0-9]+([.,][0-9]+)?)")
_TIMESTAMP = re.compile(r"\d+(:\d\d){1,2}([.,]\d+)?")  # Excel's CSV omits the hours
_COMMENT_PREFIXES = "#", "sep="  # the second is Excel's
_BOX_COLUMNS = slice(3, 7)
_FIRST_CLASS_COLUMN = 9


class ViameDetection(NamedTuple):
    row_number: int
    image: str  # a file name; for a video, a timestamp, the video's name or ""
    frame: int
    box: Box
    class_name: str  # of the class with the highest score, or ""
    polygons: list[list[float]]

    def to_annotation(self, _image: Record) -> Record:
        return make_bounding_box(self.box) | {"segmentation": self.polygons}


class ViameFile(NamedTuple):
    path: Path
    rows: list[Row]  # without comments
    fps: float | None  # the rate at which a video's frames are numbered, if declared

    @property
    def has_detections(self) -> bool:
        """Whether one of the first rows is a detection, which identifies the format."""
        return any(map(_is_detection, self.rows[:10]))

    def parse_detections(self) -> list[ViameDetection]:
        """Parse every row. An invalid row is an error, since its image may then lack a label."""
        detections = []
        for row_number, cells in self.rows:
            try:
                detections.append(_parse_row(row_number, cells))
            except ValueError as error:
                message = f"{self.path}: row {row_number} is not a VIAME detection ({error})"
                raise InputError(message) from error
        return detections


def read_file(path: Path) -> ViameFile:
    delimiter, rows = read_rows(
        path, lambda cells: len(cells) >= _FIRST_CLASS_COLUMN and not _is_comment(cells)
    )
    comments = "\n".join(delimiter.join(cells) for _, cells in rows if _is_comment(cells))
    fps = _parse_float(match[1]) if (match := _FPS.search(comments)) else None
    return ViameFile(path, [row for row in rows if not _is_comment(row[1])], fps)


def read_dataset(source: Path, files: list[ViameFile], index: FileIndex) -> LabelledData:
    data, resolver = LabelledData(source, "VIAME CSV"), ImageResolver(index)
    images: dict[tuple[str, Path], RawImage] = {}  # merged, since each species may have a file
    for file in files:
        for image in _list_images(data, file, resolver):
            if (first := images.setdefault((image.split, image.path), image)) is not image:
                first.objects.extend(image.objects)
    add_images(data, list(images.values()))
    report_unlabelled_images(data, index, "have no row", "export the labels as COCO")
    return data


def make_dive_sort_key(name: str) -> list[tuple[bool, int | str]]:
    """Return a key that sorts photos as DIVE numbers them: numerically, and capitals first."""
    runs = filter(None, re.split(r"(\d+)", name))
    return [(False, int(run)) if run.isdecimal() else (True, run) for run in runs]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(_COMMENT_PREFIXES)


def _is_detection(row: Row) -> bool:
    try:
        _parse_row(*row)
    except ValueError:
        return False
    return row[1][0].lstrip("-").isdecimal()  # the track id


def _parse_row(row_number: int, cells: list[str]) -> ViameDetection:
    if len(cells) < _FIRST_CLASS_COLUMN:
        raise ValueError(f"it has fewer than {_FIRST_CLASS_COLUMN} columns")
    # Pairs of class and score are followed by attributes, such as "(poly) 1 2 3 4 5 6".
    extras = [cell for cell in cells[_FIRST_CLASS_COLUMN:] if cell]
    pairs = [cell for cell in extras if not re.match(r"\([\w+-]+\) ", cell)]
    if len(pairs) == 1 and re.fullmatch(r"\d*[.,]\d+", pairs[0]):
        raise ValueError(f"it has the confidence {pairs[0]}, but no class")
    scores = list(map(_parse_float, pairs[1::2]))
    class_name = pairs[2 * scores.index(max(scores))] if scores else "".join(pairs)
    polygons = [
        list(map(_parse_float, cell.split()[1:])) for cell in extras if cell.startswith("(poly)")
    ]
    x1, y1, x2, y2 = map(_parse_float, cells[_BOX_COLUMNS])
    return ViameDetection(
        row_number, cells[1], int(cells[2]), (x1, y1, x2, y2), class_name, polygons
    )


def _parse_float(text: str) -> float:
    return float(text.replace(",", "."))


def _list_images(data: LabelledData, file: ViameFile, resolver: ImageResolver) -> list[RawImage]:
    path, index = file.path, resolver.index
    by_name: dict[str, list[RawObject]] = defaultdict(list)
    by_frame: dict[int, list[RawObject]] = defaultdict(list)
    identifiers: dict[int, str] = {}  # the image column, by frame
    for detection in file.parse_detections():
        location = f" in row {detection.row_number} of {path.name}"
        raw_object = RawObject(detection.class_name or "unknown", detection.to_annotation, location)
        if Path(detection.image).suffix.lower() in PHOTO_SUFFIXES:
            by_name[detection.image].append(raw_object)
        else:
            by_frame[detection.frame].append(raw_object)
            identifiers[detection.frame] = detection.image

    file_split, search_root = index.get_file_split(path), resolver.find_search_root(path, by_name)
    photos = [(resolver.resolve(name, path, search_root), by_name[name]) for name in by_name]
    images = []
    if by_frame:
        last_frame, identifier = max(identifiers.items())
        if video := find_video(path, index, identifier):
            seconds = parse_time(identifier) if _TIMESTAMP.fullmatch(identifier) else 0
            fps = file.fps or (seconds and last_frame / seconds)
            if last_frame and not fps:
                raise InputError(
                    f"{path} does not give the rate at which its frames are numbered, which is "
                    "often below the video's. Add that rate in a first line, as in: "
                    "# metadata,fps: 5"
                )
            images = extract_frames(data, file_split or "train", path, video, by_frame, fps)
        else:
            siblings = [image for image in index.images if image.parent == path.parent]
            if identifier or not 0 <= min(by_frame) <= last_frame < len(siblings):
                raise InputError(
                    f"{path} names no images, and its video is not in its directory: give both "
                    "the same name, as in dive.mp4 and dive.csv"
                )
            siblings.sort(key=lambda photo: make_dive_sort_key(photo.name))
            photos += [(siblings[frame], objects) for frame, objects in by_frame.items()]
    for photo, objects in photos:
        split = file_split or index.get_directory_split(photo.parent) or "train"
        images.append(RawImage(split, photo, None, photo, objects))
    return images
