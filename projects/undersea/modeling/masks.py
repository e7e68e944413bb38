"""Pasting of the low-resolution masks that heads predict, computed only inside their boxes."""

from collections.abc import Iterator

import numpy as np
import torch
from detectron2.layers.mask_ops import _do_paste_mask
from detectron2.structures import Instances
from torch import Tensor

from ..geometry import LocalMask, Window
from ..geometry.duplicates import Candidate, DuplicateFilter

_BLOCK_PIXELS = 1 << 26


def iterate_local_masks(instances: Instances) -> Iterator[LocalMask]:
    """Yield each of ``pred_masks``, which are (R, 1, M, M) probabilities or already pasted."""
    masks = instances.pred_masks.detach().cpu()
    if masks.ndim == 3:
        return map(LocalMask.from_pixels, masks.bool().numpy())
    pairs = zip(masks[:, 0].float().numpy(), instances.pred_boxes.tensor.tolist(), strict=True)
    return (LocalMask.from_probabilities(mask, box, *instances.image_size) for mask, box in pairs)


def remove_duplicate_instances(
    instances: Instances, duplicate_filter: DuplicateFilter
) -> Instances:
    """Return the instances that a survey would count: distinct, and with a non-empty mask."""
    if instances.has("pred_masks"):
        masks = list(iterate_local_masks(instances))
    else:
        boxes = instances.pred_boxes.tensor.tolist()
        masks = [LocalMask.from_window(Window.from_box(box)) for box in boxes]
    labels, scores = instances.pred_classes.tolist(), instances.scores.tolist()
    nonempty = [index for index, mask in enumerate(masks) if mask.area]
    distinct = duplicate_filter.select_distinct(
        [Candidate(labels[index], scores[index], masks[index]) for index in nonempty]
    )
    indices = instances.pred_classes.new_tensor([nonempty[index] for index, _ in distinct])
    filtered = instances[indices]
    filtered.scores = instances.scores.new_tensor([score for _, score in distinct])
    return filtered


def paste_masks(instances: Instances) -> Tensor:
    """Return the (R, H, W) masks that Detectron2's ``paste_masks_in_image`` gives."""
    probabilities, size = instances.pred_masks, instances.image_size
    if torch.jit.is_tracing():  # which would record NumPy's results, or a loop's, as constants
        boxes, (height, width) = instances.pred_boxes.tensor, map(int, size)
        pasted, _ = _do_paste_mask(probabilities.float(), boxes, height, width, skip_empty=False)
        return pasted >= 0.5
    if not probabilities.is_cpu:  # on a GPU, one batched product is faster than per-mask kernels
        return paste_masks_by_matmul(probabilities[:, 0].float(), instances.pred_boxes.tensor, size)
    # NumPy allocates zero pages lazily, and most of each mask is never written.
    masks = np.zeros((len(instances), *size), bool)
    for mask, local_mask in zip(masks, iterate_local_masks(instances), strict=True):
        mask[local_mask.window.to_slices()] = local_mask.pixels
    return torch.from_numpy(masks)


def paste_masks_by_matmul(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Paste ``masks`` (R, M, M) by separable bilinear resizing, as two matrix products."""
    pasted = masks.new_empty(len(masks), *size, dtype=torch.bool)
    block_size = max(_BLOCK_PIXELS // (size[0] * size[1]), 1)
    blocks = [tensor.split(block_size) for tensor in (masks, boxes, pasted)]
    for block_masks, block_boxes, out in zip(*blocks, strict=True):
        rows = _make_resize_matrix(block_boxes[:, 1::2], size[0], block_masks.shape[1])
        columns = _make_resize_matrix(block_boxes[:, ::2], size[1], block_masks.shape[2])
        with torch.autocast(masks.device.type, enabled=False):
            torch.ge(rows @ block_masks @ columns.mT, 0.5, out=out)
    return pasted


def _make_resize_matrix(ends: Tensor, length: int, cells: int) -> Tensor:
    """Return (R, length, cells): each pixel's bilinear weights on the cells within ``ends``."""
    pixels, centres = (torch.arange(0.5, count, device=ends.device) for count in (length, cells))
    positions = (pixels - ends[:, :1]) * (cells / ends.diff())
    return (1 - (positions[..., None] - centres).abs_()).relu_()
