"""Conversion between maps (B, C, H, W) and tokens (B, H·W, C), copy-free if channels-last."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int]  # height and width


def to_tokens(*maps: Tensor) -> Tensor:
    """Flatten each of ``maps`` in row-major order, and concatenate them."""
    tokens = [feature_map.flatten(2).mT for feature_map in maps]
    return tokens[0] if len(tokens) == 1 else torch.cat(tokens, dim=1)


def to_map(tokens: Tensor, grid: Grid) -> Tensor:
    return tokens.contiguous().unflatten(1, grid).permute(0, 3, 1, 2)


def resize_tokens(tokens: Tensor, grid: Grid, new_grid: Grid) -> Tensor:
    return to_tokens(F.interpolate(to_map(tokens, grid), new_grid, mode="bilinear"))


def to_maps(tokens: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
    levels = tokens.split([height * width for height, width in grids], dim=1)
    return [to_map(level, grid) for level, grid in zip(levels, grids, strict=True)]
