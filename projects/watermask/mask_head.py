"""WaterMask's mask head, and its loss (Eq. 7).

Shapes: B images, R boxes in total, C channels, M×M cells per pooled box (M = 14 in the paper).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY, BaseMaskRCNNHead
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.mask_head import mask_rcnn_inference
from detectron2.structures import Boxes, Instances
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn

from .boundary import (
    INFERENCE_WINDOW,
    THRESHOLD,
    TRAINING_WINDOW,
    find_training_boundary,
    merge_at_boundary,
    upsample_2x,
)
from .dsgat import DSGAT
from .refinement import RefinementStage
from .sampling import to_rois

LOSS_NAMES = "loss_mask", "loss_mask_middle", "loss_mask_fine"  # of M1, M2 and M3


class MaskLogits(NamedTuple):
    """The paper's M1, M2 and M3, in float32."""

    coarse: Tensor  # (R, 1, M, M)
    middle: Tensor  # (R, 1, 2M, 2M)
    fine: Tensor  # (R, 1, 4M, 4M)


@ROI_MASK_HEAD_REGISTRY.register()
class WaterMaskHead(BaseMaskRCNNHead):
    """Refines each box's mask in two stages, with detail from the pyramid's finest level.

    It needs that level as well as the pooled boxes. :class:`WaterMaskROIHeads` pass both. Any
    other RoI heads, such as ``CascadeROIHeads``, pass their levels if they have no mask pooler,
    and the head then pools the boxes itself, as PointRend's does.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        channels: int = 256,
        fine_stride: int = 4,
        patch_size: int = 3,
        num_neighbours: int = 11,
        num_heads: int = 1,
        stage_weights: Sequence[float] = (0.25, 0.65, 1.0),
        graph_attention: bool = True,
        fine_features: bool = True,
        boundary_merge: bool = True,
        boundary_loss: bool = True,
        predictor_std: float | None = None,
        fine_channels: int | None = None,
        boundary_threshold: float = THRESHOLD,
        training_window: int = TRAINING_WINDOW,
        inference_window: int = INFERENCE_WINDOW,
        pooler: ROIPooler | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            input_shape: the shape of a pooled box.
            num_classes: 1 for class-agnostic masks.
            channels: the head's width, which each stage halves.
            fine_stride: the stride of the finest level, in pixels.
            patch_size, num_neighbours, num_heads: see :class:`DSGAT`.
            stage_weights: the loss weights of the three predictions.
            graph_attention: false for the paper's "w/o DSGAT".
            fine_features: false for "w/o MFRM", interpreted as stages without the fine map.
            boundary_merge: false for "w/o BMS", interpreted as the finest prediction only.
            boundary_loss: false for "w/o BLL", interpreted as cross-entropy over the full box.
            predictor_std: the standard deviation of the predictors' initial weights. The published
                1.4 (``None``) gives an initial loss of tens to hundreds, and a slow start.
            fine_channels: the channels of the finest level and of the layers on it. By default the
                level has those of a pooled box, and the layers have ``channels``.
            boundary_threshold: a pixel is on the boundary if it differs by more than this from
                the mean of its window (the paper's μ).
            training_window, inference_window: the side of that window, for the BLL and the BMS.
            pooler: pools the boxes, under RoI heads whose ``mask_pooler`` is ``None``.
        """
        super().__init__(**kwargs)
        if any(side < 3 or side % 2 == 0 for side in (training_window, inference_window)):
            raise ValueError(
                "training_window and inference_window must be odd and at least 3, got "
                f"{training_window} and {inference_window}"
            )
        if not 0 <= boundary_threshold < 1:
            raise ValueError(f"boundary_threshold must be in [0, 1), got {boundary_threshold}")
        self.boundary_threshold = boundary_threshold
        self.training_window, self.inference_window = training_window, inference_window
        self.pooler = pooler
        self.num_classes = num_classes
        self.stage_weights = tuple(stage_weights)
        self.boundary_merge = boundary_merge
        self.boundary_loss = boundary_loss

        self.box_convs = _make_conv_pair(input_shape.channels, channels)
        fine_in_channels = fine_channels or input_shape.channels
        fine_width = fine_channels or channels
        self.fine_convs = _make_conv_pair(fine_in_channels, fine_width) if fine_features else None
        self.dsgat = (
            DSGAT(fine_width, patch_size, num_neighbours, num_heads)
            if fine_features and graph_attention
            else nn.Identity()
        )
        self.stages = nn.ModuleList(
            RefinementStage(width, num_classes, fine_width if fine_features else 0, fine_stride)
            for width in (channels, channels // 2)
        )
        self.fine_predictor = nn.Conv2d(channels // 4, 1, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                c2_msra_fill(module)
        if predictor_std is not None:
            for name, parameter in self.named_parameters():
                if name.endswith("predictor.weight"):
                    nn.init.normal_(parameter, std=predictor_std)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec | dict[str, ShapeSpec]
    ) -> dict[str, Any]:
        head = cfg.MODEL.ROI_MASK_HEAD
        arguments = {
            **super().from_config(cfg, input_shape),
            **{key.lower(): value for key, value in cfg.MODEL.WATERMASK.items()},
            "input_shape": input_shape,
            "num_classes": 1 if head.CLS_AGNOSTIC_MASK else cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "channels": head.CONV_DIM,
        }
        if isinstance(input_shape, dict):  # the levels, since POOLER_TYPE is empty
            levels = list(input_shape.values())
            scales = [1 / level.stride for level in levels]
            size, sampling_ratio = head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO
            arguments |= {
                "input_shape": ShapeSpec(channels=levels[0].channels),
                "fine_stride": levels[0].stride,
                "pooler": ROIPooler(size, scales, sampling_ratio, "ROIAlignV2"),
            }
        return arguments

    def forward(self, *inputs: Any) -> dict[str, Tensor] | list[Instances]:
        """Return the losses in training, or else the instances with ``pred_masks`` (R, 1, 4M, 4M).

        Args:
            inputs: the pooled boxes (R, C, M, M) and the finest level (B, C, H, W), or else a dict
                of the levels, finest first. Then each image's foreground proposals or detections.
        """
        x, finest, instances = inputs if len(inputs) == 3 else self._pool_boxes(*inputs)
        if self.training:
            return self._compute_proposal_losses(x, finest, instances)
        mask_rcnn_inference(self._predict_masks(x, finest, instances), instances)
        return instances

    def layers(self, x: Tensor, finest: Tensor, boxes: list[Boxes], labels: Tensor) -> MaskLogits:
        """Predict the mask of class ``labels`` (R) in each of ``boxes``."""
        return self.refine(x, finest, to_rois(boxes), labels)

    def refine(self, x: Tensor, finest: Tensor, rois: Tensor, labels: Tensor) -> MaskLogits:
        """Predict the masks of ``rois`` (R, 5), each an image index followed by a box."""
        fine_map = None if self.fine_convs is None else self.dsgat(self.fine_convs(finest))
        if self.num_classes == 1:
            labels = torch.zeros_like(labels)

        x, coarse = self.stages[0](self.box_convs(x), fine_map, rois, labels)
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        x, middle = self.stages[1](x, fine_map, rois, labels)
        return MaskLogits(coarse.float(), middle.float(), upsample_2x(self.fine_predictor(x)))

    def compute_loss_terms(self, logits: MaskLogits, proposals: list[Instances]) -> Tensor:
        """Return the unweighted loss of each of the three predictions."""
        return self.compare_masks(logits, _make_stage_targets(logits, proposals))

    def compare_masks(
        self, logits: MaskLogits, targets: Sequence[Tensor], is_valid: Tensor | None = None
    ) -> Tensor:
        """Return the three loss terms for ``targets``, over the boxes where ``is_valid`` (R)."""
        valid = logits.fine.new_ones(()) if is_valid is None else is_valid.view(-1, 1, 1, 1)
        pixel_weights = [valid] * 3
        if self.boundary_loss:
            pixel_weights[2] = valid * find_training_boundary(
                logits.middle, targets[1], self.training_window, self.boundary_threshold
            )
        return torch.stack(list(map(_compute_mean_entropy, logits, targets, pixel_weights)))

    def compute_losses(
        self, logits: MaskLogits, targets: Sequence[Tensor], is_valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted losses by name, which a trainer logs and sums. Override to add one.

        The arguments are those of :meth:`compare_masks`.
        """
        terms = self.compare_masks(logits, targets, is_valid)
        stages = zip(LOSS_NAMES, self.stage_weights, terms, strict=True)
        return {name: self.loss_weight * weight * term for name, weight, term in stages}

    def merge_logits(self, logits: MaskLogits) -> Tensor:
        """Return the final logits (R, 1, 4M, 4M)."""
        if not self.boundary_merge:
            return logits.fine
        return merge_at_boundary(
            logits.middle, logits.fine, self.inference_window, self.boundary_threshold
        )

    def _pool_boxes(
        self, features: dict[str, Tensor], instances: list[Instances]
    ) -> tuple[Tensor, Tensor, list[Instances]]:
        if self.pooler is None or not isinstance(features, dict):
            raise TypeError(
                "WaterMaskHead needs the finest level, which these RoI heads do not pass. Move "
                "their mask_pooler to the head's pooler and set it to None. In a yacs config, set "
                "MODEL.ROI_MASK_HEAD.POOLER_TYPE to ''"
            )
        levels = list(features.values())
        boxes = [image.proposal_boxes if self.training else image.pred_boxes for image in instances]
        return self.pooler(levels, boxes), levels[0], instances

    def _compute_proposal_losses(
        self, x: Tensor, finest: Tensor, proposals: list[Instances]
    ) -> dict[str, Tensor]:
        if len(x) == 0:
            # DistributedDataParallel needs every parameter's gradient, and every loss's name.
            zero = 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
            sides = (scale * x.shape[-1] for scale in (1, 2, 4))
            logits = MaskLogits(*(zero.new_zeros(0, 1, side, side) for side in sides))
            return dict.fromkeys(self.compute_losses(logits, [stage > 0 for stage in logits]), zero)
        boxes = [image.proposal_boxes for image in proposals]
        labels = torch.cat([image.gt_classes for image in proposals])
        logits = self.layers(x, finest, boxes, labels)
        return self.compute_losses(logits, _make_stage_targets(logits, proposals))

    def _predict_masks(self, x: Tensor, finest: Tensor, detections: list[Instances]) -> Tensor:
        if len(x) == 0:
            return torch.empty(0, 1, 4 * x.shape[2], 4 * x.shape[3], device=x.device)
        boxes = [image.pred_boxes for image in detections]
        labels = torch.cat([image.pred_classes for image in detections])
        return self.merge_logits(self.layers(x, finest, boxes, labels))


def make_mask_targets(proposals: list[Instances], size: int) -> Tensor:
    """Return each proposal's ground-truth mask inside its box: (R, 1, size, size), boolean."""
    targets = [
        image.gt_masks.crop_and_resize(image.proposal_boxes.tensor, size)
        for image in proposals
        if len(image)
    ]
    return torch.cat(targets).unsqueeze(1)


def _make_stage_targets(logits: MaskLogits, proposals: list[Instances]) -> list[Tensor]:
    return [make_mask_targets(proposals, stage.shape[-1]) for stage in logits]


def _compute_mean_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")
    return (losses * weights).sum() / weights.expand_as(losses).sum().clamp(min=1)


def _make_conv_pair(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )
