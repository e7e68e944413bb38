"""Estimate the mask inside a reviewer's box, and track that box through neighbouring frames."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from ...geometry import Box, LocalMask, Window
from ...media.transforms import downscale_image, resize_image
from ..store import Frame

_WORKING_SIDE = 96  # pixels to which an object and its surroundings are downscaled
_MIN_FILL_FRACTION = 0.2  # of its box, for a plausible mask
_MIN_CORRELATION = 0.7
_SEARCH_RADIUS = 2  # box lengths around the previous position


def clip_box_to_frame(box: Box, frame: Frame) -> Box | None:
    """Clip ``box`` to ``frame``. Return ``None`` if a side is then shorter than one pixel."""
    x1, y1, x2, y2 = np.clip(box, 0, (frame.width, frame.height) * 2).round(2).tolist()
    return (x1, y1, x2, y2) if min(x2 - x1, y2 - y1) >= 1 else None


def estimate_mask(image: np.ndarray | None, box: Box) -> LocalMask:
    """Segment the object in ``box`` with GrabCut, falling back to the inscribed ellipse."""
    window = Window.from_box(box)
    y, x = np.ogrid[-1 : 1 : window.shape[0] * 1j, -1 : 1 : window.shape[1] * 1j]
    ellipse = LocalMask(window, (x**2 + y**2 <= 1.05) | (min(window.shape) < 4))
    if image is None or min(window.shape) < 4:
        return ellipse
    context = _expand_window(window, max(window.shape) // 3 + 2, image)
    crop = downscale_image(image[context.to_slices()], _WORKING_SIDE)
    prior = np.full(context.shape, cv2.GC_BGD, np.uint8)
    prior[window.to_slices(within=context)] = np.where(ellipse.pixels, cv2.GC_PR_FGD, cv2.GC_PR_BGD)
    labels = cv2.resize(prior, crop.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    background, foreground = np.zeros((2, 1, 65))  # buffers for OpenCV's colour models
    try:
        cv2.grabCut(crop, labels, (0, 0, 0, 0), background, foreground, 3, cv2.GC_INIT_WITH_MASK)
    except cv2.error:  # too few foreground or background pixels to fit a colour model
        return ellipse
    pixels = resize_image((labels == cv2.GC_PR_FGD).astype(np.float32), context.shape) >= 0.5
    pixels = pixels[window.to_slices(within=context)]
    return LocalMask(window, pixels) if pixels.mean() >= _MIN_FILL_FRACTION else ellipse


def track_box(
    image: np.ndarray, box: Box, next_images: Iterable[np.ndarray | None]
) -> Iterator[Box]:
    """Yield the position of ``box`` in each of ``next_images``, until template matching fails."""
    window = Window.from_box(box)
    scale = min(_WORKING_SIDE / 2 / max(window.shape), 1)

    def downscale_crop(crop: np.ndarray) -> np.ndarray:
        shape = [max(round(side * scale), 1) for side in crop.shape[:2]]
        return resize_image(crop, shape, antialias=True)

    template = downscale_crop(image[window.to_slices()])
    if template.std((0, 1)).max() <= 1:  # a uniform template has no defined correlation
        return
    for next_image in next_images:
        if next_image is None or next_image.shape != image.shape:
            return
        search_window = _expand_window(window, _SEARCH_RADIUS * max(window.shape), image)
        crop = downscale_crop(next_image[search_window.to_slices()])
        correlations = cv2.matchTemplate(crop, template, cv2.TM_CCOEFF_NORMED)
        _, max_correlation, _, (x, y) = cv2.minMaxLoc(correlations)
        if max_correlation < _MIN_CORRELATION:
            return
        top = min(search_window.top + round(y / scale), image.shape[0] - window.shape[0])
        left = min(search_window.left + round(x / scale), image.shape[1] - window.shape[1])
        window = Window.from_origin(top, left, window.shape)
        yield window.box


def _expand_window(window: Window, margin: int, image: np.ndarray) -> Window:
    top, left, bottom, right = window
    expanded = Window(top - margin, left - margin, bottom + margin, right + margin)
    return expanded.intersect(Window.from_origin(0, 0, image.shape)) or window
