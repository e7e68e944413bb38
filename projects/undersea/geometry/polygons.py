"""Conversion of masks to polygons, which are stored as text."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from .masks import LocalMask

_TOLERANCE = 0.5  # maximum distance of a simplified polygon from the mask's edge, in pixels
_COARSE_TOLERANCE = 1 / 150  # of the mask's length: about a third of a cell of the mask head
_MIN_RING_AREA = 0.02  # of the mask's area, for coarse polygons
_UPSCALE_LIMIT = 250_000  # pixels in a mask's window, from which it is traced without upscaling


class Polygons(NamedTuple):
    """The polygons of a mask, as text, so that large surveys are exported without parsing.

    Each line of ``text`` is one ring, "x1 y1 x2 y2 ...". A hole starts with "hole " and belongs to
    the ring before it.
    """

    text: str = ""

    @classmethod
    def trace(cls, mask: LocalMask, is_coarse: bool = False) -> "Polygons":
        """Return the simplified contours of ``mask``.

        Args:
            is_coarse: omit the detail that is only an artefact of upscaling a large mask.
        """
        if not mask.area:
            return cls()
        # Contours pass through pixel centres, so they erode an upscaled mask less.
        scale = 2 if mask.pixels.size < _UPSCALE_LIMIT else 1
        pixels: np.ndarray = mask.pixels.astype(np.uint8)
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
        contours, hierarchy = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)

        tolerance = max(_TOLERANCE, _COARSE_TOLERANCE * max(mask.window.shape) * is_coarse) * scale
        shapes: dict[int, list[list[float]]] = {}
        for index, (contour, (*_, parent)) in enumerate(zip(contours, hierarchy[0], strict=True)):
            if is_coarse and cv2.contourArea(contour) < _MIN_RING_AREA * mask.area * scale**2:
                continue
            simplified = cv2.approxPolyDP(contour, tolerance, closed=True)
            points = (simplified if len(simplified) >= 4 else contour)[:, 0]
            ring = ((points + 0.5) / scale + (mask.window.left, mask.window.top)).ravel().tolist()
            if len(points) >= 3 and parent < 0:
                shapes[index] = [ring]
            elif len(points) >= 3 and parent in shapes:
                shapes[parent].append(ring)
        return cls.from_shapes(list(shapes.values()))

    @classmethod
    def from_shapes(cls, shapes: list[list[list[float]]]) -> "Polygons":
        """Serialize ``shapes``, each of which is an outer ring followed by its holes."""
        lines = (
            "hole " * (index > 0) + " ".join(f"{value:.10g}" for value in ring)
            for shape in shapes
            for index, ring in enumerate(shape)
        )
        return cls("\n".join(lines))

    def __bool__(self) -> bool:
        return bool(self.text)

    @property
    def has_holes(self) -> bool:
        return "hole" in self.text

    def iterate_rings(self) -> Iterator[tuple[bool, str]]:
        """Yield whether each ring is a hole, and its coordinates."""
        for line in self.text.splitlines():
            yield line.startswith("hole"), line.removeprefix("hole ")

    def to_arrays(self) -> list[np.ndarray]:
        """Return each ring as an array of (x, y)."""
        return [np.array(ring.split(), float).reshape(-1, 2) for _, ring in self.iterate_rings()]
