"""DINOv2 as the backbone's ViT. It is not in the paper.

The gates are initialized to zero, so it starts as the pretrained model and can stay frozen.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from .tokens import Grid, to_tokens
from .vit import Block, ViT


class DINOv2(ViT):
    """Has global attention in every block. See :class:`ViT` for the arguments."""

    patch_size = 14
    num_class_tokens = 1

    def __init__(
        self,
        width: int,
        depth: int,
        num_heads: int,
        drop_path: float = 0.0,
        pretrained_grid: int = 37,
        frozen: bool = False,
        block: Callable[..., nn.Module] = Block,
    ) -> None:
        super().__init__(
            width, depth, num_heads, drop_path, 0, pretrained_grid, frozen, block=block
        )
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width), requires_grad=not frozen)
        self.high_pass_gate = nn.Parameter(torch.zeros(width))

    def disable_prior(self) -> None:
        self.high_pass_gate.requires_grad_(False)

    def embed(self, images: Tensor, high_frequencies: Tensor | None, grid: Grid) -> Tensor:
        # Resizing the image puts the patches on any grid, without resampling the weights.
        size = [side * self.patch_size for side in grid]
        tokens = self.patch_embed(F.interpolate(images, size, mode="bilinear"))
        if high_frequencies is not None:
            resized = F.interpolate(high_frequencies, size, mode="bilinear")
            prior = F.conv2d(resized, self.patch_embed.proj.weight, stride=self.patch_size)
            tokens = tokens + self.high_pass_gate * to_tokens(prior)
        tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return tokens + resample_abs_pos_embed(self.pos_embed, list(grid))
