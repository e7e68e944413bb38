"""Run a detector on one image, with tiling where its size or content requires it."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import cv2
import numpy as np

from ..geometry import Window
from ..media.transforms import crop_square
from .adaptive_tiling import merge_passes, select_crowd_tiles, select_large_image_tiles
from .class_maps import ClassMapBuilder
from .detection import Detection
from .detector import MAX_DETECTIONS, Detector, Prediction, SpeciesDetector
from .postprocessing import predict_shifted, suppress_duplicates, to_detections
from .tiling import Tile, make_tiles, stitch_tiles

_MAX_ASPECT_RATIO = 2.25  # a wider image is tiled, so that its short side keeps its resolution
_TILE_ASPECT_RATIO = 16 / 9
_MOSAIC_TILE_SIDE = 1024  # for a model that does not know the size of its training images
_MAX_CROWD_DEPTH = 2  # levels of refinement, each of which splits a view into up to four tiles


class ImageResult(NamedTuple):
    """The output of inference on one image."""

    detections: list[Detection]  # by descending score. A semantic model has one for each class.
    class_map: np.ndarray | None  # each pixel's label, at the model's or the image's resolution
    is_saturated: bool  # the model reached its capacity, so it has probably missed objects


class ImageInference:
    """Runs a detector on images. It is thread-safe.

    Args:
        tile: the side of a fixed tile in pixels, or 0 for no tiling. By default, the full image
            is processed first, and then any tiles that ``adaptive_tiling`` selects.
        min_score: the minimum score of a detection, after any shift.
        thresholds: by label, the detector's score that is shifted to 0.5. By default there is no
            shift, since a detector's scores are calibrated for counting at 0.5.
    """

    def __init__(
        self,
        detector: Detector,
        tile: int | None = None,
        min_score: float = 0,
        thresholds: Sequence[float] = (),
    ) -> None:
        self.detector, self.model, self.tile = detector, detector.info, tile
        self.min_score, self.thresholds = min_score, thresholds

    def __call__(
        self, image: np.ndarray, opaque: np.ndarray | None = None, is_mosaic: bool = False
    ) -> ImageResult:
        """Run inference on a BGR image.

        Args:
            opaque: masks the pixels with data, by default all.
            is_mosaic: the image spans many photos, so it is tiled instead of downscaled.
        """
        tiles = self._make_initial_tiles(image, opaque, is_mosaic)
        class_map = self._create_class_map(image, tiles[0].window)
        by_tile, is_saturated = [], False
        for tile in tiles:
            prediction = self._predict(image, tile)
            if class_map is not None and prediction.class_logits is not None:
                class_map.add_tile(tile, prediction.class_logits)
            detections, is_tile_saturated = self._refine(image, tile.window, prediction)
            by_tile.append(detections)
            is_saturated |= is_tile_saturated
        if len(tiles) > 1:
            detections = suppress_duplicates(stitch_tiles(tiles, by_tile), self.model)

        if opaque is not None:
            detections = [item for item in detections if _is_mostly_opaque(item, opaque)]
        if self.model.species:
            detections = self._classify_species(detections, image)
        if class_map is None:
            return ImageResult(detections, None, is_saturated)
        if opaque is not None:
            class_map.mask_transparent_pixels(opaque)
        if not self.model.object_classes:
            detections = list(class_map.iterate_regions())
        return ImageResult(detections, class_map.labels, is_saturated)

    def _predict(self, image: np.ndarray, tile: Tile) -> Prediction:
        crop = image[tile.window.to_slices()]
        return predict_shifted(self.detector, crop, self.min_score, self.thresholds)

    def _classify_species(self, detections: list[Detection], image: np.ndarray) -> list[Detection]:
        fish_label = self.model.species[-1]
        crops = [crop_square(image, item.box) for item in detections if item.label == fish_label]
        labels = iter(cast(SpeciesDetector, self.detector).name_species(crops))
        return [
            detection._replace(label=next(labels)) if detection.label == fish_label else detection
            for detection in detections
        ]

    def _make_initial_tiles(
        self, image: np.ndarray, opaque: np.ndarray | None, is_mosaic: bool
    ) -> list[Tile]:
        area = Window.from_origin(0, 0, image.shape)
        if opaque is not None:
            left, top, width, height = cv2.boundingRect(opaque.view(np.uint8))
            area = Window.from_origin(top, left, (height, width))
        side = self.tile or max(area.shape)
        is_wide = side > max(_MAX_ASPECT_RATIO * min(area.shape), self.model.short_side)
        if is_mosaic and self.tile is None:
            side = self.model.source_short_side or _MOSAIC_TILE_SIDE
        elif is_wide and self.tile is None and self.model.object_classes:
            side = round(_TILE_ASPECT_RATIO * max(min(area.shape), self.model.short_side))
        tiles = make_tiles(area, (side, side))
        return [tile for tile in tiles if opaque is None or opaque[tile.core.to_slices()].any()]

    def _create_class_map(self, image: np.ndarray, view: Window) -> ClassMapBuilder | None:
        if not self.model.has_class_map:
            return None
        # A semantic model's regions are exported, so its map has the image's resolution.
        scale = min(self.model.short_side / min(view.shape), 1) if self.model.object_classes else 1
        return ClassMapBuilder((image.shape[0], image.shape[1]), scale)

    def _refine(
        self, image: np.ndarray, view: Window, prediction: Prediction, crowd_depth: int = 0
    ) -> tuple[list[Detection], bool]:
        """Return the detections in ``view`` after adaptive tiling, and whether it is saturated."""
        detections = suppress_duplicates(to_detections(prediction, view), self.model)
        is_saturated = self.model.object_classes > 0 and bool(
            np.count_nonzero(prediction.scores >= 0.5) >= self.model.capacity
            or len(prediction.scores) >= MAX_DETECTIONS
        )
        if self.tile is not None or not self.model.object_classes:
            return detections, is_saturated

        tiles = select_large_image_tiles(image, view, self.model)
        if not tiles and crowd_depth < _MAX_CROWD_DEPTH:
            tiles = select_crowd_tiles(view, detections, is_saturated, self.model)
            crowd_depth += 1
        if not tiles:
            return detections, is_saturated
        refined, is_saturated = [], False
        for tile in tiles:
            tile_detections, is_tile_saturated = self._refine(
                image, tile.window, self._predict(image, tile), crowd_depth
            )
            refined.append((tile, tile_detections))
            is_saturated |= is_tile_saturated
        merged = merge_passes(detections, refined, self.model)
        return suppress_duplicates(merged, self.model), is_saturated


def _is_mostly_opaque(detection: Detection, opaque: np.ndarray) -> bool:
    return bool(opaque[detection.mask.window.to_slices()][detection.mask.pixels].mean() >= 0.5)
