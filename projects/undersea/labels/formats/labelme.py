"""Read LabelMe's format: a JSON file for each image."""

import base64
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ..class_names import normalize_class_name
from ..dataset import LabelledData
from ..file_index import FileIndex
from ..image_resolver import ImageResolver, report_unlabelled_images
from ..records import Record
from .record_builder import (
    NoAreaError,
    RawImage,
    RawObject,
    add_images,
    make_bounding_box,
    make_ellipse,
    merge_shapes,
    parse_size,
)

_BOX_TYPES = "rectangle", "oriented_rectangle", "rotation"  # the last is X-AnyLabeling's
_AREA_TYPES = *_BOX_TYPES, "circle", "mask", "polygon", "", None


def read_dataset(
    source: Path, files: dict[Path, Any], errors: dict[Path, str], index: FileIndex
) -> LabelledData:
    data, resolver, images = LabelledData(source, "LabelMe"), ImageResolver(index), []
    splits = {path: index.get_directory_split(path.parent) or "train" for path in (*files, *errors)}
    for path, cause in errors.items():
        data.add_problem(splits[path], path, cause)
    for path, content in files.items():
        try:
            image = resolver.resolve_single_image(content.get("imagePath") or "", path)
            size = parse_size(content.get("imageHeight"), content.get("imageWidth"))
            images.append(RawImage(splits[path], image, size, path, _group_shapes(content)))
        except (AttributeError, TypeError, ValueError) as error:
            data.add_problem(splits[path], path, f"cannot be read as LabelMe: {error}")
    add_images(data, images)
    report_unlabelled_images(data, index, "have no JSON file", "save it in LabelMe without shapes")
    return data


def _group_shapes(content: Record) -> list[RawObject]:
    """Return a file's objects. Shapes with the same name and group_id are one object."""
    groups: dict[Any, tuple[str, list[Record]]] = {}
    for shape_index, shape in enumerate(content["shapes"]):
        group_id, name = shape.get("group_id"), str(shape.get("label") or "").strip()
        key = normalize_class_name(name), group_id, shape_index if group_id is None else None
        groups.setdefault(key, (name, []))[1].append(shape)
    return [
        RawObject(
            name,
            partial(merge_shapes, _parse_shape, shapes),
            has_area=shapes[0].get("shape_type") in _AREA_TYPES,
        )
        for name, shapes in groups.values()
    ]


def _parse_shape(shape: Record, image: Record) -> Record:
    shape_type, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if shape_type in _BOX_TYPES:
        return make_bounding_box(points)
    if shape_type == "mask":
        return {"segmentation": _parse_mask(shape, image["height"], image["width"])}
    if shape_type == "circle":
        centre, edge_point = points
        points = centre + make_ellipse(np.hypot(*(edge_point - centre)))
    elif shape_type != "polygon":
        raise NoAreaError(shape_type, points, image)
    return {"segmentation": [points.ravel().tolist()]}


def _parse_mask(shape: Record, height: int, width: int) -> Record:
    """Return the RLE of a mask that LabelMe's AI tools saved as a PNG of its bounding box."""
    canvas = Image.new("1", (width, height))
    patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
    left, top = map(int, shape["points"][0])
    canvas.paste(Image.fromarray(np.array(patch.convert("L")) > 0), (left, top))
    return mask_utils.encode(np.asfortranarray(np.array(canvas).astype(np.uint8)))
