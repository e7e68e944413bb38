"""Build records for the formats in which each object has a class name instead of a class id."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as mask_utils

from ...geometry import to_rle
from ...media.images import read_oriented_size
from ..class_names import normalize_class_name
from ..dataset import SPLITS, LabelledData
from ..records import (
    Record,
    add_ignored_region,
    convert_instance,
    convert_mask_or_box,
    make_image_record,
)

_IGNORE_NAME = "__ignore__"
_RESERVED_NAMES = "", "_background_", _IGNORE_NAME
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class NoAreaError(ValueError):
    """A label is a point or a line. ``annotation`` is a box that should contain the animal."""

    def __init__(self, shape_type: str, coordinates: np.ndarray, image: Record) -> None:
        super().__init__(f"is a {shape_type}, which has no area")
        self.annotation: Record = {}
        if len(points := coordinates.reshape(-1, 2)):
            margin = max(np.ptp(points, axis=0).max() / 4, image["width"] / 20)
            self.annotation = make_bounding_box([points - margin, points + margin])


class RawObject(NamedTuple):
    """An object whose geometry is not parsed yet.

    Attributes:
        parse: takes the image record, and returns the object as a COCO annotation.
        location: the object's position in its file, for messages.
    """

    class_name: str
    parse: Callable[[Record], Record]
    location: str = ""
    has_area: bool = True


class RawImage(NamedTuple):
    """An image with its unparsed objects.

    Attributes:
        size: the height and width that the label file declares, if any.
        problem_file: the file under which the problems of ``objects`` are reported.
    """

    split: str
    path: Path
    size: tuple[int, int] | None
    problem_file: Path
    objects: list[RawObject]


def add_images(
    data: LabelledData, images: Sequence[RawImage], declared_names: Sequence[str] = ()
) -> None:
    """Add ``images`` to ``data``, with the classes in ``declared_names`` and those that occur."""
    names = (item.class_name for image in images for item in image.objects if item.has_area)
    names = (name for name in names if name not in _RESERVED_NAMES)
    labels = data.add_free_text_classes(names, declared_names)
    for image in sorted(images, key=lambda image: SPLITS.index(image.split)):
        with data.catch_problem(image.split, image.path):
            record = _build_record(data, image, labels)
            data.splits[image.split].append(record)


def parse_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return a declared image size, or ``None`` if it is missing or zero, which means unknown."""
    with suppress(OverflowError, TypeError, ValueError):
        if min(size := (int(float(height)), int(float(width)))) > 0:
            return size
    return None


def make_bounding_box(coordinates: ArrayLike, degrees: float = 0) -> Record:
    """Return the annotation of the upright box that bounds the points' box, rotated by degrees."""
    points = np.array(coordinates, float).reshape(-1, 2)
    corner, sides = points.min(0), np.ptp(points, axis=0)
    rotated_sides = sides @ abs(rotate_points(np.eye(2), degrees))
    return {"bbox": [*(corner + (sides - rotated_sides) / 2), *rotated_sides]}


def rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate points clockwise about the origin."""
    return points @ cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]


def make_ellipse(radii: ArrayLike) -> np.ndarray:
    """Return the polygon of an ellipse that is centred on the origin."""
    return np.c_[np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)] * radii


def merge_shapes(
    parse_shape: Callable[[Any, Record], Record], shapes: Sequence[Any], image: Record
) -> Record:
    """Return one annotation for the shapes of a group. If it has masks, its boxes are ignored."""
    annotations = [parse_shape(shape, image) for shape in shapes]
    masks = [item["segmentation"] for item in annotations if "segmentation" in item]
    if not masks:
        corners = [np.cumsum(np.reshape(item["bbox"], (2, 2)), axis=0) for item in annotations]
        return make_bounding_box(corners)
    if all(isinstance(mask, list) for mask in masks):
        return {"segmentation": [polygon for mask in masks for polygon in mask]}
    masks = [convert_instance(0, {"segmentation": mask}, image)["segmentation"] for mask in masks]
    merged = mask_utils.merge([to_rle(mask, image["height"], image["width"]) for mask in masks])
    return {"segmentation": {**merged, "counts": merged["counts"].decode()}}


def _build_record(data: LabelledData, image: RawImage, labels: dict[str, int]) -> Record:
    size = image.size or read_oriented_size(image.path)
    record = make_image_record(image.path, data.get_relative_name(image.path), *size)
    for name, parse, location, _ in image.objects:
        annotation: Record = {}
        try:
            annotation = parse(record)
            if name == _IGNORE_NAME:
                add_ignored_region(record, annotation)
            elif name in _RESERVED_NAMES:
                raise ValueError("is not a valid class name")
            else:
                label = labels[normalize_class_name(name)]
                record["annotations"].append(convert_mask_or_box(label, annotation, record))
        except (KeyError, OSError, TypeError, ValueError) as error:
            reason = f"lacks its {error}" if isinstance(error, KeyError) else error
            cause = f"has a {name!r}{location} that {reason}"
            data.add_problem(image.split, image.problem_file, cause, excludes_image=False)
            add_ignored_region(record, getattr(error, "annotation", annotation))
    return record
