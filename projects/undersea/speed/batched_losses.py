"""Mask R-CNN's and WaterMask's losses for a padded batch, without loops or synchronization.

They equal Detectron2's, given the same random samples.

Shapes: B images of H×W pixels, M objects per image with padding, A anchors, R proposals.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import FastRCNNOutputLayers, StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from detectron2.structures import BitMasks, Boxes
from fvcore.nn import smooth_l1_loss
from torch import Tensor, nn
from torchvision.ops import roi_align

from watermask import WaterMaskHead, WaterMaskROIHeads
from watermask.sampling import to_rois

from ..modeling import RCNN, AnchorMatcher, BoxPredictor, ProposalNetwork
from ..modeling.losses import compute_iou, giou_loss, to_bounds
from ..modeling.nms import MAX_GROUP_SIZE
from ..modeling.padding import (
    NONE,
    SIZE_MULTIPLE,
    Samples,
    gather_rows,
    pad_images,
    pad_objects,
    sample_candidates,
    upload,
)
from ..modeling.rcnn import Records
from ..modeling.tensor_detector import (
    AnchorPredictions,
    Features,
    find_unsupported_part,
    predict_anchors,
    select_class_rows,
    select_proposals,
)
from .replayed_module import has_user_hooks

# M is the first of these that fits. With more objects, the padded masks would take gigabytes.
_OBJECT_CAPACITIES = 16, 64
_MAX_MASK_PIXELS = 1 << 30  # B·M·H·W: 4 GB in float32, and RoIAlign's CUDA offsets are int32


class BatchedRCNN(RCNN):
    """An :class:`RCNN` that trains on padded batches, unless :meth:`collate` returns ``None``.

    Attributes:
        metrics: of the last batch, on the device. Detectron2 would log them as it computes them.
    """

    metrics: dict[str, Tensor]

    def forward(self, batched_inputs: Records) -> Any:
        self.metrics = {}
        if self.training and (batch := self.collate(batched_inputs)) is not None:
            return self.losses(*batch)
        return super().forward(batched_inputs)

    def collate(self, inputs: Records) -> tuple[Tensor, ...] | None:
        """Return the arguments of :meth:`losses` on the model's device, if it can take a batch."""
        instances = [sample["instances"] for sample in inputs]
        counts = [count for count in _OBJECT_CAPACITIES if count >= max(map(len, instances))]
        masks = [objects.get_fields().get("gt_masks") for objects in instances]
        has_bitmaps = all(isinstance(image_masks, BitMasks) for image_masks in masks)
        # These would not be called, so their hooks would not run.
        bypassed = self.proposal_generator, self.roi_heads, self.roi_heads.mask_head
        if not counts or not has_bitmaps or any(map(has_user_hooks, bypassed)):
            return None

        images, sizes = pad_images([sample["image"] for sample in inputs], self.pixel_mean.is_cuda)
        boxes = pad_objects([objects.gt_boxes.tensor for objects in instances], 0, counts[0])
        classes = pad_objects([objects.gt_classes for objects in instances], NONE, counts[0])
        shape = *classes.shape, *images.shape[1:3]
        if math.prod(shape) > _MAX_MASK_PIXELS:
            return None
        padded_masks = torch.zeros(shape, dtype=torch.bool, device=self.device)
        for image_masks, destination in zip(masks, padded_masks, strict=True):
            count, height, width = image_masks.tensor.shape
            destination[:count, :height, :width] = upload(image_masks.tensor, self.device)
        tensors = images, sizes, boxes, classes, padded_masks
        return tuple(upload(tensor, self.device) for tensor in tensors)

    def losses(
        self, images: Tensor, sizes: Tensor, boxes: Tensor, classes: Tensor, masks: Tensor
    ) -> dict[str, Tensor]:
        self.metrics = {}
        features = self.backbone(self.normalize_images(images, sizes))
        predictions = predict_anchors(self.proposal_generator, features)
        losses = self._compute_anchor_losses(predictions, sizes, boxes)

        heads = self.roi_heads
        proposals, selection = select_proposals(
            self.proposal_generator, predictions, to_bounds(sizes)
        )
        is_valid = selection.is_valid
        if heads.proposal_append_gt:
            proposals = torch.cat([proposals, boxes], dim=1)
            is_valid = torch.cat([is_valid, classes != NONE], dim=1)
        ious, objects = compute_iou(proposals[:, :, None], boxes[:, None]).max(2)
        is_match = ious >= heads.proposal_matcher.thresholds[1]
        count, fraction = heads.batch_size_per_image, heads.positive_fraction
        samples = sample_candidates(is_valid & is_match, is_valid & ~is_match, count, fraction)
        self._record_sample_counts(samples, "roi_head/num_fg_samples", "roi_head/num_bg_samples")
        proposals = gather_rows(proposals, samples.indices)
        objects = objects.gather(1, samples.indices)
        labels = classes.gather(1, objects).where(samples.is_foreground, heads.num_classes)
        targets = gather_rows(boxes, objects)
        losses |= self._compute_box_losses(features, proposals, labels, targets, samples)

        rows = proposals, labels, objects, samples.is_foreground
        foreground = (values[:, : max(int(count * fraction), 1)] for values in rows)
        return losses | self._compute_mask_losses(features, masks, *foreground)

    def _compute_anchor_losses(
        self, predictions: AnchorPredictions, sizes: Tensor, boxes: Tensor
    ) -> dict[str, Tensor]:
        rpn, anchors = self.proposal_generator, torch.cat(list(predictions.anchors))
        centres = ((anchors[:, :2] + anchors[:, 2:]) / 2).round()
        padded_sizes = -(-sizes // SIZE_MULTIPLE) * SIZE_MULTIPLE
        is_inside = (centres < padded_sizes.flip(1)[:, None]).all(2)  # see `ProposalNetwork`
        ious = compute_iou(boxes[:, :, None], anchors) * is_inside[:, None]  # (B, M, A)
        best_ious, objects = ious.max(1)
        _, background_iou, foreground_iou, _ = rpn.anchor_matcher.thresholds
        is_best = (ious == ious.amax(2, keepdim=True).clamp(min=background_iou)).any(1)
        samples = sample_candidates(
            is_best | (best_ious >= foreground_iou),
            is_inside & (best_ious < background_iou),
            rpn.batch_size_per_image,
            rpn.positive_fraction,
        )
        self._record_sample_counts(samples, "rpn/num_pos_anchors", "rpn/num_neg_anchors")

        indices, is_foreground, is_valid = samples
        logits = torch.cat(list(predictions.logits), dim=1).gather(1, indices).float()
        entropy = F.binary_cross_entropy_with_logits(
            logits, is_foreground.float(), reduction="none"
        )
        deltas = gather_rows(torch.cat(list(predictions.deltas), dim=1), indices)
        targets = gather_rows(boxes, objects.gather(1, indices))
        losses = {
            "loss_rpn_cls": (entropy * is_valid).sum(),
            "loss_rpn_loc": _sum_box_losses(rpn, deltas, anchors[indices], targets, is_foreground),
        }
        return _scale_losses(losses, rpn, rpn.batch_size_per_image * len(boxes))

    def _compute_box_losses(
        self, features: Features, boxes: Tensor, labels: Tensor, targets: Tensor, samples: Samples
    ) -> dict[str, Tensor]:
        heads, labels = self.roi_heads, labels.flatten()
        is_foreground, is_valid = samples.is_foreground.flatten(), samples.is_valid.flatten()
        maps = [features[name] for name in heads.box_in_features]
        pooled = heads.box_pooler(maps, [Boxes(image_boxes) for image_boxes in boxes])
        logits, deltas = (predictor := heads.box_predictor)(heads.box_head(pooled))

        predicted = logits.argmax(1)
        self.metrics |= {
            "fast_rcnn/cls_accuracy": _compute_mean(predicted == labels, is_valid),
            "fast_rcnn/fg_cls_accuracy": _compute_mean(predicted == labels, is_foreground),
            "fast_rcnn/false_negative": _compute_mean(
                predicted == heads.num_classes, is_foreground
            ),
        }
        deltas = select_class_rows(deltas.unflatten(1, (-1, 4)), labels)
        losses = {
            "loss_cls": (F.cross_entropy(logits, labels, reduction="none") * is_valid).sum(),
            "loss_box_reg": _sum_box_losses(predictor, deltas, boxes, targets, is_foreground),
        }
        return _scale_losses(losses, predictor, is_valid.sum().clamp(min=1))

    def _compute_mask_losses(
        self,
        features: Features,
        masks: Tensor,
        boxes: Tensor,
        labels: Tensor,
        objects: Tensor,
        is_valid: Tensor,
    ) -> dict[str, Tensor]:
        heads, head = self.roi_heads, self.roi_heads.mask_head
        box_lists = [Boxes(image_boxes) for image_boxes in boxes.where(is_valid[..., None], 0)]
        rois = to_rois(box_lists)
        mask_indices = rois[:, :1] * masks.shape[1] + objects.reshape(-1, 1)
        mask_rois = torch.cat([mask_indices, rois[:, 1:]], dim=1)
        bitmaps = masks.flatten(0, 1)[:, None].float()
        labels, is_valid = labels.where(is_valid, 0).flatten(), is_valid.flatten()

        def make_targets(logits: Tensor) -> Tensor:
            return roi_align(bitmaps, mask_rois, logits.shape[-1], aligned=True) >= 0.5

        maps = [features[name] for name in heads.mask_in_features]
        pooled = heads.mask_pooler(maps, box_lists)
        if isinstance(head, WaterMaskHead):
            stages = head.refine(pooled, heads.get_fine_map(features), rois, labels)
            return head.compute_losses(stages, list(map(make_targets, stages)), is_valid)

        logits = select_class_rows(head.layers(pooled), labels)[:, None].float()
        targets, is_valid = make_targets(logits), is_valid.view(-1, 1, 1, 1).expand_as(logits)
        is_wrong = (logits > 0) != targets
        self.metrics |= {
            "mask_rcnn/accuracy": 1 - _compute_mean(is_wrong, is_valid),
            "mask_rcnn/false_positive": _compute_mean(is_wrong, is_valid & ~targets),
            "mask_rcnn/false_negative": _compute_mean(is_wrong, is_valid & targets),
        }
        entropy = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        return {"loss_mask": head.loss_weight * _compute_mean(entropy, is_valid)}

    def _record_sample_counts(self, samples: Samples, *names: str) -> None:
        groups = samples.is_foreground, samples.is_valid & ~samples.is_foreground
        for name, is_member in zip(names, groups, strict=True):
            self.metrics[name] = is_member.sum() / len(is_member)


def can_batch_losses(model: nn.Module) -> bool:
    """Return whether :class:`BatchedRCNN` implements every training setting of ``model``."""
    if type(model) is not RCNN or find_unsupported_part(model) or model.vis_period:
        return False
    rpn, heads = model.proposal_generator, model.roi_heads
    if type(heads) not in (StandardROIHeads, WaterMaskROIHeads) or not heads.mask_on:
        return False
    matcher, predictor = heads.proposal_matcher, heads.box_predictor
    return (
        (type(rpn), type(rpn.anchor_matcher), type(matcher))
        == (ProposalNetwork, AnchorMatcher, Matcher)
        and type(predictor) in (BoxPredictor, FastRCNNOutputLayers)
        and type(heads.mask_head) in (WaterMaskHead, MaskRCNNConvUpsampleHead)
        and {rpn.box_reg_loss_type, predictor.box_reg_loss_type} <= {"smooth_l1", "giou"}
        and rpn.anchor_boundary_thresh < 0
        and rpn.pre_nms_topk[True] <= MAX_GROUP_SIZE
        and list(matcher.labels) == [0, 1]
        and not (matcher.allow_low_quality_matches or heads.train_on_pred_boxes)
        and not (heads.mask_head.vis_period or getattr(predictor, "use_fed_loss", False))
        # Padding would change the statistics of a batch norm.
        and not any(hasattr(layer, "num_batches_tracked") for layer in heads.modules())
    )


def _sum_box_losses(
    head: Any, deltas: Tensor, boxes: Tensor, targets: Tensor, is_foreground: Tensor
) -> Tensor:
    """Return the total regression loss of an RPN or a box predictor. Tensors are (..., 4)."""
    is_foreground, deltas = is_foreground.reshape(-1, 1), deltas.reshape(-1, 4).float()
    unit_box = torch.arange(4, device=deltas.device) // 2  # an empty box would give NaN gradients
    boxes, targets = (box.reshape(-1, 4).where(is_foreground, unit_box) for box in (boxes, targets))
    transform = head.box2box_transform
    if head.box_reg_loss_type == "giou":
        losses = giou_loss(transform.apply_deltas(deltas, boxes), targets)[:, None]
    else:
        losses = smooth_l1_loss(deltas, _get_deltas(transform, boxes, targets), head.smooth_l1_beta)
    return (losses * is_foreground).sum()


def _get_deltas(transform: Any, boxes: Tensor, targets: Tensor) -> Tensor:
    """``Box2BoxTransform.get_deltas``, without its assertion, which synchronizes."""
    sides, target_sides = (box[:, 2:] - box[:, :2] for box in (boxes, targets))
    offsets = (targets[:, :2] + target_sides / 2 - (boxes[:, :2] + sides / 2)) / sides
    columns = torch.cat([offsets, (target_sides / sides).log()], dim=1).unbind(1)
    return torch.stack(list(map(torch.mul, columns, transform.weights)), dim=1)


def _scale_losses(losses: dict[str, Tensor], head: Any, count: Tensor | int) -> dict[str, Tensor]:
    return {name: loss / count * head.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _compute_mean(values: Tensor, is_included: Tensor) -> Tensor:
    return (values * is_included).sum() / is_included.sum().clamp(min=1)
