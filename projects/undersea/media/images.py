"""Decoding image files of any supported format and bit depth to oriented 8-bit arrays."""

import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.TiffImagePlugin import TiffImageFile

from ..errors import InputError, UnreadableFileError
from . import tiff
from .geotiff import Georeference

MAX_PIXELS = 500_000_000  # a mosaic of 22,000 pixels a side, which takes 1.5 GB
_NO_DATA = 1e30  # mosaics mark missing pixels with values above this

_PIXEL_LIMIT_LOCK = threading.Lock()
_FORMATS = (
    JpegImagePlugin.JpegImageFile,
    PngImagePlugin.PngImageFile,
    TiffImageFile,
    BmpImagePlugin.BmpImageFile,
    WebPImagePlugin.WebPImageFile,
)
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SCAN, _JPEG_PROFILE = b"\xff\xda", b"\xff\xe2"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
# libjpeg's warnings about missing data, for which simplejpeg has no error codes. Under 100
# extraneous bytes after the image are harmless, and common in files from webcams.
_JPEG_DAMAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d\d? extraneous)")


class DecodedImage(NamedTuple):
    image: np.ndarray  # (H, W, 3), BGR, with the EXIF orientation applied
    opaque: np.ndarray | None = None  # (H, W), only if some pixels are transparent


def open_header(path: str | Path) -> Image.Image:
    """Open an image without decoding it, and reject one above ``MAX_PIXELS``."""
    for image_format in _FORMATS:
        try:
            with _suspend_pillow_pixel_limit():
                header = image_format(path)
        except (FileNotFoundError, PermissionError):
            raise
        except (OSError, SyntaxError, ValueError):
            continue
        if header.width * header.height > MAX_PIXELS:
            header.close()
            raise _make_size_error(path)
        return header
    raise UnreadableFileError("is not a JPEG, PNG, TIFF, BMP or WebP, or is damaged", path)


def read_oriented_size(path: str | Path) -> tuple[int, int]:
    """Return an image's height and width after its EXIF rotation, from its header."""
    if tiff.is_tiff(path):
        return tiff.list_pages(path)[0].size
    with open_header(path) as header:
        return header.size if _read_orientation(header) > 4 else header.size[::-1]


def read_orientation(path: str | Path) -> int:
    """Return an image's EXIF orientation: see :func:`apply_orientation`."""
    if tiff.is_tiff(path):
        return 1  # its pages are decoded with the orientation applied
    with open_header(path) as header:
        return _read_orientation(header)


def read_image(path: str | Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """Read an image, or the first page of a TIFF, as oriented 8-bit BGR of shape (H, W, 3).

    Args:
        size: the height and width that its labels refer to. Some labelling tools ignore EXIF
            rotation, so an image that has this size only when unrotated is returned unrotated.
    """
    image = read_page(path).image
    if size is None or image.shape[:2] == size:
        return image
    if not tiff.is_tiff(path) and (unrotated := _decode_file(path)[0]).shape[:2] == size:
        return _split_alpha(unrotated).image
    raise InputError(
        f"{path} is {image.shape[1]}×{image.shape[0]}, but its labels are for {size[1]}×{size[0]}"
    )


def count_pages(path: str | Path) -> int:
    return len(tiff.list_pages(path)) if tiff.is_tiff(path) else 1


def read_page(path: str | Path, page_index: int = 0) -> DecodedImage:
    """Read one of the :func:`count_pages` images in a file, with its transparency."""
    if not tiff.is_tiff(path):
        return _split_alpha(apply_orientation(*_decode_file(path)))
    page = tiff.list_pages(path)[page_index]
    if page.size[0] * page.size[1] > MAX_PIXELS:
        raise _make_size_error(path)
    image = tiff.decode_page(path, page)
    if (is_valid := tiff.find_valid_pixels(path, page, image)) is None or is_valid.all():
        return _split_alpha(image)
    if not is_valid.any():
        raise UnreadableFileError("has no pixel with data", path)
    if image.dtype != np.uint8:
        image[~is_valid] = 0  # so that it does not affect the effective bit depth
    image, opaque = _split_alpha(image)
    return DecodedImage(image, is_valid if opaque is None else is_valid & opaque)


def read_georeference(path: str | Path, page_index: int = 0) -> Georeference | None:
    return tiff.list_pages(path)[page_index].georeference if tiff.is_tiff(path) else None


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and mirror ``image`` according to an EXIF ``orientation`` from 1 to 8."""
    if orientation > 4:
        image = cv2.transpose(image)
    flip = {2: 1, 3: -1, 0: 0}.get(orientation % 4)
    return image if flip is None else cv2.flip(image, flip)


@contextmanager
def _suspend_pillow_pixel_limit() -> Iterator[None]:
    """Disable Pillow's limit, which is below ``MAX_PIXELS`` and has only a process-wide setting."""
    with _PIXEL_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _decode_file(path: str | Path) -> tuple[np.ndarray, int]:
    """Return the unrotated pixels and their EXIF orientation."""
    with open_header(path) as header:
        orientation, mode = _read_orientation(header), header.mode
    data = Path(path).read_bytes()
    image = None
    if data.startswith(_JPEG_START):
        data = _sanitize_jpeg(data)
        try:
            image = simplejpeg.decode_jpeg(data, "BGR")
        except ValueError as error:  # OpenCV ignores the harmless warnings
            if _JPEG_DAMAGE.match(str(error)):
                raise UnreadableFileError(f"is damaged or truncated ({error})", path) from error
    if image is None or mode == "CMYK":
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise UnreadableFileError("is damaged or truncated", path)
    return image, orientation


def _sanitize_jpeg(data: bytes) -> bytes:
    """Remove harmless causes of libjpeg warnings, since decoding stops at the first warning.

    They are extraneous bytes between segments, an invalid colour profile and a missing end marker.
    """
    segments, offset = [_JPEG_START], 2
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[0] != _JPEG_SCAN:
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] != _JPEG_PROFILE:
            segments.append(data[marker.start() : offset])
    scan = memoryview(data)[marker.start() if marker else offset :]
    return b"".join([*segments, scan, _JPEG_END])


def _read_orientation(header: Image.Image) -> int:
    orientation: Any = 1
    # Without this check, Pillow would decode a PNG to search for EXIF at its end.
    if "exif" in header.info:
        with suppress(SyntaxError, ValueError, struct.error):  # the pixels may still be valid
            orientation = header.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1


def _split_alpha(image: np.ndarray) -> DecodedImage:
    if image.ndim == 2:
        return DecodedImage(cv2.cvtColor(_to_8_bits(image), cv2.COLOR_GRAY2BGR))
    if image.shape[2] == 3:
        return DecodedImage(_to_8_bits(image))
    opaque = image[..., -1] > 0
    colours = image[..., :3] if image.shape[2] > 3 else image[..., [0, 0, 0]]
    # Some programs write an unused alpha channel of zeros.
    is_partly_transparent = opaque.any() and not opaque.all()
    return DecodedImage(
        _to_8_bits(np.ascontiguousarray(colours)), opaque if is_partly_transparent else None
    )


def _to_8_bits(image: np.ndarray) -> np.ndarray:
    """Scale by the effective bit depth: cameras store 10, 12 or 14 bits in 16."""
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind == "f":
        image = np.where(np.abs(image) < _NO_DATA, image, 0)
        if image.max() < 16:  # white is 1, and highlights may exceed it
            return (image.clip(0, 1) * 255 + 0.5).astype(np.uint8)
    # A mosaic may have the highest 16-bit value where it has no data.
    bits = max(int(image.max(initial=0, where=image != 65535)).bit_length(), 8)
    return (image // 2 ** (bits + bits % 2 - 8)).clip(0, 255).astype(np.uint8)


def _make_size_error(path: str | Path) -> UnreadableFileError:
    reason = f"has more than {MAX_PIXELS // 10**6} megapixels, which is the limit"
    return UnreadableFileError(reason, path)
