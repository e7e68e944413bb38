"""Random inputs with the shapes that a ViT-UWA passes to its deformable attention."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vit_uwa.deformable import DeformableAttention, compute_cell_centres
from vit_uwa.ops import ms_deform_attn
from vit_uwa.tokens import Grid

from .timing import Work


class AttentionShape(NamedTuple):
    """The dimensions of an injector's or an extractor's attention, for one image."""

    width: int
    head_count: int
    value_ratio: float
    image_size: tuple[int, int]
    is_injector: bool

    @property
    def query_grids(self) -> list[Grid]:
        return self._compute_grids(16) if self.is_injector else self._compute_grids(8, 16, 32)

    @property
    def level_grids(self) -> list[Grid]:
        return self._compute_grids(8, 16, 32) if self.is_injector else self._compute_grids(16)

    def make_operands(self, device: torch.device) -> list[Tensor]:
        """Return the operator's value, locations and weights. Queries sample near their centres."""
        channels = int(self.width * self.value_ratio) // self.head_count
        shape = (1, _count_cells(self.query_grids), self.head_count, len(self.level_grids), 4)
        with device:
            centres = compute_cell_centres(self.query_grids, device)[None, :, None, None, None]
            value = torch.randn(1, _count_cells(self.level_grids), self.head_count, channels)
            return [value, centres + 0.03 * torch.randn(*shape, 2), torch.rand(shape)]

    def make_layer(self, device: torch.device) -> tuple[DeformableAttention, Tensor, Tensor]:
        """Return the attention layer, its queries and its source."""
        level_count = len(self.level_grids)
        layer = DeformableAttention(self.width, self.head_count, level_count, self.value_ratio)
        # With the default initialization, all queries would have the same offsets and weights.
        for linear in (layer.sampling_offsets, layer.attention_weights):
            nn.init.normal_(linear.weight, std=self.width**-0.5)
        queries, source = (
            torch.randn(1, _count_cells(grids), self.width, device=device)
            for grids in (self.query_grids, self.level_grids)
        )
        return layer.to(device), queries, source

    def _compute_grids(self, *strides: int) -> list[Grid]:
        height, width = (side + -side % 32 for side in self.image_size)
        return [(height // stride, width // stride) for stride in strides]


class ForwardCall(NamedTuple):
    """A forward pass, and the tensors that receive a gradient."""

    forward: Callable[[], Tensor]
    inputs: list[Tensor]

    def prepare_backward(self) -> Work:
        """Return a function that runs the forward and the backward pass."""
        for tensor in self.inputs:
            tensor.requires_grad_()

        def run_passes() -> None:
            output = self.forward()
            torch.autograd.grad(output, self.inputs, output)

        return run_passes


def make_operator_call(
    shape: AttentionShape,
    device: torch.device,
    dtype: torch.dtype,
    operator: Callable[..., Tensor] = ms_deform_attn,
) -> ForwardCall:
    value, locations, weights = shape.make_operands(device)
    value, grids = value.to(dtype), shape.level_grids
    return ForwardCall(
        lambda: operator(value, grids, locations, weights), [value, locations, weights]
    )


def _count_cells(grids: Sequence[Grid]) -> int:
    return sum(height * width for height, width in grids)
