"""Converting a decoded frame for display: deinterlaced, oriented, SDR, with square pixels."""

from fractions import Fraction
from functools import cache
from typing import Any

import cv2
import numpy as np

from ..images import apply_orientation

_PQ, _HLG = 16, 18  # FFmpeg's codes for the two HDR transfer functions
_WHITE = 203  # nits of HDR reference white, which maps to SDR white (ITU-R BT.2408)
_KNEE = 0.8  # of white: brighter light is compressed instead of clipped
# From BT.2020's primaries to BT.709's (ITU-R BT.2407), with rows and columns in BGR order.
_TO_BT709 = np.array(
    [[1.1187, -0.1006, -0.0182], [-0.0083, 1.1329, -0.1246], [-0.0728, -0.5876, 1.6605]], np.float32
)
# EXIF's orientation for the signs of a display matrix's first two rows and columns.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def to_display_image(frame: Any, pixel_aspect: Fraction | None) -> np.ndarray:
    """Return a frame as oriented 8-bit BGR with square pixels."""
    image = frame.to_ndarray(format="bgr24")
    if frame.color_trc in (_PQ, _HLG):
        light = cv2.transform(cv2.LUT(image, _make_linear_table(frame.color_trc)), _TO_BT709)
        image = _make_sdr_table()[(light.clip(0, 4) * 4096).astype(np.uint16)]

    aspect = float(pixel_aspect) if pixel_aspect and 0.2 < pixel_aspect < 5 else 1
    size = round(frame.width * max(aspect, 1)), round(frame.height * max(1 / aspect, 1))
    if frame.interlaced_frame:
        image = image[::2]  # the second field is from another time, and would cause combing
    if size != image.shape[1::-1]:
        image = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    return np.ascontiguousarray(apply_orientation(image, _read_orientation(frame)))


def _read_orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
    signs = np.round(corner / max(abs(corner).max(), 1)).astype(int)
    return _ORIENTATIONS.get(tuple(signs.tolist()), 1)


@cache
def _make_linear_table(transfer: int) -> np.ndarray:
    """Return the linear light of each 8-bit level, relative to white (ITU-R BT.2100)."""
    signal = np.linspace(0, 1, 256)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    return (nits / _WHITE).astype(np.float32)


@cache
def _make_sdr_table() -> np.ndarray:
    """Return the 8-bit level of each 4096th of white, up to four times white."""
    light = np.arange(4 * 4096 + 1) / 4096
    light = light.clip(max=_KNEE) + (1 - _KNEE) * np.tanh((light - _KNEE).clip(0) / (1 - _KNEE))
    return np.round(255 * light ** (1 / 2.4)).astype(np.uint8)
