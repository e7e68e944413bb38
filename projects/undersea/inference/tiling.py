"""Split a large image into overlapping tiles, and merge the detections of all tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from ..geometry import LocalMask, Window, match_greedily
from ..geometry.matching import find_connected_components
from .detection import Detection

MIN_OVERLAP = 0.25  # as a fraction of a tile's side
_MIN_INTERSECTION = 0.5  # as a fraction of the smaller mask, within the overlap of two tiles
_EDGE_MARGIN = 0.01  # as a fraction of a tile's side. A mask this near the edge may be truncated.


class Tile(NamedTuple):
    window: Window
    core: Window  # the window up to the middle of each overlap. The cores partition the image.


def make_tiles(area: Window, max_shape: Sequence[int]) -> list[Tile]:
    """Cover ``area`` with overlapping tiles whose height and width are at most ``max_shape``."""
    rows = _split_axis(area.top, area.bottom, max_shape[0])
    columns = _split_axis(area.left, area.right, max_shape[1])
    return [
        Tile(Window(y[0], x[0], y[1], x[1]), Window(y[2], x[2], y[3], x[3]))
        for y, x in product(rows, columns)
    ]


def stitch_tiles(tiles: Sequence[Tile], by_tile: Sequence[Sequence[Detection]]) -> list[Detection]:
    """Merge the detections of each tile, so that an object in several tiles appears once."""
    windows = [tile.window for tile in tiles]
    neighbours = [
        [j for j, b in enumerate(windows) if a is not b and a.intersect(b)] for a in windows
    ]
    filtered = [
        [
            detection
            for detection in by_tile[i]
            if not any(_is_fragment(detection, windows[i], windows[j], by_tile[j]) for j in indices)
        ]
        for i, indices in enumerate(neighbours)
    ]
    pieces = [detection for detections in filtered for detection in detections]
    offsets = [0, *accumulate(map(len, filtered))]
    links = (
        (offsets[i] + a, offsets[j] + b)
        for i, indices in enumerate(neighbours)
        for j in indices
        if j > i and (overlap := windows[i].intersect(windows[j]))
        for a, b in _match_in_overlap(filtered[i], filtered[j], overlap)
    )
    groups = find_connected_components(len(pieces), links)
    return [_merge_pieces([pieces[index] for index in group]) for group in groups]


def _merge_pieces(pieces: Sequence[Detection]) -> Detection:
    """Return the union of the pieces of one object, with their highest score."""
    if len(pieces) == 1:
        return pieces[0]
    boxes = np.array([piece.box for piece in pieces])
    (x1, y1), (x2, y2) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    mask = LocalMask.union([piece.mask for piece in pieces])
    return Detection(pieces[0].label, max(piece.score for piece in pieces), (x1, y1, x2, y2), mask)


def _split_axis(start: int, end: int, side: int) -> list[tuple[int, int, int, int]]:
    """Return the start and end of each tile along one axis, followed by those of its core."""
    tile_count = max(math.ceil((end - start - side) / (side * (1 - MIN_OVERLAP))), 0) + 1
    side = min(side, end - start)
    starts = np.linspace(start, end - side, tile_count).round().astype(int).tolist()
    seams = [start, *((a + side + b) // 2 for a, b in pairwise(starts)), end]
    return [(low, low + side, *core) for low, core in zip(starts, pairwise(seams), strict=True)]


def _is_fragment(
    detection: Detection, window: Window, neighbour: Window, candidates: Sequence[Detection]
) -> bool:
    """Return whether ``window`` truncates an object that is complete in ``neighbour``.

    It must match one of the neighbour's ``candidates``, of any class: fragments are often
    misclassified.
    """
    margin, mask = _EDGE_MARGIN * max(window.shape), detection.mask

    def is_truncated_by(tile: Window, adjacent: Window) -> bool:
        # On at least one side, the mask touches the tile's edge and `adjacent` extends beyond it.
        sides = zip((-1, -1, 1, 1), mask.window, tile, adjacent, strict=True)
        return any(
            sign * (edge - mask_edge) <= margin and sign * (adjacent_edge - edge) > 0
            for sign, mask_edge, edge, adjacent_edge in sides
        )

    return (
        is_truncated_by(window, neighbour)
        and not is_truncated_by(neighbour, window)
        and any(
            candidate.score >= detection.score / 2
            and mask.count_intersection(candidate.mask) >= _MIN_INTERSECTION * mask.area
            for candidate in candidates
        )
    )


def _match_in_overlap(
    first: Sequence[Detection], second: Sequence[Detection], overlap: Window
) -> list[tuple[int, int]]:
    """Return index pairs of detections of one class whose masks agree in the overlap."""

    def iterate_areas(detections: Sequence[Detection]) -> Iterator[tuple[int, int]]:
        areas = (
            int(np.count_nonzero(detection.mask.get_pixels_in(overlap))) for detection in detections
        )
        return ((index, area) for index, area in enumerate(areas) if area)

    ious = np.zeros((len(first), len(second)))
    for (a, area_a), (b, area_b) in product(iterate_areas(first), iterate_areas(second)):
        intersection = first[a].mask.count_intersection(second[b].mask) * (
            first[a].label == second[b].label
        )
        if intersection >= _MIN_INTERSECTION * min(area_a, area_b):
            ious[a, b] = intersection / (area_a + area_b - intersection)
    return match_greedily(ious, min_similarity=1e-9)
