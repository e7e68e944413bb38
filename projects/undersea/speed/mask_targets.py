"""Mask targets without a copy of the full mask for every proposal."""

from typing import Any, Self

import torch
from detectron2.structures import BitMasks, Instances
from torch import Tensor, nn
from torchvision.ops import roi_align

from .roi_align import compute_bin_weights


class SharedMasks:
    """``BitMasks`` that are indexed by reference.

    Detectron2 copies a full-size mask for each of an image's 512 sampled proposals.
    """

    def __init__(self, masks: Tensor, index: Tensor) -> None:
        self.masks = masks  # (objects, H, W), boolean
        self.index = index  # (proposals,)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, item: Tensor | slice) -> Self:
        return type(self)(self.masks, self.index[item])

    @property
    def tensor(self) -> Tensor:
        return self.masks[self.index]

    def crop_and_resize(self, boxes: Tensor, size: int) -> Tensor:
        if not boxes.is_cpu:
            rois = torch.cat([self.index[:, None], boxes], dim=1)
            return roi_align(self.masks[:, None].float(), rois, size, aligned=True)[:, 0] >= 0.5

        targets = torch.empty(len(boxes), size, size, dtype=torch.bool)
        for object_index in self.index.unique().tolist():
            mask, selected = self.masks[object_index], self.index == object_index
            x1, y1, x2, y2 = boxes[selected].T
            rows, row_weights = _make_pooling_matrix(y1, y2, mask.shape[0], size)
            columns, column_weights = _make_pooling_matrix(x1, x2, mask.shape[1], size)
            with torch.autocast("cpu", enabled=False):
                means = row_weights @ mask[rows, columns].float() @ column_weights.mT
            targets[selected] = means >= 0.5
        return targets


def share_masks(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert the targets' bitmaps to :class:`SharedMasks`, as a pre-hook of RoI heads."""
    if len(inputs) < 4 or inputs[3] is None:
        return inputs
    return (*inputs[:3], [_to_shared_masks(targets) for targets in inputs[3]])


def _to_shared_masks(targets: Instances) -> Instances:
    fields = dict(targets.get_fields())
    if isinstance(masks := fields.get("gt_masks"), BitMasks):
        index = torch.arange(len(masks), device=masks.device)
        fields["gt_masks"] = SharedMasks(masks.tensor, index)
    return Instances(targets.image_size, **fields)


def _make_pooling_matrix(
    start: Tensor, end: Tensor, length: int, size: int
) -> tuple[slice, Tensor]:
    """Return the pixels that R boxes read on one axis, and each bin's weights (R, M, pixels)."""
    first, weights = compute_bin_weights(start, end, torch.tensor([length]), size)
    low, taps = int(first.min()), weights.shape[2]
    span = int(first.max()) + taps - low
    pixels = (first - low)[..., None] + torch.arange(taps)
    dense = weights.new_zeros(*first.shape, span).scatter_(2, pixels, weights)
    return slice(low, low + span), dense[..., : length - low]
