"""TIFF files, which may contain several pages and reduced-resolution copies of them."""

import math
import zlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from ..errors import UnreadableFileError
from .geotiff import NO_DATA_TAG, Georeference

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Page(NamedTuple):
    ifd_index: int  # among all image file directories
    size: tuple[int, int]  # height and width, with the orientation applied
    has_straight_alpha: bool  # as opposed to premultiplied
    georeference: Georeference | None = None
    no_data: float | None = None  # the value of every band in a pixel without data
    mask_index: int | None = None  # the directory of its transparency mask


def is_tiff(path: str | Path) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) in _SIGNATURES


def list_pages(path: str | Path) -> list[Page]:
    """List a file's images, without their overviews, thumbnails and masks."""
    file_stat = Path(path).stat()
    return _read_pages(Path(path), (file_stat.st_size, file_stat.st_mtime_ns))


def decode_page(path: str | Path, page: Page) -> np.ndarray:
    """Return an oriented page at its original bit depth, as grey, BGR or BGRA."""
    if page.georeference:  # libtiff would warn about each of its tags
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    data, page_range = np.memmap(path, mode="r"), (page.ifd_index, page.ifd_index + 1)
    _, images = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, None, page_range)
    if not images:
        raise UnreadableFileError("is damaged or truncated, or is an unsupported TIFF", path)
    image = images[0]
    if page.has_straight_alpha and image.dtype == np.uint8 and image.shape[2:] == (4,):
        return cv2.cvtColor(image, cv2.COLOR_mRGBA2RGBA)  # undo OpenCV's premultiplication
    return image


def find_valid_pixels(path: str | Path, page: Page, image: np.ndarray) -> np.ndarray | None:
    """Return which pixels of the decoded ``image`` have data, if GDAL's conventions say so."""
    if page.mask_index is not None:
        try:
            mask = tifffile.imread(path, key=page.mask_index)
        except (ImportError, ValueError, zlib.error) as error:
            raise UnreadableFileError("has a damaged or unsupported mask", path) from error
        return mask > 0 if mask.shape == image.shape[:2] else None
    if page.no_data is None:
        return None
    is_valid = np.zeros(image.shape[:2], bool)
    for band in np.moveaxis(np.atleast_3d(image), 2, 0)[:3]:
        is_valid |= ~np.isnan(band) if math.isnan(page.no_data) else band != page.no_data
    return is_valid


@lru_cache(8)  # otherwise, reading every page of a stack would take quadratic time
def _read_pages(path: Path, _cache_key: object) -> list[Page]:
    try:
        with tifffile.TiffFile(path) as file:
            ifds = [frame.aspage() for frame in file.pages]
            indices = [i for i, ifd in enumerate(ifds) if not (ifd.is_reduced or ifd.is_mask)]
            pages = [_describe_page(ifds[index], index) for index in indices or [0]]
            if len(pages) == 1:
                masks = (i for i, ifd in enumerate(ifds) if ifd.is_mask and not ifd.is_reduced)
                pages[0] = pages[0]._replace(mask_index=next(masks, None))
            file.filehandle.seek(file.pages.next_page_offset or 0)
            if any(file.filehandle.read(file.tiff.offsetsize)):  # the offset of a missing page
                pages.append(pages[-1]._replace(ifd_index=len(ifds)))
            return pages
    except OSError:
        raise
    except Exception as error:  # tifffile raises many exception types for a damaged file
        raise UnreadableFileError("is damaged or truncated", path) from error


def _describe_page(page: tifffile.TiffPage, ifd_index: int) -> Page:
    size = page.imagelength, page.imagewidth
    is_transposed = page.tags.valueof("Orientation", 1) > 4
    has_straight_alpha = tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples
    is_upright, no_data = page.tags.valueof("Orientation", 1) == 1, page.tags.valueof(NO_DATA_TAG)
    return Page(
        ifd_index,
        (size[1], size[0]) if is_transposed else size,
        has_straight_alpha,
        Georeference.from_tags(page.tags) if is_upright else None,  # GIS programs do not rotate
        float(no_data) if no_data else None,
    )
