"""The operator in standard PyTorch: the usual formulation, and one optimized for export."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def ms_deform_attn_reference(
    value: Tensor,  # (N, S, M, D)
    spatial_shapes: Sequence[Sequence[int]],  # L × (height, width)
    sampling_locations: Tensor,  # (N, Q, M, L, P, 2)
    attention_weights: Tensor,  # (N, Q, M, L, P)
) -> Tensor:  # (N, Q, M·D)
    """Sample each level with `grid_sample`, then sum. All three tensors must have one dtype."""
    batch, _, heads, _ = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in spatial_shapes], -1)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        F.grid_sample(level.unflatten(-1, tuple(shape)), grid, align_corners=False)
        for level, shape, grid in zip(maps, spatial_shapes, grids, strict=True)
    ]
    weights = attention_weights.transpose(1, 2).flatten(0, 1).flatten(2)  # (N·M, Q, L·P)
    output = (torch.cat(samples, -1) * weights[:, None]).sum(-1)  # (N·M, D, Q)
    return output.unflatten(0, (batch, heads)).permute(0, 3, 1, 2).flatten(2).contiguous()


def ms_deform_attn_traceable(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Compute the same with the queries last in memory, where runtimes sum several times faster."""
    batch, _, heads, _ = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in spatial_shapes], -1)
    # (L, N·M, P, Q, 2)
    grids = (2 * sampling_locations - 1).permute(3, 0, 2, 4, 1, 5).flatten(1, 2)
    weights = attention_weights.permute(3, 0, 2, 4, 1).flatten(1, 2).unsqueeze(2)
    sums = []
    for index, (level, shape) in enumerate(zip(maps, spatial_shapes, strict=True)):
        level = level.unflatten(-1, tuple(shape))
        samples = F.grid_sample(level, grids[index], align_corners=False)
        sums.append((samples * weights[index]).sum(2))
    output = sum(sums[1:], sums[0])  # (N·M, D, Q)
    return output.unflatten(0, (batch, heads)).flatten(1, 2).mT
