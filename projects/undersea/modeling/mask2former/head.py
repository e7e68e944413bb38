"""Mask2Former's transformer decoder, whose queries each predict a class and a mask.

Shapes: B images, Q queries, K classes, C channels.
"""

from collections.abc import Sequence
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit_uwa.tokens import to_tokens

from ..segmentor import SemanticHead
from .loss import Prediction, compute_set_losses
from .pixel_decoder import LEVELS, PixelDecoder, compute_sine_embedding, make_feed_forward


class DecoderLayer(nn.Module):
    def __init__(self, width: int, num_heads: int, hidden: int) -> None:
        super().__init__()
        self.cross_attention = nn.MultiheadAttention(width, num_heads, batch_first=True)
        self.self_attention = nn.MultiheadAttention(width, num_heads, batch_first=True)
        self.feed_forward = make_feed_forward(width, hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_normal_(parameter)

    def forward(
        self, x: Tensor, positions: Tensor, keys: Tensor, values: Tensor, blocked: Tensor
    ) -> Tensor:
        """Update the queries ``x`` (B, Q, C) from the cells not ``blocked`` (B, Q, cells)."""
        blocked = blocked.repeat_interleave(self.cross_attention.num_heads, dim=0)
        attended, _ = self.cross_attention(
            x + positions, keys, values, attn_mask=blocked, need_weights=False
        )
        x = self.norms[0](x + attended)
        attended, _ = self.self_attention(x + positions, x + positions, x, need_weights=False)
        x = self.norms[1](x + attended)
        return self.norms[2](x + self.feed_forward(x))


class Mask2FormerHead(SemanticHead):
    """Mask2Former's pixel decoder and transformer decoder, as a semantic head.

    Args:
        hidden: the width inside the feed-forward layers.
        num_points: how many points of each mask the loss samples.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        width: int = 1024,
        num_heads: int = 32,
        hidden: int = 4096,
        num_queries: int = 200,
        encoder_depth: int = 6,
        decoder_depth: int = 9,
        num_points: int = 12544,
    ) -> None:
        super().__init__()
        self.num_points = num_points
        self.pixel_decoder = PixelDecoder(in_channels, width, num_heads, hidden, encoder_depth)
        self.query_feat = nn.Embedding(num_queries, width)
        self.query_embed = nn.Embedding(num_queries, width)
        self.level_embed = nn.Embedding(LEVELS, width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, num_heads, hidden) for _ in range(decoder_depth)
        )
        self.post_norm = nn.LayerNorm(width)
        self.cls_embed = nn.Linear(width, num_classes + 1)
        self.mask_embed = nn.Sequential(
            *make_feed_forward(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Return each class's score: the sum over queries of class times mask probability."""
        classes, masks = self.predict_per_layer(maps)[-1]
        with torch.autocast(masks.device.type, enabled=False):
            return torch.einsum("bqk,bqhw->bkhw", classes.softmax(2)[..., :-1], masks.sigmoid())

    def to_logits(self, scores: Tensor) -> Tensor:
        return scores.clamp_(min=1e-12).log_()

    def losses(self, maps: Sequence[Tensor], targets: Tensor) -> dict[str, Tensor]:
        predictions = self.predict_per_layer(maps)
        with torch.autocast(targets.device.type, enabled=False):
            return compute_set_losses(predictions, targets, self.num_points)

    def predict_per_layer(self, maps: Sequence[Tensor]) -> list[Prediction]:
        """Return one prediction from the initial queries, and one after each layer."""
        mask_features, levels = self.pixel_decoder(maps)
        sources = []
        for level, embedding in zip(levels, self.level_embed.weight, strict=True):
            values = to_tokens(level) + embedding
            sources.append((level.shape[2:], values + compute_sine_embedding(level), values))

        queries = self.query_feat.weight.expand(len(mask_features), -1, -1)
        predictions = [self._predict(queries, mask_features)]
        for layer, (grid, keys, values) in zip(self.layers, cycle(sources)):
            # A query attends only inside its predicted mask, unless that is empty.
            masks = F.interpolate(predictions[-1].masks.detach(), grid, mode="bilinear")
            blocked = masks.flatten(2) < 0
            blocked &= ~blocked.all(dim=2, keepdim=True)
            queries = layer(queries, self.query_embed.weight, keys, values, blocked)
            predictions.append(self._predict(queries, mask_features))
        return predictions

    def _predict(self, queries: Tensor, mask_features: Tensor) -> Prediction:
        queries = self.post_norm(queries)
        masks = torch.einsum("bqc,bchw->bqhw", self.mask_embed(queries), mask_features)
        return Prediction(self.cls_embed(queries).float(), masks.float())
