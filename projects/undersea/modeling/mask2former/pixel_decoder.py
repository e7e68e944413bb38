"""Mask2Former's pixel decoder, and the layers that its transformer decoder also uses."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from vit_uwa.deformable import DeformableAttention
from vit_uwa.tokens import Grid, to_maps, to_tokens

LEVELS = 3


def make_feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width))


def compute_sine_embedding(x: Tensor) -> Tensor:
    """Return (H·W, C): DETR's row and column embedding of each cell of ``x`` (B, C, H, W)."""
    _, channels, height, width = x.shape
    periods = 10_000 ** (torch.arange(channels // 4, device=x.device) * 4 / channels)

    def encode_axis(length: int) -> Tensor:
        angles = torch.arange(1, length + 1, device=x.device) * (2 * math.pi / length)
        angles = angles[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)

    rows, columns = torch.broadcast_tensors(encode_axis(height)[:, None], encode_axis(width)[None])
    return torch.cat([rows, columns], dim=2).flatten(0, 1)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, num_heads: int, hidden: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(width, num_heads, LEVELS)
        self.feed_forward = make_feed_forward(width, hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        for parameter in self.feed_forward.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_normal_(parameter)

    def forward(self, x: Tensor, positions: Tensor, grids: Sequence[Grid]) -> Tensor:
        x = self.norms[0](x + self.attention(x + positions, x, grids, grids))
        return self.norms[1](x + self.feed_forward(x))


class PixelDecoder(nn.Module):
    def __init__(
        self, in_channels: int, width: int, num_heads: int, hidden: int, depth: int
    ) -> None:
        super().__init__()
        self.input_convs = nn.ModuleList(
            Conv2d(in_channels, width, 1, norm=nn.GroupNorm(32, width)) for _ in range(LEVELS)
        )
        self.level_encoding = nn.Embedding(LEVELS, width)
        self.layers = nn.ModuleList(EncoderLayer(width, num_heads, hidden) for _ in range(depth))
        self.lateral = Conv2d(in_channels, width, 1, bias=False, norm=nn.GroupNorm(32, width))
        self.output = Conv2d(
            width, width, 3, padding=1, bias=False, norm=nn.GroupNorm(32, width), activation=F.relu
        )
        self.mask_feature = Conv2d(width, width, 1)
        for conv in self.input_convs.children():
            nn.init.xavier_uniform_(conv.get_parameter("weight"))
            nn.init.zeros_(conv.get_parameter("bias"))
        for conv in (self.lateral, self.output, self.mask_feature):
            c2_xavier_fill(conv)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the mask features and three levels, coarsest first, for ``maps``, finest first."""
        levels = [conv(level) for conv, level in zip(self.input_convs, maps[:0:-1], strict=True)]
        grids = [(level.shape[2], level.shape[3]) for level in levels]
        pairs = zip(levels, self.level_encoding.weight, strict=True)
        positions = torch.cat(
            [compute_sine_embedding(level) + embedding for level, embedding in pairs]
        )

        tokens = to_tokens(*levels)
        for layer in self.layers:
            tokens = layer(tokens, positions, grids)
        levels = to_maps(tokens, grids)

        x = self.lateral(maps[0]) + F.interpolate(levels[-1], maps[0].shape[2:], mode="bilinear")
        return self.mask_feature(self.output(x)), levels
