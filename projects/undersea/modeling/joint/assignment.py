"""The dynamic assignment of cells to objects, as in RTMDet (Lyu et al., 2022).

Shapes: B images, M objects per image with padding, K cells, C classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..losses import compute_iou, quality_focal_loss
from ..padding import NONE, gather_rows

_CANDIDATES = 13  # an object's number of cells is the sum of this many of its highest IoUs
_RADIUS = 3  # in strides: beyond this distance from a centre, the cost rises tenfold per stride
_IOU_WEIGHT = 3


class CellPredictions(NamedTuple):
    logits: Tensor  # (B, K, C)
    boxes: Tensor  # (B, K, 4)
    centres: Tensor  # (K, 2), in pixels
    strides: Tensor  # (K,)


class Matches(NamedTuple):
    """Each is (B, K). ``objects`` and ``ious`` are meaningless where ``is_matched`` is false."""

    is_matched: Tensor
    objects: Tensor
    ious: Tensor


@torch.no_grad()
def assign_cells(cells: CellPredictions, boxes: Tensor, classes: Tensor) -> Matches:
    """Match objects, as ``boxes`` (B, M, 4) and ``classes`` (B, M), to their best cells."""
    top_left, bottom_right = boxes[:, :, None].chunk(2, dim=-1)
    offsets = (cells.centres - (top_left + bottom_right) / 2).abs()  # (B, M, K, 2)
    # An object that is narrower than a cell may contain no centre, so it gets the nearest ones.
    radii = ((bottom_right - top_left) / 2).clamp(min=0.75 * cells.strides.min())
    is_near = (offsets < radii).all(-1) & (classes != NONE)[..., None]

    ious = compute_iou(boxes[:, :, None], cells.boxes[:, None]) * is_near
    distances = (torch.hypot(*offsets.unbind(-1)) / cells.strides).clamp(max=_RADIUS + 6)
    costs = (
        quality_focal_loss(gather_rows(cells.logits.mT, classes.clamp(min=0)), ious)
        - _IOU_WEIGHT * (ious + 1e-7).log()
        + 10 ** (distances - _RADIUS)
    ).masked_fill(~is_near, torch.inf)

    count = min(_CANDIDATES, len(cells.centres))
    quotas = ious.topk(count).values.sum(-1, keepdim=True).floor().clamp(min=1)
    top_costs, candidates = costs.topk(count, largest=False)
    top_costs = top_costs.masked_fill(torch.arange(count, device=boxes.device) >= quotas, torch.inf)
    # A cell that several objects select is assigned to the one with the lowest cost.
    min_costs, objects = torch.full_like(costs, torch.inf).scatter_(2, candidates, top_costs).min(1)
    return Matches(min_costs.isfinite(), objects, ious.gather(1, objects[:, None])[:, 0])
