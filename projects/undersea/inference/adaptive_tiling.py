"""Select the tiles on which to rerun a model at a higher resolution, and merge the results."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ..geometry import Window, get_box_length
from .detection import Detection
from .detector import ModelInfo
from .tiling import MIN_OVERLAP, Tile, make_tiles

_MIN_RELIABLE_LENGTH = 14  # of an animal, in pixels of the model's input
_MIN_CROWD_SIZE = 6  # animals of that length. One of twice the length counts as a quarter.
_MIN_CROWD_SCORE = 0.3  # for an animal to count towards a crowd
_MAX_CROWD_SCALE = 0.6  # a view that is downscaled less has little more detail to recover
_LARGE_IMAGE_SCALE = 0.15  # below this scale, small animals may yield no detection at all
_LARGE_IMAGE_TILE_SCALE = 0.375  # the scale of such an image's tiles
_MAX_UNTILED_SIDE = 2160  # the short side of 4K video, up to which size alone never adds tiles
_MAX_ZOOM = 4  # between successive passes, so that every size of animal suits one pass
_MIN_EDGE_CONTRAST, _MIN_EDGE_COUNT = 16, 60  # for a tile to contain more than water or blur


def select_large_image_tiles(image: np.ndarray, view: Window, model: ModelInfo) -> list[Tile]:
    """Return the tiles with fine detail, if downscaling ``view`` could erase small animals."""
    short_side = min(view.shape)
    if short_side <= _MAX_UNTILED_SIDE or model.short_side / short_side > _LARGE_IMAGE_SCALE:
        return []
    side = round(max(short_side / _MAX_ZOOM, model.short_side / _LARGE_IMAGE_TILE_SCALE))
    tiles = make_tiles(view, (side, side))
    return [tile for tile in tiles if _has_detail(image[tile.window.to_slices()], model.short_side)]


def select_crowd_tiles(
    view: Window, detections: Sequence[Detection], is_saturated: bool, model: ModelInfo
) -> list[Tile]:
    """Return the quadrants of ``view`` that contain animals, if it has many small ones."""
    tiles = make_tiles(view, [math.ceil(side / (2 - MIN_OVERLAP)) + 1 for side in view.shape])
    if is_saturated:
        return tiles
    scale = model.short_side / min(view.shape)
    animals = [
        detection
        for detection in detections
        if model.is_counted(detection.label) and detection.score >= _MIN_CROWD_SCORE
    ]
    lengths = (max(scale * get_box_length(animal.box), 1) for animal in animals)
    crowd_size = sum(min(_MIN_RELIABLE_LENGTH / length, 1) ** 2 for length in lengths)
    if scale > _MAX_CROWD_SCALE or crowd_size < _MIN_CROWD_SIZE:
        return []
    return [
        tile
        for tile in tiles
        if any(tile.core.contains_point(*animal.centre) for animal in animals)
    ]


def merge_passes(
    coarse: list[Detection], refined: list[tuple[Tile, list[Detection]]], model: ModelInfo
) -> list[Detection]:
    """Take small animals from the tiles in ``refined``, and all other objects from ``coarse``.

    An animal shorter than the tiles' overlap is complete in the tile whose core has its centre.
    Near that length, and near the seams, both candidates are taken, so the result has duplicates.
    """
    overlap = MIN_OVERLAP * min(refined[0][0].window.shape)

    def is_small(detection: Detection, max_length: float) -> bool:
        return model.is_counted(detection.label) and get_box_length(detection.box) <= max_length

    merged = [
        detection
        for detection in coarse
        if not is_small(detection, 0.7 * overlap)
        or not any(tile.core.contains_point(*detection.centre) for tile, _ in refined)
    ]
    return merged + [
        detection
        for tile, detections in refined
        for detection in detections
        if is_small(detection, overlap)
        and tile.core.contains_point(*detection.centre, overlap / 50)
    ]


def _has_detail(crop: np.ndarray, side: int) -> bool:
    resized = cv2.resize(crop, (side, side))
    edges = cv2.absdiff(resized, cv2.GaussianBlur(resized, (0, 0), 1)) > _MIN_EDGE_CONTRAST
    return bool(np.count_nonzero(edges) >= _MIN_EDGE_COUNT)
