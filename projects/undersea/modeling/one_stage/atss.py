"""The head of ATSS (Zhang et al., CVPR 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import sigmoid_focal_loss
from torch import Tensor

from .head import OneStageHead, Positives, make_conv


class ATSSHead(OneStageHead):
    """Regresses a box from each anchor, and weights each anchor by its centredness."""

    def __init__(self, *, channels: int, **kwargs: Any) -> None:
        super().__init__(channels=channels, box_channels=4, **kwargs)
        self.centredness = make_conv(channels, 1)
        self.coder = Box2BoxTransform(weights=(10.0, 10.0, 5.0, 5.0))

    def decode(self, encoded: Tensor, anchors: Tensor) -> Tensor:
        return self.coder.apply_deltas(encoded, anchors)

    def compute_targets(
        self, positives: Positives, predicted_boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        distances = positives.side_distances.view(-1, 2, 2)
        centredness = (distances.amin(1) / distances.amax(1)).prod(1).sqrt()
        return torch.ones_like(centredness), centredness

    def compute_class_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, targets, alpha=0.25, gamma=2, reduction="sum")

    def compute_extra_losses(
        self, positives: Positives, weights: Tensor, positive_count: Tensor, total_weight: Tensor
    ) -> dict[str, Tensor]:
        logits = positives.outputs.centredness[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, weights, reduction="sum")
        return {"loss_centerness": loss / positive_count}
