"""The base class of the ATSS and GFL heads: two towers, the losses and the post-processing.

Shapes: B images, A anchors in all levels, K classes, P positive anchors in the batch.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, batched_nms
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.structures import Boxes, Instances
from fvcore.nn import giou_loss
from torch import Tensor, nn

from vit_uwa.tokens import to_tokens

from ..losses import average_across_processes
from ..score_shift import ScoreShift
from .assignment import IGNORED, assign_anchors, compute_side_distances


class Outputs(NamedTuple):
    """A head's outputs in float32, each (B, A, ...) or a selection from that."""

    logits: Tensor  # K
    boxes: Tensor  # as the head encodes them
    centredness: Tensor  # 1, or 0 for a head without it

    def select(self, index: Tensor | int) -> "Outputs":
        return Outputs(*(tensor[index] for tensor in self))


class Positives(NamedTuple):
    """The anchors that have an object."""

    outputs: Outputs
    anchors: Tensor  # (P, 4)
    boxes: Tensor  # (P, 4), the ground truth

    @property
    def side_distances(self) -> Tensor:
        return compute_side_distances(Boxes(self.anchors).get_centers(), self.boxes)


class OneStageHead(nn.Module):
    """A dense head with a class tower and a box tower. A subclass defines the box encoding.

    Args:
        box_channels: how many numbers encode a box.
        strides: the strides of the pyramid. Each cell has one square anchor, eight strides wide.
        test_score_thresh: the threshold on the final score. By default, as published, there is
            none, and the class probability must exceed 0.05.
    """

    ANCHOR_SCALE = 8
    CANDIDATES_PER_LEVEL = 1000

    def __init__(
        self,
        *,
        channels: int,
        num_classes: int,
        box_channels: int,
        strides: Sequence[int] = (8, 16, 32, 64, 128),
        test_score_thresh: float | None = None,
        test_nms_thresh: float = 0.6,
        test_topk_per_image: int = 100,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.test_score_thresh = test_score_thresh
        self.test_nms_thresh = test_nms_thresh
        self.test_topk_per_image = test_topk_per_image
        self.score_shift = ScoreShift()
        sizes = [[self.ANCHOR_SCALE * stride] for stride in strides]
        self.anchors = DefaultAnchorGenerator(
            sizes=sizes, aspect_ratios=[1.0], strides=list(strides), offset=0.0
        )

        self.class_tower, self.box_tower = _make_tower(channels), _make_tower(channels)
        self.class_logits = make_conv(channels, num_classes)
        self.box_outputs = make_conv(channels, box_channels)
        self.centredness: nn.Module | None = None
        self.scales = nn.ParameterList(torch.ones(()) for _ in strides)
        nn.init.constant_(self.class_logits.bias, -math.log(99))

    def forward(self, levels: Sequence[Tensor]) -> Outputs:
        maps = []
        for level, scale in zip(levels, self.scales, strict=True):
            box_features = self.box_tower(level)
            boxes = self.box_outputs(box_features).float() * scale
            centredness = (
                boxes[:, :0] if self.centredness is None else self.centredness(box_features)
            )
            maps.append((self.class_logits(self.class_tower(level)), boxes, centredness))
        return Outputs(*(to_tokens(*output).float() for output in zip(*maps, strict=True)))

    def decode(self, encoded: Tensor, anchors: Tensor) -> Tensor:
        """Return the boxes (N, 4) that ``encoded`` describes relative to ``anchors`` (N, 4)."""
        raise NotImplementedError

    def compute_targets(
        self, positives: Positives, predicted_boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each positive's classification target, and its weight in the box losses."""
        raise NotImplementedError

    def compute_class_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_extra_losses(
        self, positives: Positives, weights: Tensor, positive_count: Tensor, total_weight: Tensor
    ) -> dict[str, Tensor]:
        """Return the losses that are specific to the subclass, such as centredness."""
        raise NotImplementedError

    def label_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[Tensor, Tensor]:
        """Return classes (B, A), with K for background and -1 for ignored, and positives' boxes."""
        labels, boxes = [], []
        for image in gt_instances:
            matches = assign_anchors(anchors, image.gt_boxes, image.image_size)
            object_indices = matches[matches >= 0]
            label = torch.where(matches == IGNORED, -1, self.num_classes)
            labels.append(label.masked_scatter(matches >= 0, image.gt_classes[object_indices]))
            boxes.append(image.gt_boxes.tensor[object_indices])
        return torch.stack(labels), torch.cat(boxes)

    def losses(
        self, outputs: Outputs, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> dict[str, Tensor]:
        labels, boxes = self.label_anchors(anchors, gt_instances)
        positive = (labels >= 0) & (labels < self.num_classes)
        anchor_boxes = Boxes.cat(anchors).tensor.expand(len(labels), -1, -1)
        positives = Positives(outputs.select(positive), anchor_boxes[positive], boxes)
        predicted_boxes = self.decode(positives.outputs.boxes, positives.anchors)
        with torch.no_grad():
            qualities, weights = self.compute_targets(positives, predicted_boxes)
        positive_count = average_across_processes(positive.sum(1).clamp(min=1).sum())
        total_weight = average_across_processes(weights.sum())

        targets = torch.zeros_like(outputs.logits)
        targets[*positive.nonzero().T, labels[positive]] = qualities
        class_loss = self.compute_class_loss(outputs.logits[labels >= 0], targets[labels >= 0])
        return {
            "loss_cls": class_loss / positive_count,
            "loss_bbox": 2 * (weights * giou_loss(predicted_boxes, boxes)).sum() / total_weight,
            **self.compute_extra_losses(positives, weights, positive_count, total_weight),
        }

    def detect(self, outputs: Outputs, anchors: list[Boxes], size: tuple[int, int]) -> Instances:
        """Return the detections in the ``outputs`` of one image."""
        probabilities, candidates, start = outputs.logits.sigmoid(), [], 0
        min_score = 0.05 if self.test_score_thresh is None else self.test_score_thresh
        for level in self.score_shift(probabilities).split([*map(len, anchors)]):
            best = level.flatten().topk(min(self.CANDIDATES_PER_LEVEL, level.numel()))
            candidates.append(start + best.indices[best.values > min_score])
            start += level.numel()
        indices = torch.cat(candidates)
        cells, labels = indices // self.num_classes, indices % self.num_classes

        centredness = outputs.centredness[cells].sigmoid().prod(1, keepdim=True)
        class_scores = self.score_shift(probabilities[cells] * centredness)
        scores = class_scores.gather(1, labels[:, None])[:, 0]
        boxes = Boxes(self.decode(outputs.boxes[cells], Boxes.cat(anchors).tensor[cells]))
        boxes.clip(size)
        keep = batched_nms(boxes.tensor, scores, labels, self.test_nms_thresh)
        keep = keep[scores[keep] > (self.test_score_thresh or 0)]
        detections = Instances(size, pred_boxes=boxes, scores=scores, pred_classes=labels)
        return detections[keep[: self.test_topk_per_image]]


def make_conv(in_channels: int, out_channels: int, **options: object) -> Conv2d:
    layer = Conv2d(in_channels, out_channels, 3, padding=1, **options)
    nn.init.normal_(layer.weight, std=0.01)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _make_tower(channels: int) -> nn.Sequential:
    groups = min(32, channels // 2)  # a narrow tower still needs two values in a group
    make_layer = partial(make_conv, channels, channels, bias=False, activation=F.relu)
    return nn.Sequential(*(make_layer(norm=nn.GroupNorm(groups, channels)) for _ in range(4)))
