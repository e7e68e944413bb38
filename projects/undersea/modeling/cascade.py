"""Cascade R-CNN (Cai and Vasconcelos, CVPR 2018), as implemented in MMDetection.

Unlike in Detectron2's, each stage resamples its proposals, has a separate mask head and has a
lower loss weight than the previous one. Inference averages the stages' logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

Features = dict[str, Tensor]
Predictions = tuple[Tensor, Tensor]  # class logits and box deltas


class CascadeHeads(nn.Module):
    """A sequence of RoI heads, each taking the boxes that the previous one has refined.

    Args:
        stages: complete RoI heads of any type, such as ``WaterMaskROIHeads``.
    """

    def __init__(
        self,
        num_classes: int,
        stages: Sequence[StandardROIHeads],
        loss_weights: Sequence[float] = (1, 0.5, 0.25),
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.stages: Any = nn.ModuleList(stages)
        self.loss_weights = list(loss_weights)

    def forward(
        self,
        images: ImageList,
        features: Features,
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if targets is not None and self.training:
            return proposals, self._compute_losses(features, proposals, targets)
        return self.forward_with_given_boxes(features, self._detect(features, proposals)), {}

    def forward_with_given_boxes(
        self, features: Features, instances: list[Instances]
    ) -> list[Instances]:
        """Set the ``pred_masks`` of ``instances`` to the mean of the stages' probabilities."""
        if self.stages[0].mask_on:
            stage_masks = [
                [image.pred_masks for image in stage.forward_with_given_boxes(features, instances)]
                for stage in self.stages
            ]
            for image, *masks in zip(instances, *stage_masks, strict=True):
                image.pred_masks = torch.stack(masks).mean(0)
        return instances

    def _compute_losses(
        self, features: Features, proposals: list[Instances], targets: list[Instances]
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for index, (stage, weight) in enumerate(zip(self.stages, self.loss_weights, strict=True)):
            # Sampling adds the ground-truth boxes with a high objectness, which identifies them.
            proposals = [
                _as_proposals(image.image_size, image.proposal_boxes) for image in proposals
            ]
            with get_event_storage().name_scope(f"stage{index}"):
                sampled = stage.label_and_sample_proposals(proposals, targets)
                predictions = _run_box_head(stage, features, sampled)
                terms = stage.box_predictor.losses(predictions, sampled)
                terms |= stage._forward_mask(features, sampled)
            losses |= {f"{name}_stage{index}": weight * loss for name, loss in terms.items()}

            refined = self._refine_proposals(stage, predictions, sampled)
            proposals = [
                image[source.objectness_logits == 0]
                for image, source in zip(refined, sampled, strict=True)
            ]
        return losses

    def _detect(self, features: Features, proposals: list[Instances]) -> list[Instances]:
        logits = []
        for stage in self.stages:
            predictions = _run_box_head(stage, features, proposals)
            logits.append(predictions[0])
            if stage is not self.stages[-1]:
                proposals = self._refine_proposals(stage, predictions, proposals)

        predictor = stage.box_predictor
        return fast_rcnn_inference(
            predictor.predict_boxes(predictions, proposals),
            predictor.predict_probs((torch.stack(logits).mean(0), None), proposals),
            [image.image_size for image in proposals],
            predictor.test_score_thresh,
            predictor.test_nms_thresh,
            predictor.test_topk_per_image,
        )[0]

    @torch.no_grad()
    def _refine_proposals(
        self, stage: StandardROIHeads, predictions: Predictions, proposals: list[Instances]
    ) -> list[Instances]:
        """Refine each box with the deltas of its ground-truth class, or else of its top class."""
        top_classes = predictions[0][:, :-1].argmax(1).split([len(image) for image in proposals])
        candidates = stage.box_predictor.predict_boxes(predictions, proposals)
        refined = []
        for image, labels, boxes in zip(proposals, top_classes, candidates, strict=True):
            if image.has("gt_classes"):
                labels = image.gt_classes.where(image.gt_classes < self.num_classes, labels)
            boxes = boxes.unflatten(1, (-1, 4))
            labels = labels.clamp(max=boxes.shape[1] - 1)  # one box may serve all classes
            boxes = boxes.take_along_dim(labels[:, None, None], dim=1)[:, 0]
            # The loss check stops a diverged run, with a clearer message than that of `clip`.
            refined_boxes = Boxes(boxes.nan_to_num())
            refined_boxes.clip(image.image_size)
            refined.append(_as_proposals(image.image_size, refined_boxes))
        return refined


def _run_box_head(
    stage: StandardROIHeads, features: Features, proposals: list[Instances]
) -> Predictions:
    levels = [features[name] for name in stage.box_in_features]
    pooled = stage.box_pooler(levels, [image.proposal_boxes for image in proposals])
    return stage.box_predictor(stage.box_head(pooled))


def _as_proposals(size: tuple[int, int], boxes: Boxes) -> Instances:
    return Instances(
        size, proposal_boxes=boxes, objectness_logits=boxes.tensor.new_zeros(len(boxes))
    )
