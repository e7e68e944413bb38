"""Run a model in PyTorch. No other module of the field side imports Detectron2."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...checkpoint import describe_model
from ...engine import Predictor
from ...engine.environment import choose_device
from ...modeling.comparison import to_arrays
from ..detector import MAX_DETECTIONS, ModelOptions, Prediction
from .batching import Batcher, ModelInput

_GPU_BATCH_SIZE = 8


class TorchDetector:
    def __init__(self, options: ModelOptions) -> None:
        self.predictor = Predictor(
            options.weights,
            options.config,
            min_size=options.min_size,
            max_size=options.max_size,
            max_detections=MAX_DETECTIONS,
            device=options.device,
            precision=options.precision,
            compile=options.compile,
        )
        info = describe_model(self.predictor.model, self.predictor.info, options.weights)
        self.info = replace(info, short_side=self.predictor.mapper.sizing.min_size)
        # On a CPU, torch already uses all cores for one image, so batching is no faster.
        self.workers = _GPU_BATCH_SIZE if self.predictor.device.type == "cuda" else 1
        self._batcher = Batcher(self._predict, self.workers)

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        return self._batcher(self.predictor.prepare_input(image), min_score)  # resizes in parallel

    def name_species(self, crops: Sequence[np.ndarray]) -> list[int]:
        with self._batcher.model_lock:  # GPU work could corrupt a concurrent CUDA graph capture
            return self.predictor.classify_crops(crops)

    def _predict(self, inputs: list[ModelInput], min_score: float) -> list[Prediction]:
        self.predictor.set_score_threshold(min_score)
        return [to_prediction(result) for result in self.predictor.run_model(inputs)]


def has_gpu() -> bool:
    return choose_device("auto").type == "cuda"


def to_prediction(result: dict[str, Any]) -> Prediction:
    """Convert one result of ``Predictor.predict_compact``."""
    return Prediction(**to_arrays(result))
