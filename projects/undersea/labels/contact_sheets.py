"""Draw contact sheets of sample images, with their labels or a model's predictions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry import Box, LocalMask, Polygons, Window, to_rle
from ..media.images import read_image
from ..media.transforms import CROP_SIDE, compute_resized_shape, resize_image
from ..media.visualization import OverlayShape, draw_overlay, render_caption, write_jpeg
from .dataset import LabelledData, LabelType
from .label_maps import read_label_map
from .records import Record, xywh_to_xyxy

IMAGES_PER_SHEET, CROPS_PER_SHEET = 12, 66  # images, or crops, on one sheet
_MAX_CANDIDATES = 2000
# In pixels.
_PANEL_SIDE, _LINE_HEIGHT, _GAP, _POINT_RADIUS = 480, 17, 4, 3
_SHEET_WIDTH = 4 * (_PANEL_SIDE + _GAP)


def write_label_sheet(data: LabelledData, path: Path) -> None:
    sample_count = CROPS_PER_SHEET if data.label_type == LabelType.CROPS else IMAGES_PER_SHEET
    samples = (
        (read_image(record["file_name"], (record["height"], record["width"])), record, split)
        for split, records in data.splits.items()
        for record in select_samples(data, records, sample_count // len(data.splits))
    )
    if data.label_type == LabelType.CROPS:
        crops = [
            (image, [data.classes[record["label"]], _format_title(split, record)])
            for image, record, split in samples
        ]
        write_crop_sheet(sorted(crops, key=lambda crop: crop[1]), path)
    else:
        panels = [draw_label_panel(image, record, data, split) for image, record, split in samples]
        write_contact_sheet(panels, path)


def select_samples(data: LabelledData, records: Sequence[Record], count: int) -> list[Record]:
    """Select ``count`` random records, greedily covering as many classes as possible."""
    indices = np.random.default_rng(0).permutation(len(records))[:_MAX_CANDIDATES]
    candidates = [records[index] for index in indices]
    selected, covered_labels = [], set[int]()
    for _ in range(min(count, len(candidates))):
        gains = [len(set(data.get_labels(record)) - covered_labels) for record in candidates]
        selected.append(candidates.pop(int(np.argmax(gains))))
        covered_labels.update(data.get_labels(selected[-1]))
    return selected


def iterate_masks(record: Record) -> Iterator[tuple[int, LocalMask]]:
    """Yield a label and a mask for each point, semantic class or annotation of a record."""
    size = record["height"], record["width"]
    if "points" in record:
        radius = math.ceil(_POINT_RADIUS * max(max(size) / _PANEL_SIDE, 1))
        for y, x, label in record["points"].tolist():
            yield (
                label,
                LocalMask.from_window(Window(y - radius, x - radius, y + radius, x + radius)),
            )
    elif "pixels" in record:
        label_map = read_label_map(record)
        for label in record["pixels"]:
            yield label, LocalMask.from_pixels(label_map == label)
    else:
        for annotation in record["annotations"]:
            if "segmentation" in annotation:
                mask = LocalMask.decode(to_rle(annotation["segmentation"], *size))
            else:
                mask = LocalMask.from_window(Window.from_box(xywh_to_xyxy(annotation["bbox"])))
            yield annotation["category_id"], mask


def draw_label_panel(
    image: np.ndarray, record: Record, data: LabelledData, title: str
) -> np.ndarray:
    """Draw the labels of ``record`` on a copy of its ``image``."""
    shapes = [
        _make_shape(data, label, mask.window.box, mask) for label, mask in iterate_masks(record)
    ]
    if data.label_type == LabelType.POINTS:  # there is space for only one caption for each class
        captioned = {shape.label: shape for shape in shapes}
        shapes = [
            shape if shape is captioned[shape.label] else shape._replace(caption="")
            for shape in shapes
        ]
    elif data.label_type == LabelType.OBJECTS:
        shapes = [
            shape if "segmentation" in annotation else shape._replace(polygons=Polygons())
            for shape, annotation in zip(shapes, record["annotations"], strict=True)
        ]
        ignored_boxes = map(xywh_to_xyxy, record.get("ignored", ()))
        shapes += [
            OverlayShape(len(data.classes), box, Polygons(), "(ignored)") for box in ignored_boxes
        ]
    return _add_title(
        draw_overlay(image, shapes, max_side=_PANEL_SIDE), [_format_title(title, record)]
    )


def draw_prediction_panel(
    image: np.ndarray, detections: Iterable[Any], data: LabelledData
) -> np.ndarray:
    """Draw ``detections``, each with a label, a score, a box and a mask, on a copy of ``image``."""
    shapes = [_make_shape(data, item.label, item.box, item.mask, item.score) for item in detections]
    return _add_title(draw_overlay(image, shapes, max_side=_PANEL_SIDE), ["predicted"])


def write_crop_sheet(crops: Sequence[tuple[np.ndarray, list[str]]], path: Path) -> None:
    """Write a sheet of crops, each below its lines of text."""
    panels = [
        _add_title(
            resize_image(crop, compute_resized_shape(crop.shape[:2], CROP_SIDE, CROP_SIDE), True),
            lines,
            CROP_SIDE,
        )
        for crop, lines in crops
    ]
    write_contact_sheet(panels, path)


def write_contact_sheet(panels: Sequence[np.ndarray], path: Path) -> None:
    """Write panels of equal width in a grid, as a JPEG file. Without panels, write no file."""
    if not panels:
        return
    column_count = _SHEET_WIDTH // (stride := panels[0].shape[1] + _GAP)
    rows = [panels[start : start + column_count] for start in range(0, len(panels), column_count)]
    tops = np.cumsum([0, *(max(map(len, row)) + _GAP for row in rows)]).tolist()
    sheet = np.full((tops[-1], len(rows[0]) * stride, 3), 255, np.uint8)
    for top, row in zip(tops, rows, strict=False):
        for column, panel in enumerate(row):
            _paste_image(panel, sheet, top, column * stride)
    write_jpeg(sheet, path)


def _make_shape(
    data: LabelledData, label: int, box: Box, mask: LocalMask, score: float | None = None
) -> OverlayShape:
    text = data.classes[label] + ("" if score is None or data.is_semantic else f" {score:.2f}")
    is_background = label == 0 and data.label_type == LabelType.PIXELS
    return OverlayShape(label, box, Polygons.trace(mask), text, not is_background)


def _format_title(prefix: str, record: Record) -> str:
    return f"{prefix}: {Path(record['file_name']).name}"


def _add_title(image: np.ndarray, lines: Sequence[str], width: int = _PANEL_SIDE) -> np.ndarray:
    panel = np.full((len(lines) * _LINE_HEIGHT + len(image), width, 3), 255, np.uint8)
    for index, line in enumerate(lines):
        text_image = render_caption(line, (255, 255, 255), 12)[:, :width]
        _paste_image(text_image, panel, index * _LINE_HEIGHT + 1, 0)
    _paste_image(image, panel, len(lines) * _LINE_HEIGHT, 0)
    return panel


def _paste_image(image: np.ndarray, canvas: np.ndarray, top: int, left: int) -> None:
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
