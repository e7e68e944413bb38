"""The layer that maps each class's count threshold to 0.5, before detections are selected."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.modeling import FastRCNNOutputLayers
from torch import Tensor, nn

from ..score_scale import shift_scores


class ScoreShift(nn.Module):
    """Shifts scores (..., classes). Without ``thresholds``, it returns them unchanged.

    A model file has the thresholds in its metadata, so they are not in the ``state_dict``.
    """

    thresholds: Tensor | None

    def __init__(self, thresholds: Sequence[float] = ()) -> None:
        super().__init__()
        values = torch.tensor(thresholds) if thresholds else None
        self.register_buffer("thresholds", values, persistent=False)

    def forward(self, scores: Tensor) -> Tensor:
        return scores if self.thresholds is None else shift_scores(scores.float(), self.thresholds)


def add_score_shift(predictor: FastRCNNOutputLayers) -> None:
    """Make a softmax predictor, of any subclass, apply a ``score_shift`` to its probabilities."""
    predictor.score_shift = ScoreShift()
    vars(predictor)["predict_probs"] = partial(_predict_shifted_probs, predictor)


def _predict_shifted_probs(predictor: Any, *arguments: Any) -> list[Tensor]:
    return [
        torch.cat([predictor.score_shift(scores[:, :-1]), scores[:, -1:]], dim=1)  # background last
        for scores in type(predictor).predict_probs(predictor, *arguments)
    ]
