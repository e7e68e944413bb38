"""Copies of an image match it, and unrelated images, blank images and other frames do not."""

import cv2
import numpy as np
import pytest

from helpers.synthetic_media import save_image
from undersea.media.duplicates import (
    ImageFile,
    compute_signature,
    decode_hashes,
    encode_hashes,
    find_copies,
    has_matching_hash,
    has_near_duplicate,
    make_thumbnail,
)

WIDTH, HEIGHT = 640, 360


def draw_seabed(seed, contrast=40):
    texture = np.random.default_rng(seed).normal(0, contrast, (18, 32, 1)) + np.r_[130, 110, 60]
    return cv2.resize(texture, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC).clip(0, 255)


def draw_frame(index):
    """Return a fixed camera's frame, in which only one small fish moves."""
    image = draw_seabed(0).astype(np.uint8)
    return cv2.ellipse(image, (60 + 25 * index, 150), (12, 5), 0, 0, 360, (200, 190, 170), -1)


def compress_jpeg(image, quality):
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


def match_hashes(images, training_images):
    hashes = decode_hashes(encode_hashes(map(compute_signature, training_images)))
    return [has_matching_hash(compute_signature(image), hashes) for image in images]


@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (320, 180), (416, 416), (1280, 720)])
@pytest.mark.parametrize("quality", [60, 90])
def test_hash_matches_resized_and_recompressed_copies(size, quality):
    originals = [draw_frame(0), draw_frame(1), draw_seabed(1).astype(np.uint8)]
    copies = [compress_jpeg(cv2.resize(image, size), quality) for image in originals]
    assert all(match_hashes(copies, originals))


@pytest.mark.parametrize("training_indices", [[0], range(0, 20, 2)])
def test_hash_rejects_other_frames_of_fixed_camera(training_indices):
    assert not any(
        match_hashes(map(draw_frame, range(1, 20, 2)), map(draw_frame, training_indices))
    )


@pytest.mark.parametrize("contrast", [0, 0.5, 2])
def test_hash_rejects_unrelated_open_water_images(contrast):
    gradient = np.linspace(40, -40, HEIGHT)[:, None, None]
    images = [(draw_seabed(seed, contrast) + gradient).astype(np.uint8) for seed in range(12)]
    assert not any(match_hashes(images[:6], images[6:]))


def test_encode_hashes_merges_without_duplicates():
    first, second = (compute_signature(draw_frame(index)) for index in range(2))
    merged = encode_hashes([first, second], encode_hashes([first]))
    assert (merged, len(merged)) == (encode_hashes([second, first]), 96)
    assert not has_matching_hash(first, decode_hashes(""))


def test_has_near_duplicate_matches_resized_and_mirrored_copies(tmp_path):
    scenes = [cv2.resize(np.random.rand(12, 16, 3) * 255, (320, 240)) for _ in range(3)]
    copies = [cv2.resize(scenes[0], (100, 100)) * 0.7, scenes[1][:, ::-1]]
    paths = [
        save_image(tmp_path / f"{index}.jpg", image.astype(np.uint8))
        for index, image in enumerate(scenes + copies)
    ]
    assert has_near_duplicate(paths[:3], paths[3:]).tolist() == [True, True, False]


def test_find_copies_matches_copy_but_not_next_frame(tmp_path):
    copy = compress_jpeg(cv2.resize(draw_frame(0), (320, 180)), 90)
    images = {"next": draw_frame(1), "copy": copy, "unrelated": draw_seabed(1).astype(np.uint8)}
    files = [
        ImageFile(
            str(save_image(tmp_path / f"{name}.png", image)), image.shape[:2], make_thumbnail(image)
        )
        for name, image in (images | {"original": draw_frame(0)}).items()
    ]
    assert list(find_copies(files[:2], files[2:])) == [(files[1].path, files[3].path)]
    assert not [*find_copies(files, []), *find_copies([], files)]
