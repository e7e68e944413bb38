"""Adaptive training sample selection (ATSS): the assignment of anchors to objects.

Shapes: A anchors in all levels, G objects.
"""

from collections.abc import Sequence

import torch
from detectron2.structures import Boxes, pairwise_iou
from torch import Tensor

from ..rpn import is_within_image

BACKGROUND, IGNORED = -1, -2

_CANDIDATES = 9  # for each object, from each level


def assign_anchors(anchors: Sequence[Boxes], objects: Boxes, image_size: tuple[int, int]) -> Tensor:
    """Return (A,): the index of each anchor's object, :data:`BACKGROUND` or :data:`IGNORED`."""
    boxes = Boxes.cat(list(anchors))
    centres = boxes.get_centers()
    valid = is_within_image(centres, image_size)
    matches = torch.where(valid, BACKGROUND, IGNORED)
    if len(objects) == 0:
        return matches

    distances = (centres[:, None] - objects.get_centers()).square().sum(-1).sqrt()  # (A, G)
    nearest = []
    for level in torch.arange(len(boxes), device=boxes.device).split([*map(len, anchors)]):
        level = level[valid[level]]
        nearest.append(level[distances[level].topk(min(_CANDIDATES, len(level)), 0, False).indices])
    candidates = torch.cat(nearest)

    # Each object's threshold is the mean plus the standard deviation of its candidates' IoUs.
    ious = pairwise_iou(boxes, objects)
    candidate_ious = ious.gather(0, candidates)
    inside = compute_side_distances(centres[candidates], objects.tensor).amin(-1) > 0.01
    positive = inside & (candidate_ious >= candidate_ious.mean(0) + candidate_ious.std(0))

    positive_ious = candidate_ious.where(positive, -1)
    best_ious, indices = torch.full_like(ious, -1).scatter_(0, candidates, positive_ious).max(1)
    return indices.where(best_ious >= 0, matches)


def compute_side_distances(points: Tensor, boxes: Tensor) -> Tensor:
    """Return (..., 4): the distances from ``points`` to the left, top, right and bottom sides."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)
