"""Build and validate image and annotation records in Detectron2's standard format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as mask_utils

from ..geometry import Box, to_rle

Record = dict[str, Any]  # an image, or one of its annotations
# Takes a label, a COCO annotation and its image record, and returns the annotation record. The
# message of its ValueError follows "a label" in a sentence.
Converter = Callable[[int, Record, Record], Record]

_XYWH_ABS = 1  # the integer value of Detectron2's BoxMode.XYWH_ABS


class NoMaskError(ValueError):
    """An annotation has only a box, or only polygons of fewer than three points."""


def make_image_record(path: Path, image_id: int | str, height: int, width: int) -> Record:
    size = {"height": int(height), "width": int(width)}
    return {"file_name": str(path), "image_id": image_id, **size, "annotations": []}


def make_box_annotation(label: int, box: list[float]) -> Record:
    """Return an annotation without a mask. ``box`` is x, y, width and height."""
    return {"category_id": label, "bbox": box, "bbox_mode": _XYWH_ABS, "iscrowd": 0}


def convert_box(label: int, annotation: Record, _image: Record) -> Record:
    """Convert only the box of a COCO annotation, without clipping or validating it."""
    if "bbox" not in annotation:
        raise ValueError("has no box")
    return make_box_annotation(label, annotation["bbox"])


def convert_instance(label: int, annotation: Record, image: Record) -> Record:
    """Convert a COCO annotation that has a mask. A missing box or area is computed from it."""
    size = image["height"], image["width"]
    mask = _parse_mask(annotation.get("segmentation") or [], *size)
    box, area = annotation.get("bbox"), annotation.get("area")
    if not (box and area):
        rle = to_rle(mask, *size)
        box, area = box or mask_utils.toBbox(rle), area or mask_utils.area(rle)
    return {
        "category_id": label,
        "segmentation": mask,
        "bbox": _parse_coordinates(box, max(size)),
        "bbox_mode": _XYWH_ABS,
        "area": float(area),
        "iscrowd": int(annotation.get("iscrowd") or 0),
    }


def convert_mask_or_box(label: int, annotation: Record, image: Record) -> Record:
    """Convert a COCO annotation with its mask or, if it has none, with its clipped box."""
    try:
        return convert_instance(label, annotation, image)
    except NoMaskError:
        if not annotation.get("bbox"):
            raise
    box = _clip_box(annotation["bbox"], image)
    return make_box_annotation(label, box) | {"iscrowd": int(annotation.get("iscrowd") or 0)}


def add_ignored_region(image: Record, annotation: Record) -> None:
    """Append the box of an excluded annotation, or else the full image, to ``image["ignored"]``.

    This prevents training on the object as background.
    """
    try:
        box = _clip_box(
            annotation.get("bbox") or convert_instance(0, annotation, image)["bbox"], image
        )
    except (AttributeError, TypeError, ValueError):
        box = [0, 0, image["width"], image["height"]]
    image.setdefault("ignored", []).append(box)


def xywh_to_xyxy(box: Sequence[float]) -> Box:
    """Convert x, y, width and height to x1, y1, x2, y2."""
    x, y, width, height = box
    return x, y, x + width, y + height


def _clip_box(box: Any, image: Record) -> list[float]:
    size = image["width"], image["height"]
    if len(coordinates := _parse_coordinates(box, max(size))) != 4:
        raise ValueError(f"has a box of {len(coordinates)} values; expected 4")
    x1, y1, x2, y2 = np.clip(xywh_to_xyxy(coordinates), 0, size * 2).tolist()
    if min(x2 - x1, y2 - y1) < 1:
        raise ValueError("has a box that covers no pixel of the image")
    return [x1, y1, x2 - x1, y2 - y1]


def _parse_mask(mask: Any, height: int, width: int) -> Any:
    if isinstance(mask, dict):
        if list(mask.get("size", ())) != [height, width]:
            raise ValueError(f"has a mask of size {mask.get('size')}; expected {[height, width]}")
        counts, area = mask.get("counts") or [0], height * width
        if not isinstance(counts, str | bytes) and (min(counts) < 0 or sum(counts) != area):
            raise ValueError(f"has run lengths that are negative or do not sum to {area}")
        return to_rle(mask, height, width)
    if not mask:
        raise NoMaskError("has no mask")
    polygons = mask if isinstance(mask[0], list) else [mask]
    polygons = [_parse_coordinates(polygon, max(height, width)) for polygon in polygons]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("has a polygon with an odd number of coordinates")
    # Fewer than three points have no area, and pycocotools would read two points as a box.
    if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
        return polygons
    raise NoMaskError("has a polygon of fewer than three points")


def _parse_coordinates(values: Any, longest_side: int) -> list[float]:
    coordinates = np.asarray(values, float).ravel()
    # pycocotools rasterizes a polygon's edges pixel by pixel, even far outside the image.
    limit = 100 * longest_side
    if not (is_valid := np.abs(coordinates) < limit).all():
        raise ValueError(
            f"has the coordinate {coordinates[~is_valid][0]:g}; expected a finite value with "
            f"magnitude below {limit}"
        )
    return coordinates.tolist()
