"""Query the classes that a model gave to a frame's pixels, from its class map or its masks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
from pycocotools import mask as rle

from ..geometry import RLE, LocalMask, Window, merge_masks
from ..inference.class_maps import NO_DATA, compute_cover
from .store import Frame

NO_CLASS = NO_DATA - 1  # the label of the pixels outside all masks


class FrameClasses:
    """The classes of one frame.

    Args:
        frame: its detections, with their masks, define the classes if there is no ``class_map``.
        class_map: as a PNG, at any resolution.
        is_exhaustive: whether every pixel that has data has a class.
    """

    def __init__(self, frame: Frame, class_map: bytes | None, is_exhaustive: bool) -> None:
        self._frame, self._shape = frame, (frame.height, frame.width)
        self.is_exhaustive, self._labels = is_exhaustive, None
        if class_map is not None:
            self._labels = cv2.imdecode(np.frombuffer(class_map, np.uint8), cv2.IMREAD_GRAYSCALE)

    def compute_cover(self, window: Window) -> tuple[dict[int, float], int]:
        """Return each class's percentage of the pixels with data in ``window``, and their count."""
        pixel_count = window.shape[0] * window.shape[1]
        if self._labels is not None:
            labels = self._labels[self._scale_window(window).to_slices()]
            return compute_cover(labels), round(pixel_count * (labels != NO_DATA).mean())
        outline = rle.frPyObjects(
            np.array([[*window.box[:2], *window.shape[::-1]]], float), *self._shape
        )
        areas = {
            label: int(rle.area(rle.merge([mask, *outline], intersect=True)))
            for label, mask in self._masks.items()
        }
        if self.is_exhaustive:
            pixel_count = sum(areas.values())
        return {
            label: 100 * area / pixel_count for label, area in areas.items() if area
        }, pixel_count

    def classify_pixels(self, pixels: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Return the labels at each row and column. Masks of several classes may overlap."""
        if self._labels is not None:
            indices = (np.add(pixels, 0.5) * self._labels.shape / self._shape).astype(int)
            labels = self._labels[indices[:, 0], indices[:, 1]].tolist()
            return [[] if label == NO_DATA else [label] for label in labels]
        boxes = np.array([[column, row, 1, 1] for row, column in pixels], float)
        points = rle.frPyObjects(boxes, *self._shape)
        union, labels = merge_masks(points), [[] for _ in pixels]
        for label, mask in self._masks.items():
            hits = rle.merge([mask, union], intersect=True)  # has few runs, unlike `mask`
            for index in np.flatnonzero(rle.iou(points, [hits], [0])):
                labels[index].append(label)
        return labels

    def paint_labels(self, window: Window) -> np.ndarray:
        """Return a label map that spans the frame, with ``NO_DATA`` outside ``window``."""
        if (source := self._labels) is None:
            source = np.full(self._shape, NO_DATA if self.is_exhaustive else NO_CLASS, np.uint8)
            for label, encoded in self._masks.items():
                mask = LocalMask.decode(encoded)
                source[mask.window.to_slices()][mask.pixels] = min(label, NO_CLASS)
        labels, slices = np.full_like(source, NO_DATA), self._scale_window(window).to_slices()
        labels[slices] = source[slices]
        return labels

    @cached_property
    def _masks(self) -> dict[int, RLE]:
        by_label = defaultdict(list)
        for detection in self._frame.detections:
            by_label[detection.label].append(detection.to_rle(*self._shape))
        return {label: merge_masks(masks) for label, masks in by_label.items()}

    def _scale_window(self, window: Window) -> Window:
        """Convert ``window`` to the pixels of the class map, of which it keeps at least one."""
        if self._labels is None:
            return window
        scales = np.tile(np.divide(self._labels.shape, self._shape), 2)
        top, left, bottom, right = (scales * window).round().astype(int).tolist()
        bottom, right = max(bottom, 1), max(right, 1)
        return Window(min(top, bottom - 1), min(left, right - 1), bottom, right)
