"""Read or rasterize the label of every pixel of a record."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..geometry import LocalMask, Window, to_rle
from ..media.images import apply_orientation, open_header, read_image
from .records import Record, xywh_to_xyxy

IGNORE = 255
COLOUR_FLAG = 1 << 24  # set in a pixel value whose three low bytes are red, green and blue


def read_label_map(record: Record) -> np.ndarray:
    """Return the label of each pixel of a record, as (H, W).

    The record's mask file contains labels, SUIM's colours, or the keys of its ``sem_seg_legend``.
    A record without a mask file has ``points``, as rows of (row, column, label), or else
    annotations and the label of their ``background``.
    """
    size = record["height"], record["width"]
    if "points" in record:
        return paint_points(record["points"], size)
    if "background" in record:
        return _paint_annotations(record)
    if (path := record.get("sem_seg_file_name")) is None:
        raise InputError(f"{record['file_name']} has no label map, which a semantic model needs")
    if record.get("sem_seg_format") == "suim":
        # The label is 4R + 2G + B. Some masks were saved lossily, so the channels are thresholded.
        labels = (read_image(path) > 127) @ np.array([1, 2, 4], np.uint8)
        labels = labels[: size[0]]  # some masks have extra rows at the bottom
    elif legend := record.get("sem_seg_legend"):
        values = read_pixel_values(path, record["sem_seg_format"] == "colours")
        labels = np.full(values.shape, IGNORE, np.uint8)
        for value in find_unique_values(values):
            labels[values == value] = legend.get(value, IGNORE)
    else:
        with open_header(path) as image:
            labels = np.array(image)
    labels = labels.astype(np.uint8, copy=False)
    if orientation := record.get("sem_seg_orientation"):
        labels = apply_orientation(labels, orientation)
    if labels.shape != size and not np.ptp(labels):  # Roboflow does not resize an empty mask
        return np.full(size, labels.flat[0])
    if labels.shape != size:
        raise InputError(f"{path} has the shape {labels.shape}; expected its image's, {size}")
    return labels


def count_pixels(record: Record) -> dict[int, int]:
    """Return the pixel count of each label that occurs in a record."""
    counts = np.bincount(read_label_map(record).ravel())[:IGNORE]
    return {int(label): int(counts[label]) for label in counts.nonzero()[0]}


def paint_points(points: np.ndarray, size: Sequence[int], cell_size: int = 1) -> np.ndarray:
    """Return a label map in which only the grid cells that contain a point are labelled."""
    rows, columns, labels = points[((points[:, :2] >= 0) & (points[:, :2] < size)).all(1)].T
    cells = np.full([math.ceil(side / cell_size) for side in size], IGNORE, np.uint8)
    cells[rows // cell_size, columns // cell_size] = labels
    if cell_size == 1:
        return cells
    return cells.repeat(cell_size, 0).repeat(cell_size, 1)[: size[0], : size[1]]


def read_pixel_values(path: str | Path, as_colours: bool = False) -> np.ndarray:
    """Return one integer for each pixel of a mask: see :func:`pack_colour`.

    Args:
        as_colours: for an image with a palette, return its colours and not their indices.
    """
    with open_header(path) as image:
        try:
            if len(image.getbands()) == 1 and not (as_colours and image.mode == "P"):
                return np.array(image.convert("L") if image.mode == "1" else image, np.int32)
            return pack_colour(*np.array(image.convert("RGB"), np.int32).transpose(2, 0, 1))
        except (OSError, SyntaxError) as error:
            raise InputError(f"{path} is damaged or truncated") from error


def pack_colour(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Pack colours into integers. A grey becomes its level, as in a single-channel mask."""
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR_FLAG | red << 16 | green << 8 | blue)


def find_unique_values(values: np.ndarray) -> list[int]:
    """Return the sorted values of a mask. For speed, only the first pixel of each run is sorted."""
    flat = values.ravel()
    return np.unique(flat[np.flatnonzero(np.diff(flat, prepend=flat[0] - 1))]).tolist()


def _paint_annotations(record: Record) -> np.ndarray:
    """Paint small masks over large ones. The pixels of a box without a mask are ignored."""
    size, annotations = (record["height"], record["width"]), record["annotations"]
    labels = np.full(size, record["background"], np.uint8)
    boxes = [item["bbox"] for item in annotations if "segmentation" not in item]
    for box in (*boxes, *record.get("ignored", ())):
        labels[Window.from_box(xywh_to_xyxy(box)).to_slices()] = IGNORE
    instances = (item for item in annotations if "segmentation" in item)
    for instance in sorted(instances, key=lambda instance: -instance["area"]):
        mask = LocalMask.decode(to_rle(instance["segmentation"], *size))
        labels[mask.window.to_slices()][mask.pixels] = instance["category_id"]
    return labels
