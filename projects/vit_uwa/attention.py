"""The ViT's self-attention, global or within windows."""

import torch.nn.functional as F
from torch import Tensor, nn

from .tokens import Grid


class SelfAttention(nn.Module):
    """Fused multi-head attention; with a ``window_size``, within square windows of that side.

    Unlike ViTDet, the published code pads *after* the linear layer and masks nothing, so the
    padding of a window contains zero keys, which get weight in the softmax.
    """

    def __init__(self, width: int, num_heads: int, window_size: int = 0) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.window_size = window_size
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        qkv = self.qkv(tokens)
        if not self.window_size:
            return self.proj(self.attend(qkv))
        windows = _to_windows(qkv.unflatten(1, grid), self.window_size)
        attended = self.attend(windows.flatten(0, 2).flatten(1, 2))
        return self.proj(_from_windows(attended.view(*windows.shape[:-1], -1), grid).flatten(1, 2))

    def attend(self, qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the attention output (B, N, C) for the concatenated ``qkv`` (B, N, 3C)."""
        q, k, v = qkv.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _to_windows(x: Tensor, side: int) -> Tensor:
    """Partition ``x`` (B, H, W, C) into padded windows (B, rows, columns, side, side, C)."""
    x = F.pad(x, (0, 0, 0, -x.shape[2] % side, 0, -x.shape[1] % side))
    return x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)


def _from_windows(windows: Tensor, grid: Grid) -> Tensor:
    return windows.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, : grid[0], : grid[1]]
