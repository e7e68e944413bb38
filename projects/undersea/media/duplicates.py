"""Detecting duplicate images, by three tests for three purposes.

- :func:`has_near_duplicate` is loose. It also matches mirrored copies and neighbouring frames of a
  video, so that a mixture can exclude whatever resembles a held-out image.
- :func:`find_copies` is strict. It matches resized and recompressed copies, and compares their
  pixels, so that frames of a fixed camera that differ by one small animal do not match.
- :func:`has_matching_hash` approximates that without the original, from a 36-byte perceptual hash
  that a model file stores.

The hash contains the mean colour and 33 low frequencies of the DCT. A hash of their signs would be
the same for all frames of a fixed camera, so each is stored to 1/128 of a grey level, modulo 256
steps. The modulus preserves small differences, and large ones remain large in almost every
coefficient.
"""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from .images import read_image

_DETAIL_SIDE = 32
# Between the bundled model's sources, copies correlate above 0.9 and unrelated images below about
# 0.5. Most pairs in between are neighbouring frames of one video.
_MIN_CORRELATION = 0.5

# A copy must agree at every pixel, first at low and then at high resolution, in grey levels.
_COARSE_SIDE, _COARSE_TOLERANCE = 16, 5
_FINE_SIDE, _FINE_TOLERANCE = 128, 10
_BATCH_SIZE = 1024  # thumbnails that are compared with all references in one matrix product

_DCT_SIDE = 64
# Row and column 0 of the DCT are omitted, since they contain the gradient of open water.
_FREQUENCIES = np.array([(y, x) for y in range(1, 7) for x in range(1, 7) if y + x > 3]).T
_HASH_BYTES = 3 + _FREQUENCIES.shape[1]
_STEPS_PER_LEVEL = 128

_COLOUR_TOLERANCE = 5  # levels of each channel's mean
# Distances are the RMS difference of the coefficients, in grey levels. The noise of compression
# falls with the square root of the pixel count, so a tolerance is (factor / that root, minimum).
_STRICT_TOLERANCE, _LOOSE_TOLERANCE = (5, 0.005), (20, 0.02)
_MAX_DISTANCE = 0.25  # unrelated images are at about 0.58
_MAX_RELATIVE_DISTANCE = 0.15  # of the magnitude of the image's coefficients
_MIN_MAGNITUDE = 0.02  # of those coefficients. A blank image has nothing to identify it.
_MAX_DISTANCE_RATIO = 0.45  # of the nearest hash to the second nearest, under the loose tolerance


class ImageFile(NamedTuple):
    path: str
    size: tuple[int, int]  # see `read_image`
    thumbnail: np.ndarray  # from `make_thumbnail`


class ImageSignature(NamedTuple):
    """The values of a perceptual hash, before quantization."""

    mean_colour: np.ndarray
    coefficients: np.ndarray
    pixel_count: int


def make_thumbnail(image: np.ndarray, side: int = _COARSE_SIDE) -> np.ndarray:
    """Return a BGR image as a greyscale square."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)


def _read_thumbnail(path: str, size: tuple[int, int] | None, side: int) -> np.ndarray:
    return make_thumbnail(read_image(path, size), side).astype(np.float32)


def has_near_duplicate(paths: Sequence[str], reference_paths: Sequence[str]) -> np.ndarray:
    """Return, for each image in ``paths``, whether it resembles one of ``reference_paths``."""
    details = np.stack([_read_detail(path) for path in paths])
    references = np.stack([_read_detail(path) for path in reference_paths])
    references = np.concatenate([references, references[:, :, ::-1]])
    return np.tensordot(details, references, ((1, 2), (1, 2))).max(1) > _MIN_CORRELATION


def _read_detail(path: str) -> np.ndarray:
    """Return a high-pass filtered thumbnail, with zero mean and unit norm."""
    thumbnail = _read_thumbnail(path, None, _DETAIL_SIDE)
    # Nearly every underwater image is bright above and dark below, so only detail is compared.
    detail = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 3)
    detail -= detail.mean()
    return detail / max(float(np.linalg.norm(detail)), 1e-6)


def find_copies(
    images: Sequence[ImageFile], references: Sequence[ImageFile]
) -> Iterator[tuple[str, str]]:
    """Yield the path of each image that is a copy of one of ``references``, and that one's path."""
    if not references:
        return
    thumbnails = np.stack([reference.thumbnail.ravel() for reference in references])
    centred = thumbnails.astype(np.float32) - 128
    half_norms, read_thumbnail = np.square(centred).sum(1) / 2, lru_cache(16)(_read_thumbnail)
    for start in range(0, len(images), _BATCH_SIZE):
        batch = np.stack([image.thumbnail.ravel() for image in images[start : start + _BATCH_SIZE]])
        nearest = (half_norms - (batch.astype(np.float32) - 128) @ centred.T).argmin(1)
        is_similar = cv2.absdiff(batch, thumbnails[nearest]).max(1) <= _COARSE_TOLERANCE
        for row in np.flatnonzero(is_similar).tolist():
            image, reference = images[start + row], references[nearest[row]]
            # Downscaling by half removes most compression artefacts.
            side = min(_FINE_SIDE, max(min(*image.size, *reference.size) // 2, 1))
            first, second = (
                read_thumbnail(file.path, file.size, side) for file in (image, reference)
            )
            if np.abs(cv2.blur(first - second, (2, 2))).max() <= _FINE_TOLERANCE:
                yield image.path, reference.path


def compute_signature(image: np.ndarray) -> ImageSignature:
    """Return the signature of an 8-bit BGR image."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32)  # resized without rounding
    thumbnail = cv2.resize(grey, (_DCT_SIDE, _DCT_SIDE), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(thumbnail) / _DCT_SIDE
    return ImageSignature(np.array(cv2.mean(image)[:3]), spectrum[*_FREQUENCIES], grey.size)


def encode_hashes(signatures: Iterable[ImageSignature], existing_hashes: str = "") -> str:
    """Return the union of the hashes of ``signatures`` and ``existing_hashes``, as Base64."""
    hashes = {row.tobytes() for row in decode_hashes(existing_hashes)}
    for signature in signatures:
        values = np.r_[signature.mean_colour, signature.coefficients * _STEPS_PER_LEVEL]
        hashes.add(values.round().astype(np.int64).astype(np.uint8).tobytes())
    return base64.b64encode(b"".join(sorted(hashes))).decode()


def decode_hashes(text: str) -> np.ndarray:
    """Return a row of bytes for each hash. Malformed ``text`` raises a ``ValueError``."""
    return np.frombuffer(base64.b64decode(text, validate=True), np.uint8).reshape(-1, _HASH_BYTES)


def has_matching_hash(signature: ImageSignature, hashes: np.ndarray) -> bool:
    """Return whether an image is a copy of one of those with the decoded ``hashes``."""
    has_same_colour = abs(hashes[:, :3] - signature.mean_colour).max(1) <= _COLOUR_TOLERANCE
    steps = hashes[has_same_colour, 3:] - signature.coefficients * _STEPS_PER_LEVEL
    distances = np.sqrt(np.square((steps + 128) % 256 - 128).mean(1)) / _STEPS_PER_LEVEL
    nearest, second_nearest = np.sort(np.r_[distances, math.inf, math.inf])[:2]

    magnitude = np.sqrt(np.square(signature.coefficients).mean())
    max_distance = min(_MAX_RELATIVE_DISTANCE * magnitude, _MAX_DISTANCE)
    if magnitude < _MIN_MAGNITUDE or nearest > max_distance:
        return False
    # Another frame of a fixed camera is about equally near to several hashes, and a copy is not.
    is_unambiguous = nearest <= _MAX_DISTANCE_RATIO * second_nearest
    factor, minimum = _LOOSE_TOLERANCE if is_unambiguous else _STRICT_TOLERANCE
    return bool(nearest <= max(factor / math.sqrt(signature.pixel_count), minimum))
