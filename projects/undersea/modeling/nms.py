"""Non-maximum suppression with static shapes, which never synchronizes with the host.

Shapes: B images, G groups (classes or pyramid levels), N boxes per group, K selected boxes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .losses import compute_iou

_ITERATIONS = 24  # a longer chain of suppressions makes a selection inexact
MAX_GROUP_SIZE = 2048  # boxes of a group that enter NMS
_MAX_PAIRS = 1 << 25  # per image, which limits the group size if there are many groups


class Selection(NamedTuple):
    indices: Tensor  # (B, K), into the G·N boxes, by descending score
    is_valid: Tensor  # (B, K), false for padding, which comes last
    is_exact: Tensor  # (B,), whether greedy NMS without a capacity selects the same boxes


def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    min_score: float,
    limit: int,
    capacity: int | None = None,
    iterations: int = _ITERATIONS,
) -> Selection:
    """Apply NMS within each group, and keep the ``limit`` highest scores above ``min_score``.

    Args:
        boxes, scores: (B, G, N, 4) and (B, G, N).
        capacity: the maximum K, if it is lower than ``limit``.
    """
    group_count, box_count = scores.shape[1:]
    size = min(box_count, MAX_GROUP_SIZE, math.isqrt(_MAX_PAIRS // group_count))
    scores, order = _sort_scores(scores.where(scores > min_score, -torch.inf))
    scores, best_dropped, order = (
        scores[..., :size],
        scores[..., size : size + 1],
        order[..., :size],
    )
    boxes = boxes.gather(2, order[..., None].expand(-1, -1, -1, 4))
    keep, has_changed = _suppress_boxes(boxes, scores > -torch.inf, iou_threshold, iterations)
    kept_scores, ranks = _sort_scores(scores.where(keep, -torch.inf).flatten(1))

    # A box depends only on those with higher scores. So the result is exact if it is complete
    # above every box that was dropped or has not converged.
    count = min(limit, capacity or limit, group_count * size)
    undecided = [scores.where(has_changed, -torch.inf).flatten(1), best_dropped.flatten(1)]
    undecided.append(kept_scores[:, count : min(count + 1, limit)])
    best_undecided = torch.cat(undecided, dim=1).amax(1)
    is_exact = best_undecided == -torch.inf
    if count == limit:
        is_exact |= best_undecided < kept_scores[:, count - 1]

    ranks = ranks[:, :count]
    indices = ranks // size * box_count + order.flatten(1).gather(1, ranks)
    return Selection(indices, kept_scores[:, :count] > -torch.inf, is_exact)


def _suppress_boxes(
    boxes: Tensor, is_valid: Tensor, iou_threshold: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """Iterate Cluster-NMS (Zheng et al., 2020), whose fixed point is greedy NMS, on sorted boxes.

    Returns which boxes are kept, and which of them the last iteration changed.
    """
    overlaps = compute_iou(boxes[..., None, :], boxes[..., None, :, :]) > iou_threshold
    dtype = torch.float16 if boxes.is_cuda else torch.float32  # a rounded count stays positive
    suppresses = overlaps.flatten(0, 1).triu_(1).to(dtype)
    keep = previous = candidates = is_valid.flatten(0, 1)[:, None].to(dtype)
    with torch.autocast(boxes.device.type, enabled=False):
        for _ in range(iterations):
            previous, keep = keep, torch.baddbmm(candidates, keep, suppresses, alpha=-1).relu_()
    return (keep > 0).view_as(is_valid), (keep != previous).view_as(is_valid)


def _sort_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
    return scores.sort(dim=-1, descending=True, stable=True)  # ties as in torchvision's NMS
