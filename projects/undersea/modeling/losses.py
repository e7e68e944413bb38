"""Losses and box operations that several heads use. None synchronizes with the host."""

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from ..labels.label_maps import IGNORE

_EPSILON = 1e-7


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the unreduced focal loss for targets from 0 to 1 (Li et al., NeurIPS 2020)."""
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (targets - logits.sigmoid()).square()


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the GIoU loss (Rezatofighi et al., 2019) of broadcastable (..., 4) boxes."""
    intersection, union = _compute_overlap(boxes, targets)
    hull = _compute_area(
        torch.minimum(boxes[..., :2], targets[..., :2]).movedim(-1, 0),
        torch.maximum(boxes[..., 2:], targets[..., 2:]).movedim(-1, 0),
    )
    return 1 - intersection / (union + _EPSILON) + (hull - union) / (hull + _EPSILON)


def dice_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the batch's Dice loss at the logits' stride, averaged over the classes present."""
    labels = F.interpolate(targets[:, None].float(), logits.shape[2:], mode="nearest-exact")
    one_hot = labels == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    probabilities = logits.float().softmax(1) * (labels != IGNORE)
    intersection = (probabilities * one_hot).sum((0, 2, 3))
    total = (probabilities + one_hot).sum((0, 2, 3))
    is_present = one_hot.any((0, 2, 3))
    losses = 1 - 2 * intersection / total.clamp(min=1)
    return (losses * is_present).sum() / is_present.sum().clamp(min=1)


def average_across_processes(normaliser: Tensor) -> Tensor:
    """Return the mean of a loss normaliser over all processes, clamped to at least 1."""
    normaliser = normaliser / comm.get_world_size()
    if comm.get_world_size() > 1:
        torch.distributed.all_reduce(normaliser)
    return normaliser.clamp(min=1)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of two broadcastable (..., 4) tensors of boxes."""
    intersection, union = _compute_overlap(first, second)
    return intersection / (union + _EPSILON)


def to_bounds(sizes: Tensor) -> Tensor:
    """Return (B, 1, 4): the upper limits of box coordinates in images of ``sizes`` (B, 2)."""
    return sizes.flip(1).repeat(1, 2)[:, None].float()


def clip_boxes(boxes: Tensor, bounds: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(bounds)


def has_area(boxes: Tensor, min_side: float = 0) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) > min_side


def _compute_overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas of the intersection and of the union."""
    # With the coordinates first, the broadcast operations run over contiguous rows.
    first, second = (
        boxes[(None,) * (max(first.ndim, second.ndim) - boxes.ndim)].movedim(-1, 0).contiguous()
        for boxes in (first, second)
    )
    # In place, which halves the peak memory of the tens of millions of pairs in NMS.
    sides = first[2:].minimum(second[2:]).sub_(first[:2].maximum(second[:2])).clamp_(min=0)
    intersection = torch.mul(*sides.unbind())
    del sides
    areas = [_compute_area(boxes[:2], boxes[2:]) for boxes in (first, second)]
    return intersection, areas[0] + areas[1] - intersection


def _compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind()
    return width * height
