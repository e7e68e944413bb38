"""The part of each image that counts, such as the inside of a quadrat's frame."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..errors import InputError
from .boxes import Window

_NUMBER = r"\s*(\d+(?:\.\d+)?)\s*%?\s*"
_EDGES = re.compile(r"[,; ]".join([_NUMBER] * 4))
_CORALNET_RANGES = re.compile(rf"(?i)\s*x:{_NUMBER}-{_NUMBER}/\s*y:{_NUMBER}-{_NUMBER}")
# Among N uniform points, N times a margin has an exponential distribution. By chance, the sum of
# the four exceeds the first limit with a probability of 3e-6, and one the second with 0.05.
_MIN_MARGIN_SUM, _MIN_MARGIN = 20, 3


class AnnotationArea(NamedTuple):
    """A rectangle, in percent of an image's width and height."""

    left: float = 0
    top: float = 0
    right: float = 100
    bottom: float = 100

    @classmethod
    def parse(cls, value: str | Sequence[float]) -> Self:
        """Read "left,top,right,bottom", or CoralNet's "X: 10 - 90% / Y: 10 - 90%"."""
        text = value if isinstance(value, str) else ",".join(map(str, value))
        if match := _EDGES.fullmatch(text) or _CORALNET_RANGES.fullmatch(text):
            order = (1, 2, 3, 4) if match.re is _EDGES else (1, 3, 2, 4)
            area = cls(*map(float, match.group(*order)))
            is_percent = max(area) > 1  # and not fractions
            if is_percent and area.left < area.right <= 100 and area.top < area.bottom <= 100:
                return area
        raise InputError(
            "an annotation area is the left, top, right and bottom edges in percent of the image, "
            f"such as 10,10,90,90, but got {text!r}"
        )

    @classmethod
    def from_points(cls, positions: np.ndarray) -> Self:
        """Return the area that random points were drawn from, omitting margins due to chance.

        Args:
            positions: (N, 2), the x and y of each point as a fraction of its image's sides.
        """
        positions = np.unique(positions.round(4), axis=0)  # a grid repeats in each image
        margins = np.r_[positions.min(0), 1 - positions.max(0)]
        margins[margins < 0.01] = 0  # small images have no pixel centre near their edges
        scaled = margins * len(positions)
        margins *= (scaled > _MIN_MARGIN) & (scaled.sum() > _MIN_MARGIN_SUM)
        left, top, right, bottom = (np.floor(1000 * margins) / 10).tolist()
        return cls(left, top, round(100 - right, 1), round(100 - bottom, 1))

    def __str__(self) -> str:
        return ",".join(f"{edge:g}" for edge in self)

    @property
    def is_whole_image(self) -> bool:
        return self == AnnotationArea()

    def to_window(self, shape: Sequence[int]) -> Window:
        """Return the pixels whose centres are in the area, which are at least one."""
        left, top, right, bottom = (
            (np.tile(shape[1::-1], 2) * self / 100 + 0.5).astype(int).tolist()
        )
        top, left = min(top, shape[0] - 1), min(left, shape[1] - 1)
        return Window(top, left, max(bottom, top + 1), max(right, left + 1))
