"""The ViT-CNN interaction module (VCIM, Eq. 6-8).

``tokens`` are the ViT's, on one ``grid`` at stride 16. ``details`` are the CNN's, on the
``pyramid`` of three grids at strides 8, 16 and 32. Both are (B, cells, C), though not
always with the same C.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from .tokens import Grid, to_maps, to_tokens
from .vit import make_layer_norm


class Injector(nn.Module):
    """Adds detail to the ViT's tokens, through a gate that is initialized to ``gate``."""

    def __init__(self, width: int, source_width: int, attention: nn.Module, gate: float) -> None:
        super().__init__()
        self.query_norm = make_layer_norm(width)
        self.source_norm = make_layer_norm(source_width)
        self.attn = attention
        self.gamma = nn.Parameter(torch.full((width,), gate))

    def forward(
        self, tokens: Tensor, details: Tensor, grid: Grid, pyramid: Sequence[Grid]
    ) -> Tensor:
        attended = self.attn(self.query_norm(tokens), self.source_norm(details), [grid], pyramid)
        return tokens + self.gamma * attended


class Extractor(nn.Module):
    """Adds the ViT's context to the details."""

    def __init__(
        self, width: int, source_width: int, attention: nn.Module, drop_path: float
    ) -> None:
        super().__init__()
        self.query_norm = make_layer_norm(width)
        self.source_norm = make_layer_norm(source_width)
        self.attn = attention
        self.mlp_norm = make_layer_norm(width)
        self.mlp = ConvFeedForward(width, width // 4)
        self.drop_path = DropPath(drop_path)

    def forward(
        self, tokens: Tensor, details: Tensor, grid: Grid, pyramid: Sequence[Grid]
    ) -> Tensor:
        attended = self.attn(self.query_norm(details), self.source_norm(tokens), pyramid, [grid])
        details = details + attended
        return details + self.drop_path(self.mlp(self.mlp_norm(details), pyramid))


class ConvFeedForward(nn.Module):
    """A narrow MLP with a depthwise convolution inside, applied to each level separately."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.conv = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.fc2 = nn.Linear(hidden, width)
        for layer in (self.fc1, self.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, details: Tensor, pyramid: Sequence[Grid]) -> Tensor:
        levels = to_maps(self.fc1(details), pyramid)
        return self.fc2(F.gelu(to_tokens(*map(self.conv, levels))))
