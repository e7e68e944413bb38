"""Read a GeoTIFF's position, and write class maps that keep it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.sax.saxutils import escape

import numpy as np
import tifffile

from .visualization import get_class_colour

NO_DATA_TAG = 42113
_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG = 33550, 33922, 34264
_KEYS_TAG, _DOUBLES_TAG, _TEXT_TAG, _GDAL_METADATA_TAG = 34735, 34736, 34737, 42112
_MODEL_TYPE_KEY, _RASTER_TYPE_KEY, _PROJECTION_KEY, _LINEAR_UNIT_KEY = 1024, 1025, 3072, 3076
_GEOGRAPHIC, _PIXEL_IS_POINT, _WEB_MERCATOR = 2, 2, 3857
_METRES_PER_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG code
_UTM_CODES = range(32601, 32761)
_EARTH_RADIUS, _ECCENTRICITY_SQUARED = 6_378_137, 0.00669438  # of WGS 84


class Georeference(NamedTuple):
    """An image's position on a map.

    Attributes:
        transform: (a, b, c, d, e, f), which maps a position (x, y), in pixels from the image's top
            left corner, to (a x + b y + c, d x + e y + f).
        keys, doubles, text: the tags that define the coordinate system, unchanged.
    """

    transform: list[float]
    keys: list[int]
    doubles: list[float]
    text: str

    @classmethod
    def from_tags(cls, tags: tifffile.TiffTags) -> Self | None:
        def read_numbers(code: int) -> list[Any]:
            return np.ravel(tags.valueof(code, ())).tolist()

        scale, tiepoint = read_numbers(_PIXEL_SCALE_TAG), read_numbers(_TIEPOINT_TAG)
        if len(matrix := read_numbers(_TRANSFORMATION_TAG)) == 16:
            transform = [matrix[index] for index in (0, 1, 3, 4, 5, 7)]
        elif len(scale) >= 2 and len(tiepoint) >= 6:
            column, row, _, x, y, *_ = tiepoint
            transform = [scale[0], 0, x - column * scale[0], 0, -scale[1], y + row * scale[1]]
        else:
            return None
        text = str(tags.valueof(_TEXT_TAG, ""))
        result = cls(transform, read_numbers(_KEYS_TAG), read_numbers(_DOUBLES_TAG), text)
        return result._shift_origin(-0.5)

    def to_json(self) -> dict[str, Any]:
        system = {"keys": self.keys, "doubles": self.doubles, "text": self.text}
        return {"transform": self.transform, **system}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["transform"], stored["keys"], stored["doubles"], stored["text"])

    def to_map(self, x: Any, y: Any) -> tuple[Any, Any]:
        a, b, c, d, e, f = self.transform
        return a * x + b * y + c, d * x + e * y + f

    def scale_pixels(self, width_factor: float, height_factor: float) -> Self:
        """Return the georeference of the same extent, with pixels that are larger by factors."""
        factors = [width_factor, height_factor, 1] * 2
        return self._replace(transform=np.multiply(self.transform, factors).tolist())

    def compute_pixel_size(self) -> tuple[float, float] | None:
        """Return a pixel's width and height on the ground in metres, if the units are known."""
        a, b, _, d, e, northing = self.transform
        projection = self._get_key(_PROJECTION_KEY)
        if self._get_key(_MODEL_TYPE_KEY) == _GEOGRAPHIC:
            east, north = map(math.radians, _compute_radii(math.radians(northing)))
        elif projection == _WEB_MERCATOR:
            latitude = math.atan(math.sinh(northing / _EARTH_RADIUS))
            east, north = np.divide(_compute_radii(latitude), _EARTH_RADIUS) * (
                1,
                math.cos(latitude),
            )
        elif unit := _METRES_PER_UNIT.get(
            self._get_key(_LINEAR_UNIT_KEY), projection in _UTM_CODES
        ):
            east = north = unit
        else:
            return None
        return math.hypot(a * east, d * north), math.hypot(b * east, e * north)

    def _get_key(self, key: int) -> int:
        """Return the value of a key that is one integer, or 0."""
        values = dict(zip(self.keys[4::4], self.keys[7::4], strict=False))
        return values.get(key, 0)

    def _shift_origin(self, offset: float) -> Self:
        """Move the origin by ``offset`` pixels, if the tags refer to the centres of pixels."""
        if self._get_key(_RASTER_TYPE_KEY) != _PIXEL_IS_POINT:
            return self
        (a, b, _, d, e, _), (x, y) = self.transform, self.to_map(offset, offset)
        return self._replace(transform=[a, b, x, d, e, y])

    def to_tags(self) -> list[tuple[int, str, int, Any, bool]]:
        """Return tifffile's ``extratags``."""
        a, b, c, d, e, f = self._shift_origin(0.5).transform
        values: dict[int, Any] = {_KEYS_TAG: self.keys, _DOUBLES_TAG: self.doubles}
        if b == d == 0 and a > 0 > e:
            values |= {_PIXEL_SCALE_TAG: [a, -e, 0], _TIEPOINT_TAG: [0, 0, 0, c, f, 0]}
        else:
            values[_TRANSFORMATION_TAG] = [a, b, 0, c, d, e, 0, f, 0, 0, 0, 0, 0, 0, 0, 1]
        values[_TEXT_TAG] = self.text.encode()
        types = {_KEYS_TAG: "H", _TEXT_TAG: "s"}
        return [
            (code, types.get(code, "d"), len(value), value, True)
            for code, value in values.items()
            if value
        ]


def write_class_geotiff(
    path: Path, labels: np.ndarray, names: Mapping[int, str], no_data: int, position: Georeference
) -> None:
    """Write 8-bit ``labels`` with the overlays' colours, and with ``names`` as GDAL's metadata."""
    colours = np.array([get_class_colour(label)[::-1] for label in range(256)], np.uint16).T * 257
    items = "".join(
        f'<Item name="CLASS_{label}" sample="0">{escape(escape(name))}</Item>'  # as GDAL does
        for label, name in names.items()
    )
    texts = {_GDAL_METADATA_TAG: f"<GDALMetadata>{items}</GDALMetadata>", NO_DATA_TAG: str(no_data)}
    tags = position.to_tags() + [
        (code, "s", 0, text.encode(), True) for code, text in texts.items()
    ]
    tifffile.imwrite(
        path,
        labels,
        photometric="palette",
        colormap=colours,
        compression="zlib",
        tile=(256, 256),
        metadata=None,
        extratags=tags,
    )


def _compute_radii(latitude: float) -> tuple[float, float]:
    """Return the metres per radian of longitude and of latitude."""
    factor = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    normal_radius = _EARTH_RADIUS / math.sqrt(factor)
    return normal_radius * math.cos(latitude), normal_radius * (1 - _ECCENTRICITY_SQUARED) / factor
