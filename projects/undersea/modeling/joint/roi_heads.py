"""The second stage, which refines and rescores each proposal and predicts its mask.

Shapes: B images, R proposals (of one image where B precedes it, else of all), C classes.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.ops import roi_align

from watermask import WaterMaskROIHeads

from ..losses import compute_iou, giou_loss
from ..padding import NONE, gather_rows, sample_candidates
from ..score_shift import ScoreShift
from .batch import TrainingBatch

Predictions = tuple[Tensor, Tensor]  # logits (R, C), and box deltas (R, 4)


class LabelledProposals(NamedTuple):
    boxes: Tensor  # (B, R, 4)
    objects: Tensor  # (B, R), the index of the object that each overlaps most
    is_foreground: Tensor  # (B, R)
    is_valid: Tensor  # (B, R), false for padding

    def select(self, indices: Tensor) -> "LabelledProposals":
        flags = (values.gather(1, indices) for values in self[1:])
        return LabelledProposals(gather_rows(self.boxes, indices), *flags)


class RescoringPredictor(nn.Module):
    """Replaces ``FastRCNNOutputLayers``. A detection's logit is the mean of both stages'.

    Attributes:
        calibration: (C, 2), a scale and an offset for each class's logits in inference. It is
            fitted after training, to minimize the count error at a threshold of 0.5.
    """

    calibration: Tensor

    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        box2box_transform: Box2BoxTransform,
        test_score_thresh: float = 0.05,
        test_nms_thresh: float = 0.5,
        test_topk_per_image: int = 1000,
    ) -> None:
        super().__init__()
        self.box2box_transform = box2box_transform
        self.test_score_thresh = test_score_thresh
        self.test_nms_thresh = test_nms_thresh
        self.test_topk_per_image = test_topk_per_image
        self.classifier = nn.Linear(input_shape.channels, num_classes)
        self.regressor = nn.Linear(input_shape.channels, 4)
        for layer, std, bias in ((self.classifier, 0.01, -3.0), (self.regressor, 0.001, 0.0)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.constant_(layer.bias, bias)
        self.register_buffer("calibration", torch.tensor([[1.0, 0.0]] * num_classes))
        self.score_shift = ScoreShift()

    def forward(self, x: Tensor) -> Predictions:
        with torch.autocast(x.device.type, enabled=False):  # see `BoxPredictor`
            return self.classifier(x.float()), self.regressor(x.float())

    def compute_losses(
        self, predictions: Predictions, proposals: LabelledProposals, batch: TrainingBatch
    ) -> dict[str, Tensor]:
        boxes, objects, is_foreground, is_valid = proposals
        logits = predictions[0].unflatten(0, objects.shape)
        labels = torch.arange(logits.shape[2], device=logits.device)
        targets = (batch.classes.gather(1, objects)[..., None] == labels) & is_foreground[..., None]
        is_labelled = batch.is_labelled_at((boxes[..., :2] + boxes[..., 2:]) / 2)
        is_labelled = (is_labelled | is_foreground[..., None]) & is_valid[..., None]
        entropy = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")

        refined = self.box2box_transform.apply_deltas(predictions[1], boxes.flatten(0, 1))
        box_losses = giou_loss(refined.view_as(boxes), gather_rows(batch.boxes, objects))
        foreground_count = is_foreground.sum().clamp(min=len(boxes))
        return {
            "loss_cls": (entropy * is_labelled).sum() / is_valid.sum().clamp(min=1),
            "loss_box_reg": 2 * (box_losses * is_foreground).sum() / foreground_count,
        }

    def inference(
        self, predictions: Predictions, proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        boxes = torch.cat([image.proposal_boxes.tensor for image in proposals])
        proposal_logits = torch.cat([image.class_logits for image in proposals])
        scores = self.compute_scores(predictions[0], proposal_logits)
        counts = [image.class_logits.shape[0] for image in proposals]  # a trace freezes len()
        return fast_rcnn_inference(
            self.box2box_transform.apply_deltas(predictions[1], boxes).split(counts),
            F.pad(scores, (0, 1)).split(counts),  # it drops a last column, for the background
            [image.image_size for image in proposals],
            self.test_score_thresh,
            self.test_nms_thresh,
            self.test_topk_per_image,
        )

    def compute_scores(self, logits: Tensor, proposal_logits: Tensor) -> Tensor:
        scales, offsets = self.calibration.T
        return self.score_shift(((logits + proposal_logits) / 2 * scales + offsets).sigmoid())


class RescoringROIHeads(WaterMaskROIHeads):
    """RoI heads for :class:`DenseProposals`, which also learn from objects that have only a box.

    Args:
        masks_per_image: the maximum number of proposals per image that train the mask head.
    """

    def __init__(self, *, masks_per_image: int = 12, **kwargs: Any) -> None:
        super().__init__(proposal_append_gt=False, **kwargs)
        self.masks_per_image = masks_per_image

    def compute_losses(
        self, features: dict[str, Tensor], boxes: Tensor, is_valid: Tensor, batch: TrainingBatch
    ) -> dict[str, Tensor]:
        """Return the losses for the proposals ``boxes`` (B, R, 4) where ``is_valid`` (B, R)."""
        proposals = self._label_proposals(boxes, is_valid, batch)
        sampled = self._sample_proposals(proposals)
        maps = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(maps, [Boxes(image) for image in sampled.boxes])
        predictions = self.box_predictor(self.box_head(pooled))
        losses = self.box_predictor.compute_losses(predictions, sampled, batch)
        if self.mask_on:
            losses |= self._compute_mask_losses(features, proposals, batch)
        return losses

    @torch.no_grad()
    def _label_proposals(
        self, boxes: Tensor, is_valid: Tensor, batch: TrainingBatch
    ) -> LabelledProposals:
        # With the ground-truth boxes, this stage also trains on objects that the first one misses.
        boxes = torch.cat([boxes, batch.boxes], dim=1)
        is_valid = torch.cat([is_valid, batch.classes != NONE], dim=1)
        ious, objects = compute_iou(boxes[:, :, None], batch.boxes[:, None]).max(2)
        is_foreground = is_valid & (ious >= self.proposal_matcher.thresholds[1])
        return LabelledProposals(boxes, objects, is_foreground, is_valid)

    def _sample_proposals(self, proposals: LabelledProposals) -> LabelledProposals:
        indices, is_foreground, is_valid = sample_candidates(
            proposals.is_foreground,
            proposals.is_valid & ~proposals.is_foreground,
            self.batch_size_per_image,
            self.positive_fraction,
        )
        return proposals.select(indices)._replace(is_foreground=is_foreground, is_valid=is_valid)

    def _compute_mask_losses(
        self, features: dict[str, Tensor], proposals: LabelledProposals, batch: TrainingBatch
    ) -> dict[str, Tensor]:
        has_mask = proposals.is_foreground & (batch.mask_bits.gather(1, proposals.objects) != NONE)
        priorities = has_mask + torch.rand(has_mask.shape, device=has_mask.device)
        indices = priorities.topk(min(self.masks_per_image, has_mask.shape[1])).indices
        boxes, objects, _, is_valid = proposals._replace(is_valid=has_mask).select(indices)
        bits, classes = batch.mask_bits.gather(1, objects), batch.classes.gather(1, objects)
        planes, finest = batch.mask_planes, self.get_fine_map(features)
        maps = [features[name] for name in self.mask_in_features]

        if is_valid.is_cpu:  # padding costs time there, and a data-dependent shape does not
            # At least one row runs, so that every parameter gets a gradient.
            images = is_valid.any(1).nonzero()[:, 0] if is_valid.any() else slice(1)
            selection = images, slice(max(int(is_valid.sum(1).max()), 1))
            boxes, bits, classes, is_valid = (
                values[selection] for values in (boxes, bits, classes, is_valid)
            )
            planes, finest, *maps = (values[images] for values in (planes, finest, *maps))

        box_lists = [Boxes(image) for image in boxes]
        pooled = self.mask_pooler(maps, box_lists)
        logits = self.mask_head.layers(pooled, finest, box_lists, classes.flatten().clamp(min=0))
        targets = _crop_masks(planes, bits, boxes, [stage.shape[-1] for stage in logits])
        return self.mask_head.compute_losses(logits, targets, is_valid.flatten())


@torch.no_grad()
def _crop_masks(planes: Tensor, bits: Tensor, boxes: Tensor, sizes: list[int]) -> list[Tensor]:
    """Return the masks ``bits`` (B, R) of ``planes`` inside ``boxes``, at each of ``sizes``."""
    masks = ((planes[:, None] >> bits.clamp(min=0).int()[..., None, None]) & 1).float()
    indices = torch.arange(bits.numel(), device=bits.device)[:, None]
    rois = torch.cat([indices, boxes.flatten(0, 1)], dim=1)
    masks = masks.flatten(0, 1)[:, None]
    return [roi_align(masks, rois, size, aligned=True) >= 0.5 for size in sizes]
