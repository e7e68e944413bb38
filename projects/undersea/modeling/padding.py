"""Padding of a batch's images and objects to common shapes, and selection from padded tensors.

Shapes: B images of H×W pixels, N candidates per image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NONE = -1  # the class of a padding object
SIZE_MULTIPLE = 32  # of a padded image's sides: the coarsest stride of a backbone


class Samples(NamedTuple):
    """Each is (B, count). Foreground rows come first, and padding last."""

    indices: Tensor
    is_foreground: Tensor
    is_valid: Tensor


def pad_images(images: Sequence[Tensor], pin_memory: bool = False) -> tuple[Tensor, Tensor]:
    """Return ``images`` (3, h, w) as (B, H, W, 3) on their device, and their sizes (B, 2)."""
    sizes = torch.tensor([image.shape[1:] for image in images])
    height, width = (-(-sizes.amax(0) // SIZE_MULTIPLE) * SIZE_MULTIPLE).tolist()
    pin_memory &= images[0].is_cpu  # DistributedDataParallel has already moved them to the GPU
    padded = images[0].new_empty(len(images), height, width, 3, pin_memory=pin_memory)
    for image, destination in zip(images, padded, strict=True):
        rows, columns = image.shape[1:]
        destination[:rows, :columns] = image.permute(1, 2, 0)
        destination[rows:] = destination[:rows, columns:] = 0
    return padded, sizes


def pad_objects(values: Sequence[Tensor], padding: int, row_count: int = 1) -> Tensor:
    """Stack each image's ``values``, padded to the longest and to at least ``row_count`` rows."""
    shape = len(values), max(row_count, *map(len, values)), *values[0].shape[1:]
    padded = values[0].new_full(shape, padding)
    for rows, destination in zip(values, padded, strict=True):
        destination[: len(rows)] = rows
    return padded


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy ``tensor`` to ``device``, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return (B, R, D): the rows of ``values`` (B, N, D) that ``indices`` (B, R) select."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def sample_candidates(
    is_foreground: Tensor, is_background: Tensor, count: int, foreground_fraction: float
) -> Samples:
    """Sample as Detectron2's ``subsample_labels``: foreground up to its fraction, then background.

    Args:
        is_foreground, is_background: (B, N), never both true.
    """
    noise = torch.rand(is_foreground.shape, device=is_foreground.device)
    quota = min(int(count * foreground_fraction), noise.shape[1])
    ranks, indices = noise.where(is_foreground, -1).topk(quota)
    is_chosen = torch.zeros_like(is_foreground).scatter_(1, indices, ranks >= 0)
    priorities = noise.where(is_background, -1).masked_fill_(is_chosen, 2)
    priorities, indices = priorities.topk(min(count, noise.shape[1]))
    return Samples(indices, priorities > 1, priorities >= 0)
