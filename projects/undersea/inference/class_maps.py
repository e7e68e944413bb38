"""Build a per-pixel class map from a model's logits, and compute cover from it."""

from collections.abc import Iterator

import cv2
import numpy as np

from ..geometry import LocalMask, Window
from ..media.transforms import resize_image
from .detection import Detection
from .tiling import Tile

NO_DATA = 255  # the label of transparent pixels


class ClassMapBuilder:
    """Assembles the class map of an image from the logits of its tiles.

    Args:
        image_shape: the height and width of the image.
        scale: the map's size as a fraction of ``image_shape``.
    """

    def __init__(self, image_shape: tuple[int, int], scale: float) -> None:
        shape = [max(round(side * scale), 1) for side in image_shape]
        self.labels = np.full(shape, NO_DATA, np.uint8)
        self._scales = np.tile(np.divide(shape, image_shape), 2)
        self._sums = np.zeros((2, NO_DATA))  # per class: probability sum and pixel count

    def add_tile(self, tile: Tile, logits: np.ndarray) -> None:
        """Label the core of ``tile`` from ``logits``, which span the tile's window."""
        window, core = (Window(*(self._scales * box).round().astype(int).tolist()) for box in tile)
        if not all(core.shape):
            return
        max_logits = np.full(core.shape, -np.inf, np.float32)
        labels = np.zeros(core.shape, np.uint8)
        for label, plane in enumerate(logits):  # resizing all planes together may exhaust memory
            plane = resize_image(plane, window.shape)[core.to_slices(within=window)]
            labels[plane > max_logits] = label
            np.maximum(max_logits, plane, out=max_logits)
        self.labels[core.to_slices()] = labels

        coarse = logits[:, ::4, ::4].reshape(len(logits), -1)
        probabilities = 1 / np.exp(coarse - coarse.max(0)).sum(0)
        self._sums[0] += np.bincount(coarse.argmax(0), probabilities, NO_DATA)
        self._sums[1] += np.bincount(coarse.argmax(0), minlength=NO_DATA)

    def mask_transparent_pixels(self, opaque: np.ndarray) -> None:
        size = self.labels.shape[::-1]
        resized = cv2.resize(opaque.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
        self.labels[resized == 0] = NO_DATA

    def iterate_regions(self) -> Iterator[Detection]:
        """Yield one detection for each class's pixels, scored by their mean probability."""
        scores = self._sums[0] / self._sums[1].clip(1)
        for label in compute_cover(self.labels):
            mask = LocalMask.from_pixels(self.labels == label)
            yield Detection(label, float(scores[label]), mask.window.box, mask)


def compute_cover(class_map: np.ndarray) -> dict[int, float]:
    """Return each class's percentage of the pixels that are not transparent."""
    strips = np.array_split(class_map, 16)  # np.bincount casts each pixel to int64
    counts = np.sum([np.bincount(strip.ravel(), minlength=256) for strip in strips], 0)[:NO_DATA]
    return {int(label): float(100 * counts[label] / counts.sum()) for label in counts.nonzero()[0]}
