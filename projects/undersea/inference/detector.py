"""The protocol that a model implements to be used in a survey."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import InputError
from ..model_zoo.metadata import ModelInfo

MAX_DETECTIONS = 1000  # per view. The benchmarks' limit of 100 is too low for a school of fish.
DEFAULT_THRESHOLD = 0.5  # the minimum score of a counted detection
MIN_STORED_SCORE = 0.1  # the minimum score of a stored detection, unless the threshold is lower
METADATA_KEY, ONNX_FORMAT = "undersea", 2  # the key and version of an ONNX file's metadata


@dataclass(frozen=True)
class ModelOptions:
    """The model to load and its runtime options. ``None`` is its default: see ``Predictor``."""

    weights: str | Path | None = None
    config: str | Path | None = None
    min_size: int | None = None
    max_size: int | None = None
    device: str = "auto"
    precision: str = "auto"
    compile: bool = False

    def __post_init__(self) -> None:
        if self.weights is None and self.config is not None:
            raise InputError(f"the config {self.config} has no trained weights: pass --weights")


class Prediction(NamedTuple):
    """A model's raw output for one image: N objects, sorted by descending score."""

    boxes: np.ndarray = np.zeros((0, 4), np.float32)  # x1, y1, x2, y2 in the image's pixels
    scores: np.ndarray = np.zeros(0, np.float32)
    labels: np.ndarray = np.zeros(0, np.int64)
    masks: np.ndarray | None = None  # (N, M, M) probabilities, each spanning its box
    class_logits: np.ndarray | None = None  # (classes, h, w), spanning the image


class Detector(Protocol):
    """A model that maps an image to a :class:`Prediction`.

    Attributes:
        workers: the number of threads that should call it concurrently to saturate the hardware.
    """

    info: ModelInfo
    workers: int

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        """Predict on an 8-bit BGR image (H, W, 3). Objects below ``min_score`` may be omitted."""


class SpeciesDetector(Detector, Protocol):
    """A detector whose ``info`` has ``species``."""

    def name_species(self, crops: Sequence[np.ndarray]) -> list[int]:
        """Return the species label of each crop, as made by :func:`crop_square`."""
