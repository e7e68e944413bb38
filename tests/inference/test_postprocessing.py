"""Merging tiles and suppressing duplicates, and the mask operations that they use."""

import numpy as np
import pytest

from helpers.stub_detector import ColourDetector, make_joint_detector
from undersea.geometry import LocalMask, Polygons, Window, compute_box_ious, to_rle
from undersea.geometry.matching import find_connected_components
from undersea.inference import Detection
from undersea.inference.postprocessing import suppress_duplicates
from undersea.inference.tiling import make_tiles, stitch_tiles

TILES = make_tiles(Window(0, 0, 100, 175), (100, 100))  # they overlap from x = 75 to 100
MASKS, JOINT = ColourDetector().info, make_joint_detector().info


def make_bar(left, right, label=0, top=40, score=0.9, height=10):
    window = Window(top, left, top + height, right)
    return Detection(label, score, window.box, LocalMask.from_window(window))


def get_spans(detections):
    return [(item.label, item.mask.window.left, item.mask.window.right) for item in detections]


def test_stitch_tiles_drops_misclassified_fragment():
    assert get_spans(stitch_tiles(TILES, [[make_bar(90, 100, label=1)], [make_bar(90, 130)]])) == [
        (0, 90, 130)
    ]


def test_stitch_tiles_keeps_unmatched_fragment():
    assert get_spans(stitch_tiles(TILES, [[make_bar(90, 100)], []])) == [(0, 90, 100)]


def test_stitch_tiles_keeps_adjacent_objects_separate():
    detections = [
        [make_bar(60, 100), make_bar(60, 100, top=44)],
        [make_bar(75, 120), make_bar(75, 110, top=44)],
    ]
    assert get_spans(stitch_tiles(TILES, detections)) == [(0, 60, 120), (0, 60, 110)]


@pytest.mark.parametrize(
    ("detections", "model", "expected"),
    [
        ([make_bar(0, 60), make_bar(2, 20, score=0.8)], MASKS, [(0, 0, 60)]),
        ([make_bar(2, 20), make_bar(0, 60, score=0.8)], MASKS, [(0, 0, 60)]),
        ([make_bar(2, 20), make_bar(0, 60, score=0.2)], MASKS, [(0, 2, 20)]),
        (
            [make_bar(0, 20), make_bar(30, 60), make_bar(0, 60, score=0.8)],
            MASKS,
            [(0, 0, 20), (0, 30, 60)],
        ),
        (
            [make_bar(0, 10), make_bar(0, 300, score=0.89, height=300)],
            MASKS,
            [(0, 0, 10), (0, 0, 300)],
        ),
        ([make_bar(0, 60, label=1), make_bar(2, 58, score=0.8)], MASKS, [(1, 0, 60)]),
        ([make_bar(0, 60, label=1), make_bar(2, 20, score=0.8)], JOINT, [(1, 0, 60)]),
        ([make_bar(0, 60, label=2), make_bar(2, 20, score=0.8)], JOINT, [(2, 0, 60), (0, 2, 20)]),
    ],
    ids=[
        "head",
        "head with higher score",
        "low-confidence body",
        "two fish and their union",
        "small fish on shark",
        "diver also detected as fish",
        "fin detected as fish",
        "fish in front of reef",
    ],
)
def test_suppress_duplicates_keeps_single_detection_per_object(detections, model, expected):
    assert get_spans(suppress_duplicates(detections, model)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_local_mask_operations_match_dense_masks(seed):
    rng, size = np.random.default_rng(seed), (30, 40)
    dense_masks = np.zeros((2, *size), bool)
    for dense in dense_masks:
        top, left = rng.integers(20, size=2)
        dense[top:, left:][:15, :25] = rng.random(dense[top:, left:][:15, :25].shape) < 0.7
    (a, b), (first, second) = dense_masks, map(LocalMask.from_pixels, dense_masks)
    assert first.compute_iou(second) == pytest.approx((a & b).sum() / (a | b).sum())
    assert (first.subtract(second).to_array(*size) == a & ~b).all()
    assert (LocalMask.union([first, second]).to_array(*size) == a | b).all()
    assert (LocalMask.decode(first.encode(*size)).to_array(*size) == a).all()
    filled = LocalMask.from_window(first.window).compute_iou(LocalMask.from_window(second.window))
    assert compute_box_ious(first.window.box, second.window.box).item() == pytest.approx(filled)


@pytest.mark.parametrize("seed", range(10))
def test_traced_polygons_match_mask(seed):
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:80, :90]
    centre, radii = rng.uniform(20, 60, 2), rng.uniform(8, 40, 2)
    mask = LocalMask.from_pixels(
        ((y - centre[0]) / radii[0]) ** 2 + ((x - centre[1]) / radii[1]) ** 2 < 1
    )
    rings = [ring.ravel().tolist() for ring in Polygons.trace(mask).to_arrays()]
    assert LocalMask.decode(to_rle(rings, 80, 90)).compute_iou(mask) > 0.94

    large = LocalMask.from_probabilities(
        mask.pixels.astype(np.float32), (10, 20, 700, 500), 600, 800
    )
    coarse = Polygons.trace(large, is_coarse=True)
    rings = [ring.ravel().tolist() for ring in coarse.to_arrays()]
    assert LocalMask.decode(to_rle(rings, 600, 800)).compute_iou(large) > 0.98
    assert len(coarse.text) < len(Polygons.trace(large).text) / 3


@pytest.mark.parametrize("seed", range(10))
def test_connected_groups_match_scipy_components(seed):
    from scipy.sparse.csgraph import connected_components

    links = np.random.default_rng(seed).random((40, 40)) < 0.02
    group_count, components = connected_components(links, directed=False)
    expected = [np.flatnonzero(components == index).tolist() for index in range(group_count)]
    assert find_connected_components(40, np.argwhere(links).tolist()) == sorted(expected)
