"""The head of Generalized Focal Loss (Li et al., NeurIPS 2020)."""

from typing import Any

import torch
from detectron2.structures import Boxes
from detectron2.structures.boxes import matched_pairwise_iou
from torch import Tensor

from ..losses import quality_focal_loss
from .head import OneStageHead, Positives

_BINS = 17  # distances from 0 to 16 strides


class GFLHead(OneStageHead):
    """Predicts each side's distance as a distribution, and scores a class by the box's IoU."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(box_channels=4 * _BINS, **kwargs)

    def decode(self, encoded: Tensor, anchors: Tensor) -> Tensor:
        bins = torch.arange(_BINS, device=encoded.device)
        probabilities = encoded.view(-1, 4, _BINS).softmax(2)
        distances = (probabilities * bins).sum(2) * self._get_strides(anchors)
        centres = Boxes(anchors).get_centers()
        return torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], dim=1)

    def compute_targets(
        self, positives: Positives, predicted_boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        ious = matched_pairwise_iou(Boxes(predicted_boxes), Boxes(positives.boxes))
        return ious, positives.outputs.logits.sigmoid().amax(1)

    def compute_class_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return quality_focal_loss(logits, targets).sum()

    def compute_extra_losses(
        self, positives: Positives, weights: Tensor, positive_count: Tensor, total_weight: Tensor
    ) -> dict[str, Tensor]:
        """Return the distribution focal loss, on the two bins around each ground-truth distance."""
        distances = positives.side_distances / self._get_strides(positives.anchors)
        offsets = distances.clamp(0, _BINS - 1.1)[..., None] - torch.arange(_BINS).to(distances)
        targets = (1 - offsets.abs()).clamp(min=0)
        entropy = -(targets * positives.outputs.boxes.view(-1, 4, _BINS).log_softmax(2)).sum(2)
        return {"loss_dfl": 0.25 * (weights * entropy.mean(1)).sum() / total_weight}

    def _get_strides(self, anchors: Tensor) -> Tensor:
        return (anchors[:, 2:3] - anchors[:, :1]) / self.ANCHOR_SCALE
