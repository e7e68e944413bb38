"""Boxes as (x1, y1, x2, y2), and windows with integer pixel coordinates."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as rle

Box = tuple[float, float, float, float]


def compute_box_ious(row_boxes: ArrayLike, column_boxes: ArrayLike) -> np.ndarray:
    """Return the matrix of pairwise IoUs."""
    rows, columns = (np.array(boxes, float).reshape(-1, 4) for boxes in (row_boxes, column_boxes))
    if not (len(rows) and len(columns)):
        return np.zeros((len(rows), len(columns)))
    rows[:, 2:] -= rows[:, :2]
    columns[:, 2:] -= columns[:, :2]
    return rle.iou(rows, columns, [0] * len(columns))


def get_box_length(box: Box) -> float:
    """Return a box's longer side."""
    return max(box[2] - box[0], box[3] - box[1])


class Window(NamedTuple):
    """A rectangle in integer pixel coordinates. ``bottom`` and ``right`` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_origin(cls, top: int, left: int, shape: Sequence[int]) -> "Window":
        return cls(top, left, top + shape[0], left + shape[1])

    @classmethod
    def from_box(cls, box: Iterable[float]) -> "Window":
        """Return the smallest window that contains ``box``, given as (x1, y1, x2, y2)."""
        x1, y1, x2, y2 = box
        return cls(math.floor(y1), math.floor(x1), math.ceil(y2), math.ceil(x2))

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def box(self) -> Box:
        return self.left, self.top, self.right, self.bottom

    def contains_point(self, x: float, y: float, margin: float = 0) -> bool:
        contains_x = self.left - margin <= x < self.right + margin
        return contains_x and self.top - margin <= y < self.bottom + margin

    def intersect(self, other: "Window") -> "Window | None":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Window(top, left, bottom, right) if top < bottom and left < right else None

    def to_slices(self, within: "Window | None" = None) -> tuple[slice, slice]:
        """Return the slices of this window in the image, or in an array covering ``within``."""
        top, left = within[:2] if within else (0, 0)
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)
