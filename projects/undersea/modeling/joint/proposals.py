"""An anchor-free proposal stage, in which every cell predicts a box and a score for each class.

Shapes: B images, K cells in all levels, C classes.
"""

import math
from collections.abc import Sequence

import torch
from detectron2.layers import nms
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ..layers import make_conv_block
from ..losses import clip_boxes, giou_loss, has_area, quality_focal_loss, to_bounds
from ..nms import select_boxes
from ..padding import gather_rows
from .assignment import CellPredictions, assign_cells
from .batch import TrainingBatch

_INITIAL_SCORE = 0.01  # of every cell before training
_INITIAL_DISTANCE = 2  # strides from a cell to each side of its box, before training
_MIN_WEIGHT = 0.1  # of a box in the loss, so that an object with a low IoU is still trained
_CANDIDATES_PER_PROPOSAL = 6  # cells that enter NMS in training
_NMS_ITERATIONS = 4  # of Cluster-NMS in training, where convergence is not required


class DenseProposals(nn.Module):
    """Proposes each box that scores above a threshold, so that dense schools get enough proposals.

    A proposal has ``proposal_boxes`` and ``class_logits`` (C), which estimate its IoU with an
    object of each class.

    Args:
        in_features, strides: the backbone's maps, which all have ``in_channels``.
        min_score: the score threshold in inference.
        train_proposals, test_proposals: the maximum number of proposals per image.
    """

    def __init__(
        self,
        *,
        in_features: Sequence[str],
        strides: Sequence[int],
        in_channels: int,
        num_classes: int,
        channels: int = 96,
        min_score: float = 0.15,
        nms_threshold: float = 0.7,
        train_proposals: int = 96,
        test_proposals: int = 2000,
    ) -> None:
        super().__init__()
        self.in_features, self.strides = list(in_features), list(strides)
        self.min_score, self.nms_threshold = min_score, nms_threshold
        self.train_proposals, self.test_proposals = train_proposals, test_proposals

        self.shared = make_conv_block(in_channels, channels, 3)
        self.class_tower = make_conv_block(channels, channels, 3)
        self.box_tower = make_conv_block(channels, channels, 3)
        self.classifier, self.regressor = nn.Linear(channels, num_classes), nn.Linear(channels, 4)
        for layer, bias in ((self.classifier, _INITIAL_SCORE), (self.regressor, _INITIAL_DISTANCE)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, math.log(bias))

    def forward(
        self, images: ImageList, features: dict[str, Tensor], _: None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return each image's proposals in inference, and no losses."""
        cells = self.predict(features)
        per_image = zip(cells.logits, cells.boxes, images.image_sizes, strict=True)
        return [self._select_proposals(*image) for image in per_image], {}

    def compute_losses(self, cells: CellPredictions, batch: TrainingBatch) -> dict[str, Tensor]:
        is_matched, objects, ious = assign_cells(cells, batch.boxes, batch.classes)
        labels = torch.arange(cells.logits.shape[2], device=ious.device)
        is_class = batch.classes.gather(1, objects)[..., None] == labels
        targets = is_class * (ious * is_matched)[..., None]
        is_labelled = batch.is_labelled_at(cells.centres.expand(len(ious), -1, -1))
        is_labelled = is_labelled | is_matched[..., None]  # an object has only one class
        class_loss = (quality_focal_loss(cells.logits, targets) * is_labelled).sum()

        weights = ious.clamp(min=_MIN_WEIGHT) * is_matched
        box_loss = (giou_loss(cells.boxes, gather_rows(batch.boxes, objects)) * weights).sum()
        total_weight = weights.sum().clamp(min=len(ious))
        return {
            "loss_dense_cls": class_loss / total_weight,
            "loss_dense_box": 2 * box_loss / total_weight,
        }

    @torch.no_grad()
    def select_training_proposals(
        self, cells: CellPredictions, batch: TrainingBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the best boxes (B, R, 4) after NMS, and which of them are valid (B, R)."""
        count = min(_CANDIDATES_PER_PROPOSAL * self.train_proposals, len(cells.centres))
        scores, indices = cells.logits.amax(2).topk(count)
        boxes = clip_boxes(gather_rows(cells.boxes, indices), to_bounds(batch.image_sizes))
        scores = scores.where(has_area(boxes, 1), -torch.inf)
        settings = self.nms_threshold, -torch.inf, self.train_proposals
        indices, is_valid, _ = select_boxes(
            boxes[:, None], scores[:, None], *settings, iterations=_NMS_ITERATIONS
        )
        return gather_rows(boxes, indices), is_valid

    def _make_cell_grid(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the centre (K, 2) and the stride (K,) of every cell."""
        centres, strides = [], []
        for level, stride in zip(maps, self.strides, strict=True):
            y, x = (
                (torch.arange(side, device=level.device) + 0.5) * stride for side in level.shape[2:]
            )
            centres.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1))
            strides.append(torch.full_like(centres[-1][:, 0], stride))
        return torch.cat(centres), torch.cat(strides)

    def predict(self, features: dict[str, Tensor]) -> CellPredictions:
        """Return every cell's logits (B, K, C) and box (B, K, 4), with its centre and stride."""
        maps = [features[name] for name in self.in_features]
        centres, strides = self._make_cell_grid(maps)
        shared = [self.shared(level) for level in maps]
        class_features, box_features = (
            torch.cat([tower(level).flatten(2).mT for level in shared], dim=1).float()
            for tower in (self.class_tower, self.box_tower)
        )
        with torch.autocast(centres.device.type, enabled=False):
            logits = self.classifier(class_features)
            distances = self.regressor(box_features).clamp(max=6).exp() * strides[:, None]
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)
        return CellPredictions(logits, boxes, centres, strides)

    @torch.no_grad()
    def _select_proposals(self, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Instances:
        scores = logits.amax(1).sigmoid()
        indices = (scores > self.min_score).nonzero()[:, 0]
        proposals = Instances(
            size, proposal_boxes=Boxes(boxes[indices]), class_logits=logits[indices]
        )
        proposals.proposal_boxes.clip(size)
        is_valid = proposals.proposal_boxes.nonempty(1)
        proposals, scores = proposals[is_valid], scores[indices][is_valid]
        keep = nms(proposals.proposal_boxes.tensor, scores, self.nms_threshold)
        return proposals[keep[: self.test_proposals]]
