"""Resizing and cropping images, for a model or for display."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np

from ..errors import InputError
from ..geometry import Box, Window, get_box_length

MAX_SHORT_SIDE, MAX_LONG_SIDE = 4096, 16_384  # of a model's input
CROP_SIDE = 168  # pixels in a species crop: 12 of DINOv2's patches
CROP_MARGIN = 1.2  # ratio of a species crop's side to the longer side of its box


@dataclass(frozen=True)
class ResizeSettings:
    """How images are resized for a model. A model file stores this as its preprocessing.

    Attributes:
        min_size, max_size: the length of the short side, and the limit on the long side.
        size_multiple: each side is then resized up to a multiple of this.
        scales: factors on both sizes, for multi-scale inference.
        antialias: see :func:`resize_image`.
    """

    min_size: int
    max_size: int
    size_multiple: int = 1
    scales: Sequence[float] = ()
    antialias: bool = False

    def __post_init__(self) -> None:
        limits = {"min_size": MAX_SHORT_SIDE, "max_size": 2**63, "size_multiple": 256}
        for name, limit in limits.items():
            value = getattr(self, name)
            if not (isinstance(value, int | np.integer) and 0 < value <= limit):
                bound = "" if name == "max_size" else f" and at most {limit}"
                raise ValueError(f"{name} must be an integer above 0{bound}, got {value!r}")
        if len(self.scales) > 32 or not all(0 < scale <= 4 for scale in self.scales):
            raise ValueError(f"scales must be at most 32 factors up to 4, got {self.scales}")

    def override_sizes(self, min_size: int | None, max_size: int | None) -> Self:
        """Return a copy with these sizes. ``min_size`` alone lifts the limit on the long side."""
        if min_size is not None and max_size is None:
            max_size = MAX_LONG_SIDE
        sizes = {"min_size": min_size, "max_size": max_size}
        changes: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
        try:
            return replace(self, **changes)
        except ValueError as error:
            raise InputError(str(error)) from error

    def apply(self, image: np.ndarray) -> np.ndarray:
        resized = self.scale(image)
        return resize_image(
            resized, [side + -side % self.size_multiple for side in resized.shape[:2]]
        )

    def scale(self, image: np.ndarray, factor: float = 1) -> np.ndarray:
        limits = round(factor * self.min_size), round(factor * min(self.max_size, MAX_LONG_SIDE))
        return resize_image(image, compute_resized_shape(image.shape[:2], *limits), self.antialias)


def resize_image(image: np.ndarray, size: Sequence[int], antialias: bool = False) -> np.ndarray:
    """Resize ``image`` to ``size``, a height and width.

    Args:
        antialias: average areas when downscaling. The published models were trained without it,
            but aliasing makes the texture of a large photo noise to a small model.
    """
    if not (antialias and size[0] < image.shape[0]):
        return cv2.resize(image, (size[1], size[0]), interpolation=cv2.INTER_LINEAR)
    # Averaging is several times faster for a factor of exactly two.
    while image.shape[0] >= 2 * size[0] and image.shape[1] >= 2 * size[1]:
        if image.shape[0] % 2 or image.shape[1] % 2:
            break
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (size[1], size[0]), interpolation=cv2.INTER_AREA)


def compute_resized_shape(size: Sequence[int], min_size: int, max_size: int) -> tuple[int, int]:
    """Scale ``size`` to the short side ``min_size``, with the long side within ``max_size``."""
    scale = min(min_size / min(size), max_size / max(size))
    height, width = (max(int(side * scale + 0.5), 1) for side in size)
    return height, width


def limit_shape(size: Sequence[int], max_side: int) -> tuple[int, int]:
    """Return ``size``, scaled down if a side exceeds ``max_side``."""
    return compute_resized_shape(size, min(size), max_side)


def downscale_image(image: np.ndarray, max_side: int) -> np.ndarray:
    return resize_image(image, limit_shape(image.shape[:2], max_side), antialias=True)


def crop_square(image: np.ndarray, box: Box) -> np.ndarray:
    """Return a square crop centred on ``box``, replicating the image's border where necessary."""
    side = max(round(CROP_MARGIN * get_box_length(box)), 2)
    top, left = (round((box[axis] + box[axis + 2] - side) / 2) for axis in (1, 0))
    square, bounds = (
        Window.from_origin(top, left, (side, side)),
        Window.from_origin(0, 0, image.shape),
    )
    visible = square.intersect(bounds) or bounds
    top, left, bottom, right = np.abs(np.subtract(square, visible)).tolist()
    crop = cv2.copyMakeBorder(
        image[visible.to_slices()], top, bottom, left, right, cv2.BORDER_REPLICATE
    )
    if side > CROP_SIDE:
        return resize_image(crop, (CROP_SIDE, CROP_SIDE), antialias=True)
    return cv2.resize(crop, (CROP_SIDE, CROP_SIDE), interpolation=cv2.INTER_CUBIC)
