"""Comparison of two implementations of a model, allowing for their rounding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..geometry import compute_box_ious

_MIN_MATCH_FRACTION = 0.8  # of the detections. Rounding can break a tie between two boxes.


def to_arrays(result: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return one result of ``predict_compact`` as NumPy arrays, named as an ONNX file's outputs."""
    tensors = {}
    if (instances := result.get("instances")) is not None:
        tensors["boxes"], tensors["scores"] = instances.pred_boxes.tensor, instances.scores
        tensors["labels"] = instances.pred_classes
        if instances.has("pred_masks"):
            tensors["masks"] = instances.pred_masks[:, 0].float()
    if "sem_seg" in result:
        tensors["class_logits"] = result["sem_seg"]
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def find_difference(
    actual: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    tolerance: float,
    min_score: float = 0.0,
) -> str | None:
    """Return the name of the first output that differs. ``actual`` may have extra detections.

    Args:
        min_score: an expected detection that scores no higher needs no match.
    """
    if missing := expected.keys() - actual.keys():
        return min(missing)
    if (logits := expected.get("class_logits")) is not None:
        if actual["class_logits"].shape != logits.shape:
            return "class map's shape"
        if not np.abs(actual["class_logits"] - logits).max() <= tolerance * np.abs(logits).max():
            return "class map"
    if "boxes" not in expected:
        return None
    matches = compute_box_ious(expected["boxes"], actual["boxes"]) > 1 - 2 * tolerance
    matches &= np.abs(expected["scores"][:, None] - actual["scores"]) < tolerance
    matches &= expected["labels"][:, None] == actual["labels"]
    is_required = expected["scores"] > min_score
    has_too_few = matches[is_required].any(1).sum() < int(_MIN_MATCH_FRACTION * is_required.sum())
    if has_too_few or ((actual["scores"] > min_score).any() and not matches.any()):
        return "boxes or scores"
    if "masks" in expected and matches.any():
        rows, columns = np.nonzero(matches)
        errors = np.abs(expected["masks"][rows] - actual["masks"][columns]).mean((1, 2))
        best_errors = np.minimum.reduceat(errors, np.unique(rows, return_index=True)[1])
        if np.mean(best_errors < tolerance) < _MIN_MATCH_FRACTION:
            return "masks"
    return None
