"""A photo's capture time and GPS position, from its EXIF data."""

import math
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags

from .images import open_header


class CaptureInfo(NamedTuple):
    timestamp: str | None = None  # ISO 8601, in the camera's local time
    latitude: float | None = None
    longitude: float | None = None


def read_capture(path: Path) -> CaptureInfo:
    """Return the fields that can be parsed. Malformed EXIF data does not invalidate an image."""
    timestamp, position = None, (None, None)
    with suppress(Exception), open_header(path) as header:
        exif = header.getexif()
        with suppress(Exception):
            text = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
            timestamp = datetime.strptime(text.strip("\0 "), "%Y:%m:%d %H:%M:%S").isoformat()
        position = _parse_position(exif.get_ifd(ExifTags.IFD.GPSInfo))
    return CaptureInfo(timestamp, *position)


def _parse_position(gps: dict[int, Any]) -> tuple[Any, Any]:
    def parse_degrees(hemisphere_tag: int, angle_tag: int) -> float:
        sign = {"N": 1, "E": 1, "S": -1, "W": -1}[gps[hemisphere_tag].strip("\0 ").upper()]
        terms = (float(value) / 60**power for power, value in enumerate(gps[angle_tag]))
        return round(sign * sum(terms), 7)

    latitude = parse_degrees(ExifTags.GPS.GPSLatitudeRef, ExifTags.GPS.GPSLatitude)
    longitude = parse_degrees(ExifTags.GPS.GPSLongitudeRef, ExifTags.GPS.GPSLongitude)
    # Under water a camera has no fix, and writes zeros or 0/0.
    has_fix = math.isfinite(latitude + longitude) and (latitude, longitude) != (0, 0)
    return (latitude, longitude) if has_fix else (None, None)
