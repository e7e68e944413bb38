"""Comparing an exported file with the torch model that it came from."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.mappers import to_tensor
from ..data.synthetic import draw_scene
from ..errors import InputError
from ..inference import ModelOptions
from ..inference.backends.openvino_backend import OnnxDetector
from ..media.transforms import CROP_SIDE
from ..model_zoo.metadata import ModelInfo
from ..modeling.comparison import find_difference, to_arrays
from ..modeling.introspection import limit_detections, predict_compact

_DETECTION_COUNT = 10  # with the highest scores, however low
_TOLERANCE = 0.01


def compare_with_torch(path: Path, model: nn.Module, description: ModelInfo) -> str:
    """Run both on a wide and a tall image, and return a summary. Raise if their outputs differ."""
    detector = OnnxDetector(path, ModelOptions(precision="float32"), use_cache=False)
    limit_detections(model, 0.0, _DETECTION_COUNT)
    side, detection_count = description.preprocessing["min_size"], 0
    sizes = [(side, math.ceil(1.41 * side)), (math.ceil(1.13 * side), math.ceil(0.77 * side))]
    for seed, (height, width) in enumerate(sizes):
        image = draw_scene(np.random.default_rng(seed), height, width)[0]
        with torch.no_grad():
            expected = to_arrays(*predict_compact(model, [{"image": to_tensor(image)}]))
        limits = {"min_score": np.float32(0), "max_detections": np.int64(2 * _DETECTION_COUNT)}
        if difference := find_difference(detector.run_graph(image, **limits), expected, _TOLERANCE):
            raise InputError(
                f"the exported model differs from the original on an image of {width}×{height}, "
                f"in its {difference}. No file was written"
            )
        detection_count += len(expected.get("scores", ()))
    if detector.info.species:
        _compare_species(detector, model)

    outputs = [f"{detection_count} detections"] * bool(detection_count)
    outputs += ["the class maps"] * detector.info.has_class_map
    outputs += ["the species scores"] * bool(detector.info.species)
    size_text = " and ".join(f"{width}×{height}" for height, width in sizes)
    sentences = [f"It matches torch in {' and '.join(outputs)} at {size_text}."] * bool(outputs)
    # The score threshold of `DenseProposals` is a constant in the graph, so it cannot be lowered.
    if detector.info.object_classes and not detection_count:
        sentences.append(
            "No boxes, scores or masks could be compared with torch: the model detects nothing in "
            "the synthetic test images."
        )
    return " ".join(sentences)


def _compare_species(detector: OnnxDetector, model: Any) -> None:
    crop = draw_scene(np.random.default_rng(0), CROP_SIDE, CROP_SIDE)[0]
    with torch.no_grad():
        expected = model.species_head(model.embed_crops(to_tensor(crop)[None])).numpy()
    if not np.abs(detector.compute_species_scores([crop]) - expected).max() <= _TOLERANCE:
        raise InputError("the exported model gives different species scores. No file was written")
