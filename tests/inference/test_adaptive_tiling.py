"""Images are tiled if downscaling would erase their animals, and otherwise run in one pass."""

import numpy as np
import pytest

from helpers.stub_detector import ColourDetector
from undersea.inference import ImageInference


def draw_scene(size, corners, length):
    image = np.zeros((*size, 3), np.uint8)
    for y, x in corners:
        image[y : y + length // 2, x : x + length] = 255, 0, 0
    return image


def make_grid(rows, columns, step, start=(3, 3)):
    return [(start[0] + y * step, start[1] + x * step) for y in range(rows) for x in range(columns)]


@pytest.mark.parametrize("size", [(480, 640), (1080, 1920), (2160, 3840), (4000, 6000)])
def test_image_without_small_objects_is_not_tiled(size):
    detector, image = ColourDetector(min_length=10), np.zeros((*size, 3), np.uint8)
    y, x = np.ogrid[-2 : 2 : size[0] * 1j, -2 : 2 : size[1] * 1j]
    image[..., 0] = 255 * np.exp(-(x**2 + y**2) * 4)
    assert len(ImageInference(detector)(image).detections) == detector.call_count == 1


@pytest.mark.parametrize("size", [(1080, 1920), (2160, 3840)])
def test_sparse_video_frame_is_not_tiled_at_low_model_resolution(size):
    detector = ColourDetector(short_side=160)
    result = ImageInference(detector)(draw_scene(size, make_grid(1, 4, 300), 60))
    assert (len(result.detections), detector.call_count) == (4, 1)


def test_wide_image_is_tiled_at_full_height():
    shapes = []

    class RecordingDetector(ColourDetector):
        def __call__(self, image, min_score):
            shapes.append(image.shape)
            return super().__call__(image, min_score)

    result = ImageInference(RecordingDetector())(draw_scene((480, 2560), make_grid(2, 24, 105), 60))
    assert len(result.detections) == 48
    assert {shape[:2] for shape in shapes} == {(480, 853)}


@pytest.mark.slow
def test_large_photo_tiling_detects_small_animals_and_skips_empty_tiles():
    detector = ColourDetector(min_length=10)
    image = draw_scene(
        (4000, 6000), make_grid(4, 6, 90, (900, 700)) + make_grid(4, 6, 90, (2900, 4400)), 45
    )
    image[1500:2500, 2000:4000, 1] = 255  # a large animal, which must not be split
    detections = ImageInference(detector)(image).detections
    assert np.bincount([detection.label for detection in detections]).tolist() == [48, 1]
    assert detector.call_count < 35  # running all tiles would take 41 calls
    assert len(ImageInference(detector, tile=0)(image).detections) == 1


@pytest.mark.parametrize("seed", range(5))
def test_crowd_of_small_animals_is_tiled(seed):
    rng, image = np.random.default_rng(seed), np.zeros((1080, 1920, 3), np.uint8)
    corners = make_grid(20, 36, 52)
    for index in rng.choice(len(corners), 150, replace=False):
        image |= draw_scene((1080, 1920), [corners[index]], rng.integers(18, 44))
    detector = ColourDetector(min_length=10)
    assert len(ImageInference(detector, tile=0)(image).detections) < 110
    assert len(ImageInference(detector)(image).detections) == 150


def test_saturated_view_is_reported_or_tiled():
    image, detector = (
        draw_scene((1080, 1920), make_grid(10, 19, 100), 80),
        ColourDetector(capacity=100),
    )
    assert ImageInference(detector, tile=0)(image).is_saturated
    result = ImageInference(detector)(image)
    assert (len(result.detections), result.is_saturated) == (190, False)
