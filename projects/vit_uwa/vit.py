"""The ViT inside the backbone. Its parameters have timm's names."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from timm.layers import DropPath, LayerScale, Mlp, PatchEmbed, resample_abs_pos_embed
from torch import Tensor, nn

from .attention import SelfAttention
from .tokens import Grid

STRIDE = 16


def make_layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


class Block(nn.Module):
    def __init__(
        self, width: int, attention: nn.Module, drop_path: float, scale: float | None
    ) -> None:
        super().__init__()
        self.norm1 = make_layer_norm(width)
        self.attn = attention
        self.ls1 = LayerScale(width, scale) if scale else nn.Identity()
        self.norm2 = make_layer_norm(width)
        self.mlp = Mlp(width, 4 * width)
        self.ls2 = LayerScale(width, scale) if scale else nn.Identity()
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        x = x + self.drop_path(self.ls1(self.attn(self.norm1(x), grid)))
        return x + self.drop_path(self.ls2(self.mlp(self.norm2(x))))


class ViT(nn.Module):
    """A ViT without a class token, as the paper adapts DeiT and AugReg.

    It has no ``forward``: the backbone calls :meth:`embed`, then the ``blocks`` stage by stage.

    Args:
        drop_path: the rate at the last block. It rises from 0 at the first.
        window_size: attend within windows, except in the last block of each quarter.
        pretrained_grid: patches per side in pretraining, or ``None`` for no position embedding.
        frozen: freeze the weights, and disable drop path.
        layer_scale: the initial value of the blocks' layer scales, or ``None`` to omit them.
        block: a replacement for the class :class:`Block`, with the same arguments.
    """

    patch_size = STRIDE
    num_class_tokens = 0
    size_divisibility = 32
    initial_gate = 0.0  # of the adapter's injectors

    def __init__(
        self,
        width: int,
        depth: int,
        num_heads: int,
        drop_path: float = 0.0,
        window_size: int = 0,
        pretrained_grid: int | None = 14,
        frozen: bool = False,
        layer_scale: float | None = 1.0,
        block: Callable[..., nn.Module] = Block,
    ) -> None:
        super().__init__()
        self.width = width
        self.patch_embed = PatchEmbed(None, self.patch_size, embed_dim=width)
        self.pos_embed: Any = None
        if pretrained_grid:
            self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + pretrained_grid**2, width))
        quarter = max(depth // 4, 1)
        self.blocks = nn.ModuleList(
            block(
                width,
                self.make_attention(num_heads, window_size if (index + 1) % quarter else 0),
                0.0 if frozen else drop_path * index / max(depth - 1, 1),
                layer_scale,
            )
            for index in range(depth)
        )
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.requires_grad_(not frozen)

    def make_attention(self, num_heads: int, window_size: int) -> nn.Module:
        return SelfAttention(self.width, num_heads, window_size)

    def disable_prior(self) -> None:
        """Freeze any parameter that only the high-frequency prior uses. This class has none."""

    def embed(self, images: Tensor, high_frequencies: Tensor | None, grid: Grid) -> Tensor:
        """Return the input tokens (Eq. 3) for ``images`` and their ``high_frequencies``."""
        # The embedding is linear, so one pass embeds both inputs. The bias is then added again.
        if high_frequencies is None:
            tokens = self.patch_embed(images)
        else:
            tokens = self.patch_embed(images + high_frequencies) + self.patch_embed.proj.bias
        if self.pos_embed is None:
            return tokens
        return tokens + resample_abs_pos_embed(self.pos_embed, list(grid), antialias=False)[:, 1:]

    def convert_timm_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a timm ViT's weights without its classifier, and resampled to this ViT's grid."""
        unused = ("norm.", "fc_norm.", "head.", *(() if self.num_class_tokens else ["cls_token"]))
        state = {key: value for key, value in weights.items() if not key.startswith(unused)}
        embedding = state.get("pos_embed")
        if embedding is not None and embedding.ndim == 3 and self.pos_embed is not None:
            # A distilled DeiT has two class tokens, and some ViTs have none.
            patches = embedding[:, -(math.isqrt(embedding.shape[1]) ** 2) :]
            embedding = torch.cat([embedding[:, :1], patches], dim=1)
            side = math.isqrt(self.pos_embed.shape[1] - 1)
            state["pos_embed"] = resample_abs_pos_embed(embedding, [side, side])
        return state

    def load_timm_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load a timm ViT of the same shape. Scales and gates that it lacks keep their values."""
        current = self.state_dict()
        state = {key: value for key, value in current.items() if key.endswith(("gamma", "gate"))}
        self.load_state_dict(state | self.convert_timm_weights(weights))
