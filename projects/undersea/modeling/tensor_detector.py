"""An R-CNN's inference on padded tensors instead of ``Instances``, for CUDA graphs and ONNX.

Shapes: B images of H×W pixels, R proposals and K detections per image with padding, C classes,
M×M cells per mask. ``bounds`` (B, 1, 4) is each image's (width, height, width, height).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import CascadeROIHeads, MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes
from torch import Tensor, nn

from watermask import WaterMaskHead

from .introspection import get_output_types, get_stages
from .joint import DenseProposals, RescoringPredictor
from .layers import RoIAlignPooler
from .losses import clip_boxes, has_area
from .nms import Selection, select_boxes
from .padding import gather_rows
from .rcnn import RCNN

Features = dict[str, Tensor]

INVALID_SCORE = -1e20  # is never selected
_NO_THRESHOLD = -1e19  # every other score exceeds it
_DENSE_CAPACITY = 512  # proposals per image
_DETECTION_CAPACITY = 128  # detections per image


class Detections(NamedTuple):
    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    masks: Tensor | None  # (B, K, M, M), probabilities
    class_logits: Tensor | None  # (B, classes, H, W)
    is_valid: Tensor  # (B, K), false for padding and for empty boxes
    is_exact: Tensor  # (B,), false if NMS has not converged or a capacity was exceeded


class TensorDetector(nn.Module):
    """Computes the detections of ``model`` with static shapes, and without synchronization.

    A subclass may replace :meth:`select_boxes` and :meth:`pool_boxes` for another runtime.
    """

    def __init__(self, model: RCNN) -> None:
        super().__init__()
        self.model, self.stages, self.outputs = model, get_stages(model), get_output_types(model)

    def select_boxes(self, boxes: Tensor, scores: Tensor, *settings: Any) -> Selection:
        return select_boxes(boxes, scores, *settings)

    def pool_boxes(self, pooler: RoIAlignPooler, maps: list[Tensor], boxes: Tensor) -> Tensor:
        return pooler(maps, [Boxes(image_boxes) for image_boxes in boxes])

    def detect(
        self, images: Tensor, bounds: Tensor, min_score: Tensor | float, limit: Tensor | int
    ) -> Detections:
        """Return at most ``limit`` detections for each of the normalized, padded ``images``."""
        features = self.model.backbone(images)
        proposals, dense_logits, proposed = self._propose_boxes(features, bounds)
        boxes, scores = self._classify_proposals(features, proposals, dense_logits, bounds)
        scores = scores.where(proposed.is_valid[:, None], INVALID_SCORE)
        iou_threshold = self.stages[-1].box_predictor.test_nms_thresh
        indices, is_valid, is_exact = self.select_boxes(
            boxes, scores, iou_threshold, min_score, limit, _DETECTION_CAPACITY
        )
        labels = indices // scores.shape[2]
        boxes = gather_rows(boxes.flatten(1, 2), indices).where(is_valid[..., None], 0)

        masks = class_logits = None
        if self.outputs.has_masks:
            by_stage = [
                self._predict_masks(stage, features, boxes, labels) for stage in self.stages
            ]
            masks = by_stage[0] if len(by_stage) == 1 else torch.stack(by_stage).mean(0)
        if self.outputs.has_class_map:
            class_logits = self.model.cover_head(list(features.values())).float()
            class_logits = F.interpolate(class_logits, images.shape[2:], mode="bilinear")
        scores, is_valid = scores.flatten(1).gather(1, indices), is_valid & has_area(boxes)
        is_exact = is_exact & proposed.is_exact
        return Detections(boxes, scores, labels, masks, class_logits, is_valid, is_exact)

    def _propose_boxes(
        self, features: Features, bounds: Tensor
    ) -> tuple[Tensor, Tensor | None, Selection]:
        """Return the proposals (B, R, 4), any class logits (B, R, C), and their selection."""
        generator = self.model.proposal_generator
        if isinstance(generator, RPN):
            anchors = predict_anchors(generator, features)
            boxes, selection = select_proposals(generator, anchors, bounds, self.select_boxes)
            return boxes, None, selection
        logits, boxes = generator.predict(features)[:2]
        boxes = clip_boxes(boxes, bounds)
        scores = logits.amax(2).sigmoid().where(has_area(boxes, 1), INVALID_SCORE)
        settings = generator.nms_threshold, generator.min_score, generator.test_proposals
        selection = self.select_boxes(boxes[:, None], scores[:, None], *settings, _DENSE_CAPACITY)
        boxes = gather_rows(boxes, selection.indices).where(selection.is_valid[..., None], 0)
        return boxes, gather_rows(logits, selection.indices), selection

    def _classify_proposals(
        self, features: Features, proposals: Tensor, dense_logits: Tensor | None, bounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return every class's box (B, C, R, 4) and score (B, C, R) for each proposal."""
        stage_logits = []
        for stage in self.stages:
            maps = [features[name] for name in stage.box_in_features]
            predictor = stage.box_predictor
            pooled = self.pool_boxes(stage.box_pooler, maps, proposals)
            logits, deltas = predictor(stage.box_head(pooled))
            stage_logits.append(logits := logits.unflatten(0, proposals.shape[:2]))
            boxes = predictor.box2box_transform.apply_deltas(deltas, proposals.flatten(0, 1))
            boxes = clip_boxes(boxes.view(*proposals.shape[:2], -1, 4), bounds[:, None])
            if stage is not self.stages[-1]:
                labels = logits[..., :-1].argmax(2).clamp(max=boxes.shape[2] - 1)
                proposals = boxes.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        if isinstance(predictor, RescoringPredictor) and dense_logits is not None:
            scores = predictor.compute_scores(logits, dense_logits)
        else:
            scores = torch.stack(stage_logits).mean(0).softmax(2)[..., :-1]
            if hasattr(predictor, "score_shift"):
                scores = predictor.score_shift(scores)
        return boxes.transpose(1, 2).expand(-1, scores.shape[2], -1, -1), scores.mT

    def _predict_masks(
        self, stage: Any, features: Features, boxes: Tensor, labels: Tensor
    ) -> Tensor:
        maps, head = [features[name] for name in stage.mask_in_features], stage.mask_head
        pooled, labels = self.pool_boxes(stage.mask_pooler, maps, boxes), labels.flatten()
        if isinstance(head, WaterMaskHead):
            rois = _add_image_indices(boxes)
            stages = head.refine(pooled, stage.get_fine_map(features), rois, labels)
            logits = head.merge_logits(stages)[:, 0]
        else:
            logits = select_class_rows(head.layers(pooled), labels)
        return logits.sigmoid().unflatten(0, boxes.shape[:2])


class AnchorPredictions(NamedTuple):
    """An RPN's outputs. Each has a tensor for each level, with A anchors."""

    anchors: Sequence[Tensor]  # (A, 4)
    logits: Sequence[Tensor]  # (B, A)
    deltas: Sequence[Tensor]  # (B, A, 4)


def predict_anchors(rpn: RPN, features: Features) -> AnchorPredictions:
    maps = [features[name] for name in rpn.in_features]
    logits, deltas = rpn.rpn_head(maps)
    return AnchorPredictions(
        list(_generate_anchors(rpn.anchor_generator, maps)),
        [level.permute(0, 2, 3, 1).flatten(1) for level in logits],
        [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, 4) for level in deltas],
    )


def _generate_anchors(generator: DefaultAnchorGenerator, maps: list[Tensor]) -> Iterator[Tensor]:
    """Yield each level's anchors. Detectron2's main branch copies their grid from the host."""
    for level, stride, boxes in zip(maps, generator.strides, generator.cell_anchors, strict=True):
        y, x = (
            (torch.arange(side, device=level.device) + generator.offset) * stride
            for side in level.shape[2:]
        )
        shifts = torch.stack(torch.meshgrid(x, y, indexing="xy") * 2, dim=-1)
        yield (shifts[:, :, None] + boxes).flatten(0, 2)


@torch.no_grad()
def select_proposals(
    rpn: RPN,
    predictions: AnchorPredictions,
    bounds: Tensor,
    select: Callable[..., Selection] = select_boxes,
) -> tuple[Tensor, Selection]:
    """Return the proposals (B, R, 4) of Detectron2's ``find_top_rpn_proposals``."""
    count, levels = rpn.pre_nms_topk[rpn.training], []
    for anchors, logits, deltas in zip(*predictions, strict=True):
        scores, indices = logits.topk(torch.sym_min(count, logits.shape[1]))
        # Padding gives a level with fewer anchors as many candidates as the others.
        scores = F.pad(scores.float(), (0, count), value=INVALID_SCORE)[:, :count]
        indices = F.pad(indices, (0, count))[:, :count]
        levels.append((scores, gather_rows(deltas, indices), anchors[indices]))
    scores, deltas, anchors = (torch.stack(values, 1) for values in zip(*levels, strict=True))
    boxes = rpn.box2box_transform.apply_deltas(deltas.flatten(0, 2), anchors.flatten(0, 2))
    boxes = clip_boxes(boxes.view_as(anchors), bounds[:, None])
    scores = scores.where(has_area(boxes, rpn.min_box_size), INVALID_SCORE)
    limit = rpn.post_nms_topk[rpn.training]
    selection = select(boxes, scores, rpn.nms_thresh, _NO_THRESHOLD, limit)
    boxes = gather_rows(boxes.flatten(1, 2), selection.indices)
    return boxes.where(selection.is_valid[..., None], 0), selection


def _add_image_indices(boxes: Tensor) -> Tensor:
    """Return what ``to_rois`` does for ``boxes`` (B, R, 4), without building ``Boxes``."""
    indices = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([indices[:, None, None].expand_as(boxes[..., :1]), boxes], 2).flatten(0, 1)


def select_class_rows(values: Tensor, labels: Tensor) -> Tensor:
    """Return each row of ``values`` (R, C, ...) at its label. If C is 1, it serves all classes."""
    rows = torch.arange(values.shape[0], device=values.device)
    return values[rows, labels.clamp(0, values.shape[1] - 1)]


def find_unsupported_part(model: nn.Module) -> str | None:
    """Return the name of the first part of ``model`` that :class:`TensorDetector` cannot run."""
    if not isinstance(model, RCNN):
        return type(getattr(model, "head", model)).__name__
    if not isinstance(model.proposal_generator, RPN | DenseProposals):
        return type(model.proposal_generator).__name__
    anchor_generator = getattr(model.proposal_generator, "anchor_generator", None)
    if anchor_generator is not None and type(anchor_generator) is not DefaultAnchorGenerator:
        return type(anchor_generator).__name__
    for stage in get_stages(model):
        if not isinstance(stage, StandardROIHeads) or isinstance(stage, CascadeROIHeads):
            return type(stage).__name__
        if stage.keypoint_on or getattr(stage.box_predictor, "use_sigmoid_ce", False):
            return "keypoint head" if stage.keypoint_on else "sigmoid classifier"
        checks: list[tuple[Any, Any]] = [(stage.box_pooler, RoIAlignPooler)]
        if stage.mask_on:
            checks.append((stage.mask_head, WaterMaskHead | MaskRCNNConvUpsampleHead))
            checks.append((stage.mask_pooler, RoIAlignPooler))
        for module, supported_types in checks:
            if not isinstance(module, supported_types):
                return type(module).__name__
    return None
