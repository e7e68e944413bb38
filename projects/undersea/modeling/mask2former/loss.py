"""Mask2Former's loss: each class in an image is matched to one query, which learns its mask.

Shapes: B images, Q queries, K classes, T classes present, N masks, P points.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...labels.label_maps import IGNORE
from ..losses import average_across_processes

_CLASS_WEIGHT, _MASK_WEIGHT, _DICE_WEIGHT = 2, 5, 5
_NO_OBJECT_WEIGHT = 0.1
_OVERSAMPLING, _UNCERTAIN_FRACTION = 3, 0.75


class Prediction(NamedTuple):
    classes: Tensor  # (B, Q, K + 1) logits; the last is for no object
    masks: Tensor  # (B, Q, H, W) logits


def compute_set_losses(
    predictions: Sequence[Prediction], label_maps: Tensor, num_points: int
) -> dict[str, Tensor]:
    """Return the class, mask and Dice losses, each summed over ``predictions``."""
    labels = [present[present != IGNORE] for present in map(torch.unique, label_maps)]
    pairs = zip(label_maps, labels, strict=True)
    masks = [(label_map == present[:, None, None]).float() for label_map, present in pairs]
    mask_count = average_across_processes(label_maps.new_tensor(sum(map(len, labels))))
    terms = [_compute_losses(layer, labels, masks, num_points, mask_count) for layer in predictions]
    return dict(zip(("loss_cls", "loss_mask", "loss_dice"), torch.stack(terms).sum(0), strict=True))


def _compute_losses(
    prediction: Prediction,
    labels: list[Tensor],
    masks: list[Tensor],
    num_points: int,
    mask_count: Tensor,
) -> Tensor:
    no_object = prediction.classes.shape[2] - 1
    classes = labels[0].new_full(prediction.classes.shape[:2], no_object)
    matched = []
    for image, (logits, mask_logits) in enumerate(zip(*prediction, strict=True)):
        queries, targets = _match_queries(
            logits, mask_logits, labels[image], masks[image], num_points
        )
        classes[image, queries] = labels[image][targets]
        matched.append((mask_logits[queries], masks[image][targets]))

    weights = F.pad(prediction.classes.new_ones(no_object), (0, 1), value=_NO_OBJECT_WEIGHT)
    class_loss = F.cross_entropy(prediction.classes.mT, classes, weights)

    logits, gt_masks = map(torch.cat, zip(*matched, strict=True))
    points = _select_points(logits, num_points)
    logits, gt_masks = _sample_masks(logits, points), _sample_masks(gt_masks, points)
    entropy = F.binary_cross_entropy_with_logits(logits, gt_masks, reduction="none").mean(1)
    dice = _compute_dice_loss(
        (logits.sigmoid() * gt_masks).sum(1), logits.sigmoid().sum(1) + gt_masks.sum(1)
    )
    return torch.stack(
        [
            _CLASS_WEIGHT * class_loss,
            _MASK_WEIGHT * entropy.sum() / mask_count,
            _DICE_WEIGHT * dice.sum() / mask_count,
        ]
    )


@torch.no_grad()
def _match_queries(
    classes: Tensor, masks: Tensor, labels: Tensor, gt_masks: Tensor, num_points: int
) -> tuple[list[int], list[int]]:
    """Return the minimum-cost matching of one image's queries to its T targets."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only training needs it

    points = torch.rand(1, num_points, 2, device=masks.device)
    logits = _sample_masks(masks, points.expand(len(masks), -1, -1))
    gt_masks = _sample_masks(gt_masks, points.expand(len(gt_masks), -1, -1))
    entropy = F.softplus(-logits) @ gt_masks.T + F.softplus(logits) @ (1 - gt_masks).T
    entropy /= num_points
    dice = _compute_dice_loss(
        logits.sigmoid() @ gt_masks.T, logits.sigmoid().sum(1, keepdim=True) + gt_masks.sum(1)
    )
    costs = (
        _MASK_WEIGHT * entropy + _DICE_WEIGHT * dice - _CLASS_WEIGHT * classes.softmax(1)[:, labels]
    )
    # The loss check stops a diverged run, with a clearer message than SciPy's.
    queries, targets = linear_sum_assignment(costs.nan_to_num().cpu())
    return queries.tolist(), targets.tolist()


@torch.no_grad()
def _select_points(logits: Tensor, num_points: int) -> Tensor:
    """Return points (N, P, 2): most where each mask is most uncertain, and the rest at random."""
    return _import_point_rend().get_uncertain_point_coords_with_randomness(
        logits[:, None], lambda x: -x.abs(), num_points, _OVERSAMPLING, _UNCERTAIN_FRACTION
    )


def _sample_masks(masks: Tensor, points: Tensor) -> Tensor:
    """Return (N, P): ``masks`` (N, H, W) at ``points`` (N, P, 2), which run from 0 to 1."""
    return _import_point_rend().point_sample(masks[:, None], points, align_corners=False)[:, 0]


def _import_point_rend() -> ModuleType:
    # Importing PointRend registers its heads, which only training this model should cause.
    return import_module("detectron2.projects.point_rend.point_features")


def _compute_dice_loss(intersection: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * intersection + 1) / (total + 1)
