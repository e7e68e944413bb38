"""Each image's annotation area and scale, from the sheet, the options, the model or its file."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..errors import InputError
from ..fileio.csv_tables import is_missing_value, split_heading
from ..geometry import AnnotationArea, Window
from ..inference import ModelInfo
from .deployments import Deployment, Span
from .options import Settings
from .store import File, Frame

_AREA_KEY = "annotationarea"
_SCALE_KEYS = "pixelspercm", "imagewidthcm", "imageheightcm"
_MIN_MOSAIC_RATIO = 2  # of an image's short side to that of the model's training images


class _SheetValues(NamedTuple):
    area: AnnotationArea | None = None
    scale: tuple[str, float] | None = None  # one of `_SCALE_KEYS`, and its value


class ImageGeometry:
    """Resolves the geometry of the images of ``deployments``.

    Attributes:
        has_areas: whether any image may have an annotation area.
    """

    def __init__(
        self, deployments: Sequence[Deployment], settings: Settings, model: ModelInfo
    ) -> None:
        self._model, self._survey_area = model, settings.annotation_area
        self._values: dict[File, list[tuple[Span, _SheetValues]]] = defaultdict(list)
        self.has_areas = bool(self._survey_area or model.annotation_area)
        for deployment in (item for item in deployments if item.values is not None):
            shared = _parse_values(deployment.values or {}, deployment.name)
            for file, span, _ in deployment.segments:
                values = shared
                if file.id in deployment.file_values:
                    values = _parse_values(deployment.get_values(file), deployment.name)
                self._values[file].append((span, values))
                self.has_areas |= values.area is not None

    def get_area(self, file: File, frame: Frame) -> AnnotationArea | None:
        """Return the area that applies to a frame, or ``None`` if nothing specifies one."""
        if area := self._get_values(file, frame).area:
            return area
        if self._survey_area:
            return AnnotationArea(*self._survey_area)
        if self._model.annotation_area and not is_mosaic(file, frame, self._model):
            return AnnotationArea(*self._model.annotation_area)
        return None

    def get_window(self, file: File, frame: Frame) -> Window:
        """Return the pixels of a frame that count."""
        return self.find_partial_window(file, frame) or Window(0, 0, frame.height, frame.width)

    def find_partial_window(self, file: File, frame: Frame) -> Window | None:
        """Return :meth:`get_window`, or ``None`` if that is the whole frame."""
        area = self.get_area(file, frame) if self.has_areas else None
        return (
            _to_window(area, frame.height, frame.width)
            if area and not area.is_whole_image
            else None
        )

    def get_pixel_size(self, file: File, frame: Frame) -> tuple[float, float] | None:
        """Return the width and height of a photo's pixels in centimetres, if it has a scale."""
        if file.is_video:  # its frames overlap, so their areas cannot be summed
            return None
        if scale := self._get_values(file, frame).scale:
            key, value = scale
            sizes = 1 / value, value / frame.width, value / frame.height
            return (sizes[_SCALE_KEYS.index(key)],) * 2
        metres = frame.georeference and frame.georeference.compute_pixel_size()
        return (100 * metres[0], 100 * metres[1]) if metres else None

    def _get_values(self, file: File, frame: Frame) -> _SheetValues:
        pairs = self._values.get(file, ())
        return next((item for span, item in pairs if span.contains(frame.index)), _SheetValues())


def is_mosaic(file: File, frame: Frame, model: ModelInfo) -> bool:
    """Return whether an image spans many photos, rather than being one with more pixels."""
    if frame.georeference:
        return True
    is_large = 0 < _MIN_MOSAIC_RATIO * model.source_short_side < min(frame.height, frame.width)
    is_stitched = frame.opaque_pixel_count or file.name.lower().endswith((".tif", ".tiff"))
    return bool(is_large and is_stitched and not frame.capture.timestamp)


@lru_cache(256)
def _to_window(area: AnnotationArea, height: int, width: int) -> Window:
    return area.to_window((height, width))


def _parse_values(values: Mapping[str, str], deployment_name: str) -> _SheetValues:
    area = scale = None
    for heading, text in values.items():
        key = "".join(split_heading(heading))
        if key not in (_AREA_KEY, *_SCALE_KEYS) or is_missing_value(text):
            continue
        try:
            if key == _AREA_KEY:
                area = AnnotationArea.parse(text)
            elif scale is not None:
                raise ValueError("another column already gives its scale")
            elif 0 < float(text) < math.inf:
                scale = key, float(text)
            else:
                raise ValueError(f"expected a number above 0, got {text}")
        except ValueError as error:
            raise InputError(
                f"the sheet has an invalid {heading} for {deployment_name}: {error}"
            ) from error
    return _SheetValues(area, scale)
