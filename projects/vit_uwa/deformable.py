"""The multi-scale deformable attention layer (Zhu et al., ICLR 2021) that the VCIM uses.

Shapes: B images, Q queries, S source tokens in L levels, M heads, P points, C channels.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from .ops import ms_deform_attn
from .tokens import Grid

# A CUDA graph holds the addresses of cached tensors, so those must outlive the cache.
_CAPTURED_GEOMETRY: dict[Hashable, tuple[Tensor, Tensor]] = {}


class DeformableAttention(nn.Module):
    """Each query samples a few points around its position, in every level of the source.

    Args:
        value_ratio: the width of the values, relative to the narrower of queries and source.
        source_width: the channels of the source, if not ``width``.
    """

    def __init__(
        self,
        width: int,
        num_heads: int,
        num_levels: int,
        value_ratio: float = 1.0,
        num_points: int = 4,
        source_width: int | None = None,
    ) -> None:
        super().__init__()
        source_width = source_width or width
        value_width = int(min(width, source_width) * value_ratio)
        self.sample_shape = num_heads, num_levels, num_points
        self.sampling_offsets = nn.Linear(width, 2 * math.prod(self.sample_shape))
        self.attention_weights = nn.Linear(width, math.prod(self.sample_shape))
        self.value_proj = nn.Linear(source_width, value_width)
        self.output_proj = nn.Linear(value_width, width)
        self._initialize()

    def forward(
        self,
        queries: Tensor,
        source: Tensor,
        query_grids: Sequence[Grid],
        source_grids: Sequence[Grid],
    ) -> Tensor:
        """Attend from ``queries`` (B, Q, C) to ``source`` (B, S, C): the cells of their grids."""
        heads, levels, points = self.sample_shape
        values = self.value_proj(source).unflatten(2, (heads, -1))
        weights = self.attention_weights(queries).unflatten(2, (heads, -1))
        weights = weights.softmax(-1, dtype=torch.float32)

        reference_points, cell_sizes = _get_geometry(
            queries, tuple(query_grids), tuple(source_grids), self.sample_shape
        )
        locations = torch.addcmul(reference_points, self.sampling_offsets(queries), cell_sizes)

        samples = ms_deform_attn(
            values,
            source_grids,
            locations.unflatten(2, (*self.sample_shape, 2)),
            weights.unflatten(3, (levels, points)),
        )
        return self.output_proj(samples)

    @torch.no_grad()
    def _initialize(self) -> None:
        """Give each head one direction, with a point on each of the first P square rings."""
        heads, _, points = self.sample_shape
        for layer in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)
            layer.bias.zero_()
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            parameter.zero_()
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions /= directions.abs().amax(dim=1, keepdim=True)
        rings = torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias.view(*self.sample_shape, 2).copy_(
            directions[:, None, None] * rings
        )


def compute_cell_centres(grids: Sequence[Grid], device: torch.device) -> Tensor:
    """Return (cells, 2): the x and y of every cell of ``grids``, normalised within its grid."""
    centres = []
    for grid in grids:
        y, x = ((torch.arange(side, device=device) + 0.5) / side for side in grid)
        centres.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1))
    return torch.cat(centres)


def _get_geometry(
    queries: Tensor,
    query_grids: tuple[Grid, ...],
    source_grids: tuple[Grid, ...],
    sample_shape: tuple[int, int, int],
) -> tuple[Tensor, Tensor]:
    """Return the result of :func:`_compute_geometry`, from a cache unless it is being traced."""
    arguments = query_grids, source_grids, sample_shape, queries.device
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(queries) is not Tensor:
        return _compute_geometry(*arguments)
    with torch.inference_mode(False):  # or autograd could not save the cached tensors
        geometry = _CAPTURED_GEOMETRY.get(arguments) or _compute_cached_geometry(*arguments)
    if queries.is_cuda and torch.cuda.is_current_stream_capturing():
        _CAPTURED_GEOMETRY[arguments] = geometry
    return geometry


def _compute_geometry(
    query_grids: Sequence[Grid],
    source_grids: Sequence[Grid],
    sample_shape: tuple[int, int, int],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return each sample's reference point (Q, M·L·P·2), and the size of its cell (M·L·P·2).

    With (x, y) repeated for every sample, the arithmetic runs over contiguous rows.
    """
    heads, levels, points = sample_shape
    # Filled on the device, since a copy from the host would synchronize.
    sides = [side for height, width in source_grids for side in (width, height)]
    sizes = torch.cat([torch.full((1,), 1 / side, device=device) for side in sides])
    return (
        compute_cell_centres(query_grids, device).repeat(1, heads * levels * points),
        sizes.view(-1, 1, 2).repeat(heads, points, 1).flatten(),
    )


# Two for each of four stages, so that a capture finds all those of the eager call before it.
_compute_cached_geometry = lru_cache(maxsize=8)(_compute_geometry)
