"""Convert the lists of labelled points that CoralNet, its Toolbox and CPCe save."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...media.images import read_orientation, read_oriented_size
from ..class_names import normalize_class_name
from ..dataset import LabelledData, LabelType
from ..file_index import FileIndex
from ..image_resolver import ImageResolver
from ..label_maps import IGNORE
from ..records import Record

_COORDINATE = re.compile(r"\d{1,9}([.,]\d\d?|\.\d{4,})?")  # 1.234 may have a thousands separator
_MAX_ASPECT_RATIO_ERROR = 0.01


class RawPoint(NamedTuple):
    row: str
    column: str
    class_name: str
    location: str  # in its file, for messages


class PointList(NamedTuple):
    """The points that one file gives to one image.

    Attributes:
        image_name: as written in ``label_file``, which may be a path on another computer.
        extent: the image's height and width in the points' units, if those are not pixels.
    """

    label_file: Path
    image_name: str
    points: list[RawPoint]
    extent: tuple[float, float] | None = None


class PointFile(NamedTuple):
    lists: list[PointList]
    skipped_count: int  # of points that no person has labelled


def read_dataset(
    source: Path, format_name: str, files: dict[Path, PointFile], index: FileIndex
) -> LabelledData:
    data, resolver = LabelledData(source, format_name, LabelType.POINTS), ImageResolver(index)
    images: dict[tuple[str, Path], list[PointList]] = defaultdict(list)
    for path, (lists, _) in files.items():
        search_root = resolver.find_search_root(path, [item.image_name for item in lists])
        for item in lists:
            if item.extent is None:
                image = resolver.resolve(item.image_name, path, search_root)
            else:
                image = resolver.resolve_single_image(item.image_name, path)
            split = index.get_file_split(path) or index.get_directory_split(image.parent) or "train"
            images[split, image].append(item)
    if not images:
        raise InputError(f"{source} has no point that a person has labelled")
    data.notes += describe_skipped_points(files)
    lists = [item for image_lists in images.values() for item in image_lists]
    labels = add_point_classes(data, (point.class_name for item in lists for point in item.points))
    for (split, image), lists in images.items():
        with data.catch_problem(split, image):
            size = read_oriented_size(image)
            points, problems = locate_points(lists, size, read_orientation(image))
            for cause in problems:
                data.add_problem(split, image, cause, excludes_image=False)
            if points:
                data.splits[split].append(make_point_record(data, image, size, points, labels))
    return data


def describe_skipped_points(files: dict[Path, PointFile]) -> list[str]:
    counts = {path: file.skipped_count for path, file in files.items() if file.skipped_count}
    if not counts:
        return []
    location = f"{next(iter(counts))}{' and other files' if len(counts) > 1 else ''}"
    return [f"{sum(counts.values())} points in {location} have no label that a person confirmed"]


def add_point_classes(data: LabelledData, names: Iterable[str]) -> dict[str, int]:
    """Add the classes in ``names`` to ``data``, and return the label of each normalized name."""
    if len(labels := data.add_free_text_classes(names)) > IGNORE:
        raise InputError(f"{data.source} has {len(labels)} classes; the limit is {IGNORE}")
    return labels


def make_point_record(
    data: LabelledData,
    image: Path,
    size: tuple[int, int],
    points: dict[tuple[int, int], str],
    labels: dict[str, int],
) -> Record:
    rows = [(*pixel, labels[normalize_class_name(name)]) for pixel, name in points.items()]
    return {
        "file_name": str(image),
        "image_id": data.get_relative_name(image),
        "height": size[0],
        "width": size[1],
        "points": np.array(rows, np.int32),
        "pixels": dict(sorted(Counter(label for *_, label in rows).items())),
    }


def locate_points(
    lists: Sequence[PointList], size: tuple[int, int], orientation: int
) -> tuple[dict[tuple[int, int], str], list[str]]:
    """Return the class name at each row and column of the upright image, and any problems.

    A problem, like the message of an ``InputError``, follows the image's name in a sentence.
    """
    height, width = size[::-1] if orientation > 4 else size
    by_pixel: dict[tuple[int, int], dict[str, str]] = defaultdict(dict)
    problems = []
    for item in lists:
        units_per_pixel = _compute_units_per_pixel(item, height, width)
        for *coordinates, name, location in item.points:
            if not all(map(_COORDINATE.fullmatch, coordinates)):
                problems.append(
                    f"has a point, in {location}, whose row or column is not a pixel index"
                )
                continue
            y, x = (int(float(text.replace(",", ".")) / units_per_pixel) for text in coordinates)
            if y > height or x > width:  # the indices may start at 1
                raise InputError(
                    f"is {width}×{height}, and the point in {location} is outside it. "
                    "It may have been resized or rotated since it was labelled"
                )
            by_pixel[min(y, height - 1), min(x, width - 1)][normalize_class_name(name)] = name
    points = {}
    for (y, x), names in by_pixel.items():
        if len(names) == 1:
            (points[_orient_pixel(y, x, orientation, size)],) = names.values()
        else:
            problems.append(f"has two labels at row {y}, column {x}")
    return points, problems


def _compute_units_per_pixel(item: PointList, height: int, width: int) -> float:
    if item.extent is None:
        return 1
    vertical, horizontal = item.extent[0] / height, item.extent[1] / width
    if abs(vertical / horizontal - 1) > _MAX_ASPECT_RATIO_ERROR:
        raise InputError(
            f"is {width}×{height}, but {item.label_file.name} describes an image of another "
            "shape. It may have been cropped or rotated since it was labelled"
        )
    return max(vertical, horizontal)


def _orient_pixel(y: int, x: int, orientation: int, size: tuple[int, int]) -> tuple[int, int]:
    """Map a pixel from the stored photo, which the labelling tools show, to the upright one."""
    y, x = (x, y) if orientation > 4 else (y, x)
    return (
        size[0] - 1 - y if orientation % 4 in (0, 3) else y,
        size[1] - 1 - x if orientation % 4 in (2, 3) else x,
    )
