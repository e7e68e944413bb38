"""Two alternatives to deformable attention: an interpretation of the paper's Table 12."""

import torch.nn.functional as F
from torch import Tensor, nn


class GlobalAttention(nn.Module):
    """Every query attends to every source token."""

    def __init__(self, width: int, num_heads: int, source_width: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q, self.k, self.v, self.proj = (
            nn.Linear(in_channels, width)
            for in_channels in (width, source_width, source_width, width)
        )

    def forward(self, queries: Tensor, source: Tensor, *grids: object) -> Tensor:
        q, k, v = (
            projected.unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for projected in (self.q(queries), self.k(source), self.v(source))
        )
        return self.proj(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)


class EfficientAttention(GlobalAttention):
    """Aggregates the source first, so that the cost is linear in its length."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q.softmax(-1) @ (k.softmax(-2).mT @ v)
