"""The projection of a frozen ViT's tokens to a slim adapter's width. It is not in the paper."""

from collections.abc import Sequence

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from .vit import make_layer_norm


class StageMixer(nn.Module):
    """An MLP over each patch's tokens from all stages.

    A frozen ViT cannot learn to propagate an early stage's edge features to its last tokens.
    """

    def __init__(self, vit_width: int, num_stages: int, width: int) -> None:
        super().__init__()
        self.stage_norms = nn.ModuleList(make_layer_norm(vit_width) for _ in range(num_stages))
        self.mlp = Mlp(num_stages * vit_width, 2 * width, width)
        self.norm = make_layer_norm(width)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        tokens = [norm(stage) for norm, stage in zip(self.stage_norms, stages, strict=True)]
        return self.norm(self.mlp(torch.cat(tokens, dim=-1)))
