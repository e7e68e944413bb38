"""Augmentations that Detectron2 lacks, or implements differently from the published code."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from omegaconf import DictConfig

from ..media.transforms import compute_resized_shape, resize_image

_LEVELS = np.arange(256)


class OpenCVResize(T.ResizeTransform):
    """Resizes as the published code does, or with ``antialias``: see :func:`resize_image`."""

    def __init__(self, size: Sequence[int], new_size: Sequence[int], antialias: bool) -> None:
        super().__init__(*size, *new_size)
        self.antialias = antialias

    def apply_image(self, image: np.ndarray, interp: None = None) -> np.ndarray:
        return resize_image(image, (self.new_h, self.new_w), self.antialias)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        # INTER_NEAREST, which the published code uses, is offset by half a pixel.
        nearest = cv2.INTER_NEAREST_EXACT if self.antialias else cv2.INTER_NEAREST
        return cv2.resize(segmentation, (self.new_w, self.new_h), interpolation=nearest)


class Resize(T.Augmentation):
    """Scales the short side to ``min_size``, or less if the long side would exceed ``max_size``.

    Args:
        min_size: one size, or several to choose from at random.
        jitter: the range of a random factor on both sizes.
        antialias: see :func:`resize_image`.
    """

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int,
        jitter: Sequence[float] = (1, 1),
        antialias: bool = False,
    ) -> None:
        self.antialias = antialias
        self.min_size = min_size
        self.max_size = max_size
        self.min_factor, self.max_factor = jitter

    def get_transform(self, image: np.ndarray) -> T.Transform:
        min_size = np.random.choice(np.atleast_1d(self.min_size))
        factor = np.random.uniform(self.min_factor, self.max_factor)
        size = compute_resized_shape(
            image.shape[:2], int(factor * min_size), int(factor * self.max_size)
        )
        return OpenCVResize(image.shape[:2], size, self.antialias)


class RandomChoice(T.Augmentation):
    """Applies one of several sequences of augmentations, with equal probability."""

    def __init__(self, options: Sequence[Sequence[T.Augmentation]]) -> None:
        self.options = [T.AugmentationList(list(option)) for option in options]

    def __call__(self, sample: T.AugInput) -> T.Transform:
        return self.options[np.random.randint(len(self.options))](sample)


class ColourJitter(T.Augmentation):
    """Shifts brightness, contrast, saturation and hue of a BGR image, each with probability 0.5."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        def sample_or(default: float, low: float, high: float) -> float:
            return np.random.uniform(low, high) if np.random.rand() < 0.5 else default

        brightness, contrast = sample_or(0, -32, 32), sample_or(1, 0.5, 1.5)
        saturation, hue = sample_or(1, 0.5, 1.5), round(sample_or(0, -18, 18))
        # Contrast is applied either before or after saturation and hue.
        gain_before, gain_after = (contrast, 1.0) if np.random.rand() < 0.5 else (1.0, contrast)

        def apply_jitter(image: np.ndarray) -> np.ndarray:
            image = cv2.LUT(image, _to_uint8(_to_uint8(_LEVELS + brightness) * gain_before))
            if saturation != 1 or hue:
                tables = (_LEVELS + hue) % 180, _LEVELS * saturation, _LEVELS
                hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), _to_uint8(np.dstack(tables)))
                image = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
            return cv2.LUT(image, _to_uint8(_LEVELS * gain_after))

        return T.ColorTransform(apply_jitter)


class TurbidWater(T.Augmentation):
    """Simulates green or brown water, particles and a low-quality camera in a BGR image."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return T.ColorTransform(lambda image: _degrade_image(_add_particles(_add_haze(image))))


def _add_haze(image: np.ndarray) -> np.ndarray:
    """Blend the image with spatially varying backscatter."""
    uniform, size = np.random.uniform, image.shape[1::-1]
    hsv = np.array([[[uniform(20, 110), uniform(20, 170), uniform(60, 200)]]], np.uint8)
    water = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR).astype(np.float32)

    def sample_field(low: float, high: float) -> np.ndarray:
        coarse = uniform(low, high, (3, 3)).astype(np.float32)
        return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)[..., None]

    # An image that is already hazy keeps enough contrast for its labelled objects to be visible.
    min_transmission = np.clip(14 / max(cv2.meanStdDev(image)[1].mean(), 1), 0.3, 0.9)
    transmission = uniform(min_transmission, 1) * sample_field(0.8, 1)
    tint = (water / water.mean() * image.mean() / np.maximum(cv2.mean(image)[:3], 20)) ** uniform()
    hazy = image * tint.astype(np.float32) * transmission + water * (1 - transmission)
    return _to_uint8(hazy * sample_field(0.6, 1.3))


def _add_particles(image: np.ndarray) -> np.ndarray:
    if np.random.rand() < 0.5:
        return image
    particles = np.zeros(image.shape[:2], np.uint8)
    for _ in range(np.random.randint(3, 60)):
        centre = np.random.randint(image.shape[1::-1]).tolist()
        axes = np.random.geometric([0.4, 0.7]).tolist()
        angle, brightness = np.random.uniform([0, 15], [180, 110])
        cv2.ellipse(particles, centre, axes, angle, 0, 360, brightness, cv2.FILLED)
    blurred = cv2.GaussianBlur(particles, (0, 0), np.random.uniform(0.5, 1.5))
    return cv2.add(image, cv2.cvtColor(blurred, cv2.COLOR_GRAY2BGR))


def _degrade_image(image: np.ndarray) -> np.ndarray:
    """Downscale, compress as JPEG, and restore the original size."""
    scale, quality = np.random.uniform(0.45, 1), np.random.randint(40, 95)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", downscaled, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.resize(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR)), image.shape[1::-1])


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255).astype(np.uint8)


def build_crop_augmentations(
    resize: DictConfig, crop: Sequence[Any] | None = None
) -> list[DictConfig]:
    """Return configs that resize, crop to (height, width) if given, flip, and jitter colours."""
    crops = [] if crop is None else [L(T.RandomCrop)(crop_type="absolute", crop_size=list(crop))]
    colours = L(T.RandomApply)(tfm_or_aug=L(ColourJitter)(), prob=0.3)
    return [resize, *crops, L(T.RandomFlip)(), colours]
