"""Drawing objects and class maps over an image, and saving the result."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..fileio.atomic_write import write_atomically
from ..geometry import Box, Polygons
from .transforms import downscale_image

Colour = tuple[int, int, int]  # BGR

MAX_SIDE = 1920
_OPACITY = 0.3
_FRACTION_BITS = 4  # of the coordinates that OpenCV draws with
# RGB. These ten are distinguishable on blue and green water.
_PALETTE = "ffd21f ff5c8a 7dff6b ff8a1f c58bff 3df2ff f5e6c8 ff3b30 5b9dff ff00ff".split()  # noqa: SIM905
_FONT_LOCK = Lock()  # FreeType's faces cannot be shared between threads


class OverlayShape(NamedTuple):
    """An object to draw. If it has no polygons, its box is drawn."""

    label: int
    box: Box
    polygons: Polygons
    caption: str
    filled: bool = True


class ClassMap(NamedTuple):
    labels: np.ndarray  # (h, w), at any resolution
    names: dict[int, str]  # of the classes to tint


def get_class_colour(label: int) -> Colour:
    if label < len(_PALETTE):
        red, green, blue = bytes.fromhex(_PALETTE[label])
    else:
        hue = label * 0.618 % 1  # steps of the golden ratio keep hues distinct
        red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.7, 1))
    return blue, green, red


def get_css_colour(label: int) -> str:
    return f"#{bytes(get_class_colour(label)[::-1]).hex()}"


def draw_overlay(
    image: np.ndarray,
    shapes: Sequence[OverlayShape],
    class_map: ClassMap | None = None,
    max_side: int = MAX_SIDE,
    full_width: int | None = None,
) -> np.ndarray:
    """Return the BGR ``image``, downscaled to ``max_side``, with shapes and classes overlaid.

    Every shape's contour is drawn. Where captions would overlap, the first shape's is kept.

    Args:
        full_width: the width that the shapes' coordinates refer to, if ``image`` is downscaled.
    """
    canvas = downscale_image(image, max_side)
    scale = canvas.shape[1] / (full_width or image.shape[1])
    thickness = min(max(max(canvas.shape) / 900, 1), 2)  # of lines and text
    items = [(shape, _scale_rings(shape, scale)) for shape in shapes]
    captions = [(shape.caption, _find_top_point(rings), shape.label) for shape, rings in items]
    items.sort(key=lambda item: -max(map(cv2.contourArea, item[1])))  # small ones on top

    tinted = canvas.copy()
    if class_map is not None:
        captions += _tint_classes(tinted, class_map)
    for shape, rings in items:
        if shape.polygons and shape.filled:
            cv2.fillPoly(tinted, rings, get_class_colour(shape.label), shift=_FRACTION_BITS)
    canvas = cv2.addWeighted(tinted, _OPACITY, canvas, 1 - _OPACITY, 0)
    for shape, rings in items:
        colour = get_class_colour(shape.label)
        cv2.polylines(canvas, rings, True, colour, round(thickness), cv2.LINE_AA, _FRACTION_BITS)

    occupied: list[tuple[int, int, int]] = []
    for text, point, label in captions:
        if text:
            tag = render_caption(text, get_class_colour(label), round(12 * thickness))
            _paste_caption(canvas, tag, point, occupied)
    return canvas


def render_caption(text: str, background: Colour, size: int) -> np.ndarray:
    """Return an image of ``text`` in black on ``background``."""
    text = text.encode(errors="replace").decode().replace("\n", " ")
    with _FONT_LOCK:
        tag = Image.new("RGB", (int(_load_font(size).getlength(text)) + 4, size + 3), background)
        ImageDraw.Draw(tag).text((2, 0), text, "black", _load_font(size))
    return np.asarray(tag)


def to_jpeg(image: np.ndarray, quality: int = 85) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def write_jpeg(image: np.ndarray, path: Path, quality: int = 85) -> None:
    with write_atomically(path) as file:
        file.write(to_jpeg(image, quality))


def _tint_classes(canvas: np.ndarray, class_map: ClassMap) -> list[tuple[str, np.ndarray, int]]:
    """Paint the classes, and return a caption for each, at the point farthest from its boundary."""
    size, subsampled = canvas.shape[1::-1], class_map.labels[::4, ::4]
    labels = cv2.resize(class_map.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    palette = np.zeros((256, 1, 3), np.uint8)
    is_tinted = np.zeros(256, np.uint8)
    captions = []
    for label, name in class_map.names.items():
        palette[label], is_tinted[label] = get_class_colour(label), 1
        if (inside := subsampled == label).mean() > 0.005:
            distances = cv2.distanceTransform(np.pad(inside, 1).view(np.uint8), cv2.DIST_L1, 3)
            point = np.array(cv2.minMaxLoc(distances)[3]) * size / subsampled.shape[::-1]
            captions.append((name, point, label))
    cv2.copyTo(cv2.LUT(cv2.merge([labels] * 3), palette), cv2.LUT(labels, is_tinted), canvas)
    return captions


def _scale_rings(shape: OverlayShape, scale: float) -> list[np.ndarray]:
    x1, y1, x2, y2 = shape.box
    rings = shape.polygons.to_arrays() or [np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])]
    return [np.round((ring * scale - 0.5) * 2**_FRACTION_BITS).astype(np.int32) for ring in rings]


def _find_top_point(rings: Iterable[np.ndarray]) -> np.ndarray:
    """Return the highest point of the largest ring."""
    ring = max(rings, key=cv2.contourArea)
    return ring[ring[:, 1].argmin()] / 2**_FRACTION_BITS


def _paste_caption(
    canvas: np.ndarray, tag: np.ndarray, point: np.ndarray, occupied: list[tuple[int, int, int]]
) -> None:
    """Paste ``tag`` above or below ``point``, unless both overlap a caption in ``occupied``."""
    height, width = tag.shape[:2]
    x = max(min(int(point[0]), canvas.shape[1] - width), 0)
    above = max(int(point[1]) - height, 0)
    for y in (above, above + height):
        if all(x >= x2 or x + width <= x1 or abs(y - top) >= height for x1, x2, top in occupied):
            occupied.append((x, x + width, y))
            area = canvas[y : y + height, x : x + width]
            area[...] = tag[: area.shape[0], : area.shape[1]]
            return


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's default font has no accents. This is DejaVu's Latin, Greek and Cyrillic subset.
    return ImageFont.truetype(Path(__file__).parent / "fonts/DejaVuSans.ttf", size)
