"""BEiT as the backbone's ViT: a class token, and relative positions instead of absolute ones."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers.pos_embed_rel import gen_relative_position_index
from torch import Tensor, nn

from .attention import SelfAttention
from .tokens import Grid
from .vit import STRIDE, ViT

_CLASS_TOKEN_ROWS = 3  # in a bias table: class token to patch, patch to class token, and to itself


class BiasedAttention(SelfAttention):
    """Global attention with a learned bias for each offset on a grid of ``side``×``side``."""

    def __init__(self, width: int, num_heads: int, side: int) -> None:
        super().__init__(width, num_heads)
        self.qkv.register_parameter("bias", None)  # keys have none
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        rows = (2 * side - 1) ** 2 + _CLASS_TOKEN_ROWS
        self.relative_position_bias_table = nn.Parameter(torch.zeros(rows, num_heads))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        qkv = F.linear(tokens, self.qkv.weight, bias)
        indices = get_table_indices(grid, tokens.device)
        position_bias = self.relative_position_bias_table.T[:, indices]
        return self.proj(self.attend(qkv, position_bias[None].to(qkv.dtype)))


class BEiT(ViT):
    """Takes only squares of ``image_size`` pixels. See :class:`ViT` for the other arguments."""

    num_class_tokens = 1
    initial_gate = 1e-6

    def __init__(self, image_size: int, **options: Any) -> None:
        self.image_size = self.size_divisibility = image_size
        super().__init__(pretrained_grid=None, layer_scale=1e-6, **options)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width), not options.get("frozen"))

    def make_attention(self, num_heads: int, window_size: int) -> nn.Module:
        return BiasedAttention(self.width, num_heads, self.image_size // STRIDE)

    def embed(self, images: Tensor, high_frequencies: Tensor | None, grid: Grid) -> Tensor:
        if images.shape[2:] != (self.image_size,) * 2:
            raise ValueError(
                f"BEiT needs square images of image_size={self.image_size}, got {images.shape}"
            )
        tokens = super().embed(images, high_frequencies, grid)
        return torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], dim=1)

    def convert_timm_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        side, state = self.image_size // STRIDE, {}
        for key, value in weights.items():
            key = key.replace("gamma_1", "ls1.gamma").replace("gamma_2", "ls2.gamma")
            if not key.endswith("relative_position_index"):
                state[key] = resize_table(value, side) if key.endswith("bias_table") else value
        return super().convert_timm_weights(state)


@lru_cache(maxsize=1)  # 79 MB at 896 pixels, and the same for every block
def get_table_indices(grid: Grid, device: torch.device) -> Tensor:
    """Return the row index in the bias table for each pair of query and key."""
    with torch.inference_mode(False):
        return gen_relative_position_index(grid, class_token=True).to(device)


def resize_table(table: Tensor, side: int) -> Tensor:
    """Resample a bias table for a grid of ``side``, moving distant offsets more than near ones."""
    # SciPy is slow to import, and this runs once.
    from scipy.interpolate import CubicSpline
    from scipy.optimize import minimize_scalar

    max_offset = math.isqrt(len(table) - _CLASS_TOKEN_ROWS) // 2
    if max_offset == side - 1:
        return table

    def compute_offsets(ratio: float) -> np.ndarray:
        return np.cumsum(ratio ** np.arange(max_offset))

    # The source offsets are spaced in a geometric series that ends at the edge of the new table.
    fit = minimize_scalar(
        lambda q: abs(compute_offsets(q)[-1] - (side - 1)),
        bounds=(1.01, 1.5),
        options={"xatol": 1e-9},
    )
    source = np.concatenate([-compute_offsets(fit.x)[::-1], [0], compute_offsets(fit.x)])
    target = np.arange(1 - side, side)
    values = table[:-_CLASS_TOKEN_ROWS].double().unflatten(0, (len(source), len(source))).numpy()
    for axis in (0, 1):
        values = CubicSpline(source, values, axis=axis)(target.clip(source[0], source[-1]))
    return torch.cat([torch.from_numpy(values).flatten(0, 1).to(table), table[-_CLASS_TOKEN_ROWS:]])
