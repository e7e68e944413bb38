"""Masks cropped to their objects, and COCO's run-length encoding (RLE)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from pycocotools import mask as rle

from .boxes import Box, Window

RLE = dict[str, Any]  # COCO's: the image's "size", and compressed "counts"
_MERGE_ARITY = 8


@dataclass(frozen=True, eq=False)
class LocalMask:
    """A binary mask that stores only the pixels of one window, and is zero outside it.

    At full size, 100 masks of a 24-megapixel photo would take 2.4 GB.
    """

    window: Window
    pixels: np.ndarray  # boolean, of the window's shape

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, top: int = 0, left: int = 0) -> Self:
        """Crop ``pixels``, whose origin is at (``top``, ``left``), to their bounding box."""
        x, y, width, height = cv2.boundingRect(pixels.view(np.uint8)) if pixels.size else (0,) * 4
        window = Window.from_origin(top + y, left + x, (height, width))
        return cls(window, pixels[y : y + height, x : x + width].copy())

    @classmethod
    def from_window(cls, window: Window) -> Self:
        return cls(window, np.broadcast_to(True, window.shape))

    @classmethod
    def from_probabilities(
        cls, probabilities: np.ndarray, box: Box, height: int, width: int
    ) -> Self:
        """Resize a mask head's ``probabilities`` to ``box``, clip to the image, and binarize.

        The result equals that of Detectron2's ``paste_masks_in_image``.
        """
        window = Window.from_box(box).intersect(Window(0, 0, height, width))
        if window is None:
            return cls.from_window(Window(0, 0, 0, 0))
        x1, y1, x2, y2 = box
        columns = _resample_rows(probabilities.T, np.arange(window.left, window.right), x1, x2)
        pixels = _resample_rows(columns.T, np.arange(window.top, window.bottom), y1, y2)
        return cls(window, pixels >= 0.5)

    @classmethod
    def decode(cls, encoded: RLE) -> Self:
        window = Window.from_box(np.cumsum(rle.toBbox(encoded).reshape(2, 2), axis=0).ravel())
        return cls(window, rle.decode(encoded)[window.to_slices()].astype(bool, order="C"))

    @classmethod
    def union(cls, masks: Sequence["LocalMask"]) -> Self:
        windows = np.array([mask.window for mask in masks])
        window = Window(*windows[:, :2].min(0).tolist(), *windows[:, 2:].max(0).tolist())
        pixels = np.zeros(window.shape, bool)
        for mask in masks:
            pixels[mask.window.to_slices(within=window)] |= mask.pixels
        return cls(window, pixels)

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def get_pixels_in(self, window: Window) -> np.ndarray:
        """Return the pixels in the intersection of ``window`` and this mask's window."""
        common = self.window.intersect(window)
        return (
            self.pixels[common.to_slices(within=self.window)] if common else np.zeros((0, 0), bool)
        )

    def count_intersection(self, other: "LocalMask") -> int:
        """Return the number of pixels that are set in both masks."""
        if self.window.intersect(other.window) is None:
            return 0
        return int(
            np.count_nonzero(self.get_pixels_in(other.window) & other.get_pixels_in(self.window))
        )

    def compute_iou(self, other: "LocalMask") -> float:
        intersection = self.count_intersection(other)
        return intersection / (self.area + other.area - intersection) if intersection else 0.0

    def subtract(self, other: "LocalMask") -> "LocalMask":
        if (common := self.window.intersect(other.window)) is None:
            return self
        pixels = self.pixels.copy()
        pixels[common.to_slices(within=self.window)] &= ~other.get_pixels_in(common)
        return LocalMask(self.window, pixels)

    def translate(self, row_offset: int, column_offset: int) -> "LocalMask":
        top, left = self.window.top + row_offset, self.window.left + column_offset
        return LocalMask(Window.from_origin(top, left, self.pixels.shape), self.pixels)

    def to_array(self, height: int, width: int) -> np.ndarray:
        full_mask = np.zeros((height, width), bool)
        full_mask[self.window.to_slices()] = self.pixels
        return full_mask

    def encode(self, height: int, width: int) -> RLE:
        """Return the RLE for an image of this size, without allocating the full-size mask."""
        columns = np.pad(self.pixels.T, ((0, 0), (1, 1)))
        x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
        offsets = (x + self.window.left) * height + y + self.window.top
        edges, occurrences = np.unique(offsets, return_counts=True)
        # A run that continues from the end of one column to the start of the next has no edge.
        edges = edges[(occurrences == 1) & (edges < height * width)]
        counts = np.diff(edges, prepend=0, append=height * width).tolist()
        encoded = rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [height, width], "counts": encoded["counts"].decode()}


def to_rle(segmentation: list[list[float]] | RLE, height: int, width: int) -> RLE:
    """Convert a COCO segmentation (polygons, uncompressed or compressed RLE) to compressed RLE."""
    if isinstance(segmentation, list):
        return rle.merge(rle.frPyObjects(segmentation, height, width))
    if isinstance(segmentation["counts"], list):
        return rle.frPyObjects(segmentation, height, width)
    return segmentation


def compute_union_area(masks: Sequence[RLE]) -> int:
    return int(rle.area(merge_masks(masks)))


def merge_masks(masks: Sequence[RLE]) -> RLE:
    """Return the union of ``masks``, which must not be empty."""
    while len(masks) > 1:  # as a tree, since a single merge takes quadratic time
        starts = range(0, len(masks), _MERGE_ARITY)
        masks = [rle.merge(masks[start : start + _MERGE_ARITY]) for start in starts]
    return masks[0]


def _resample_rows(rows: np.ndarray, pixels: np.ndarray, start: float, end: float) -> np.ndarray:
    """Interpolate ``rows``, which span ``start`` to ``end`` with zeros beyond, at ``pixels``."""
    padded = np.zeros((len(rows) + 3, rows.shape[1]), np.float32)
    padded[1:-2] = rows
    positions = (pixels + 0.5 - start) / max(end - start, 1e-6) * len(rows) + 0.5
    positions = positions.clip(0, len(rows) + 1)
    indices = positions.astype(int)
    resampled = np.diff(padded, axis=0)[indices]
    resampled *= (positions - indices).astype(np.float32)[:, None]
    resampled += padded[indices]
    return resampled
