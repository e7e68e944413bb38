"""The operator in PyTorch, for any device.

Treat one image's `value` as a table with a row for each (cell, head). Each output row is then a
weighted sum of 4·L·P table rows: a sparse matrix times the table, which `embedding_bag` computes
without storing the samples. The backward pass is that matrix transposed, and the dot products
at its entries.

Shape letters are those of `ms_deform_attn`. Within a block of work, B counts the (query, head)
pairs and R the table's rows. Elementwise work is laid out with B last, so that it vectorises.
"""

import warnings
from collections.abc import Iterator
from itertools import accumulate
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

# Samples per block. On a CPU a block should fit in the cache; elsewhere this only bounds memory.
CPU_BLOCK_SIZE = 1 << 16  # per thread
GPU_BLOCK_SIZE = 1 << 22

# Trigger PyTorch's one-time warning that CSR tensors are in beta, which callers cannot act on.
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def forward(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> Tensor:
    levels = _Levels(shapes, locations)
    output = value.new_empty(*weights.shape[:2], value.shape[2:].numel())
    # Detached, or `embedding_bag` would prepare for a backward pass of its own.
    tables = value.detach().to(weights.dtype).flatten(1, 2)
    for image, queries in _iterate_blocks(weights, axis=1):
        block = image, queries
        rows, (bilinear_x, bilinear_y), _ = levels.find_corners(locations[block])
        weight = _to_pairs_last(weights[block])
        entries = _to_pairs_first((bilinear_y * weight)[:, None] * bilinear_x)
        sums = F.embedding_bag(rows, tables[image], mode="sum", per_sample_weights=entries)
        output[block] = sums.view_as(output[block])
    return output


def backward(
    grad_output: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    levels = _Levels(shapes, locations)
    grad_output = grad_output.unflatten(2, value.shape[2:])
    grad_value, grad_locations, grad_weights = map(torch.empty_like, (value, locations, weights))
    # Heads have disjoint rows, so each block computes a complete slice of `grad_value`.
    for image, heads in _iterate_blocks(weights, axis=2):
        block = image, slice(None), heads
        rows, (bilinear_x, bilinear_y), inside = levels.find_corners(locations[block])
        weight = _to_pairs_last(weights[block])
        table = _to_table(value[block], weights.dtype)
        grad = _to_table(grad_output[block], weights.dtype)

        entries = _to_pairs_first((bilinear_y * weight)[:, None] * bilinear_x)
        sums = _multiply_transposed(rows, entries, grad, len(table))
        grad_value[block] = sums.view_as(grad_value[block])

        dots = _transpose_matrix(_compute_dots(rows, table, grad)).view(2, 2, *weight.shape)
        column_sums = torch.addcmul(dots[0] * bilinear_y[0], dots[1], bilinear_y[1])
        row_sums = torch.addcmul(dots[:, 0] * bilinear_x[0], dots[:, 1], bilinear_x[1])
        sampled = torch.addcmul(row_sums[0] * bilinear_y[0], row_sums[1], bilinear_y[1])
        grad_weights[block] = _to_pairs_first(sampled).view_as(weights[block])

        ends = torch.stack([column_sums, row_sums]).mul_(inside)
        slope = (ends[:, 1] - ends[:, 0]).mul_(weight).mul_(levels.sizes)
        grad_locations[block] = _to_pairs_first(slope.movedim(0, 2)).view_as(locations[block])
    return grad_value, grad_locations, grad_weights


class _Levels:
    """The geometry of the pyramid, shaped to broadcast against (L, P, B)."""

    def __init__(self, shapes: list[int], like: Tensor) -> None:
        heights, widths = shapes[::2], shapes[1::2]
        areas = [height * width for height, width in zip(heights, widths, strict=True)]
        starts = [0, *accumulate(areas)][:-1]
        geometry = like.new_tensor([widths, heights, starts], dtype=torch.int32)[..., None, None]
        self.widths, _, self.starts = geometry
        self.sizes = geometry[:2].to(like.dtype)  # (xy, L, 1, 1)

    def find_corners(self, locations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find the 2×2 cells around each of a block's (Q, heads, L, P, 2) locations.

        Returns:
            rows: (B, 2·2·L·P) table rows, y before x. An outside cell maps to the nearest one.
            bilinear: (xy, 2, L, P, B) the weights of the lower and the upper cell; zero outside.
            inside: (xy, 2, L, P, B) one or zero.
        """
        queries, heads = locations.shape[:2]
        pixel = _to_pairs_last(locations).movedim(2, 0) * self.sizes
        pixel = pixel.sub_(0.5).nan_to_num_(nan=-2)
        cells, bilinear = pixel.new_empty(2, 2, 2, *pixel.shape[1:])
        torch.floor(pixel, out=cells[:, 0])
        torch.add(cells[:, 0], 1, out=cells[:, 1])
        torch.sub(pixel, cells[:, 0], out=bilinear[:, 1])
        torch.sub(1, bilinear[:, 1], out=bilinear[:, 0])
        nearest = cells.clamp_min(0).clamp_max_(self.sizes[:, None] - 1)
        inside = cells.eq_(nearest)

        x, y = nearest.int()
        y.mul_(self.widths).add_(self.starts)
        if heads > 1:
            x.mul_(heads)
            y.mul_(heads).add_(torch.arange(heads, dtype=y.dtype, device=y.device).repeat(queries))
        return _to_pairs_first(y[:, None] + x), bilinear.mul_(inside), inside


def _iterate_blocks(weights: Tensor, axis: int) -> Iterator[tuple[int, slice]]:
    """Split each image's samples into nearly equal blocks along an axis of (N, Q, M, L, P)."""
    length = weights.shape[axis]
    samples = CPU_BLOCK_SIZE * torch.get_num_threads() if weights.is_cpu else GPU_BLOCK_SIZE
    step = ceil(length / ceil(weights[0].numel() / samples))
    for image in range(len(weights)):
        for start in range(0, length, step):
            yield image, slice(start, start + step)


def _to_table(block: Tensor, dtype: torch.dtype) -> Tensor:
    """Reshape (X, heads, D) to a contiguous (X·heads, D)."""
    return block.to(dtype).flatten(0, 1).contiguous()


def _to_pairs_last(block: Tensor) -> Tensor:
    """Move the (query, head) pairs last: (Q, heads, ...) to (..., B)."""
    return _transpose_matrix(block.flatten(0, 1).flatten(1)).unflatten(0, block.shape[2:])


def _to_pairs_first(samples: Tensor) -> Tensor:
    """Move the (query, head) pairs first, and flatten the other axes: (..., B) to (B, -1)."""
    return _transpose_matrix(samples.flatten(0, -2))


def _transpose_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()`, several times faster on a CPU."""
    if not matrix.is_cpu or matrix.element_size() != 4:
        return matrix.T.contiguous()
    # Shuffling the channels of one channels-last pixel is a SIMD transpose. It requires float32,
    # but only moves bits.
    pixel = matrix.contiguous().view(torch.float32).view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(matrix)).view(-1, len(matrix)).view(matrix.dtype)


def _multiply_transposed(
    rows: Tensor,  # (B, K)
    entries: Tensor,  # (B, K)
    grad: Tensor,  # (B, D)
    table_rows: int,
) -> Tensor:  # (R, D)
    """Add `entries[b, k] * grad[b]` to row `rows[b, k]`. Sorted by row, that is a gather too."""
    keys = rows.flatten()
    counts = torch.bincount(keys, minlength=table_rows)
    if table_rows <= 1 << 16:
        keys = (keys - (1 << 15)).short()  # halves the passes of the radix sort
    order = keys.argsort(stable=True)
    pairs = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
    return F.embedding_bag(
        pairs[:, None].expand_as(rows).flatten().index_select(0, order),
        grad,
        offsets=(counts.cumsum(0) - counts).to(rows.dtype),
        mode="sum",
        per_sample_weights=entries.flatten().index_select(0, order),
    )


def _compute_dots(
    rows: Tensor,  # (B, K)
    table: Tensor,  # (R, D)
    grad: Tensor,  # (B, D)
) -> Tensor:  # (B, K)
    """Return the dot product of `grad[b]` with `table[rows[b, k]]`."""
    # The CPU kernel of `sampled_addmm` computes entries independently, so columns may repeat and
    # be unsorted. But it writes out of bounds if the entries outnumber those of a dense matrix.
    if not rows.is_cpu or rows.shape[1] > len(table):
        return torch.stack([(table[column] * grad).sum(1) for column in rows.T], 1)
    starts = torch.arange(0, rows.numel() + 1, rows.shape[1], dtype=rows.dtype)
    dots, size = grad.new_zeros(rows.numel()), (len(grad), len(table))
    pattern = torch.sparse_csr_tensor(starts, rows.flatten(), dots, size, check_invariants=False)
    return torch.sparse.sampled_addmm(pattern, grad, table.T).values().view_as(rows)
