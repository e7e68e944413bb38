"""3×3 convolution by Winograd's F(4×4, 3×3), which takes a quarter of the multiplications.

The map is split into 6×6 tiles that overlap by two. Once transformed, convolving them is one
product of matrices for each of the 36 cells (Lavin and Gray, "Fast Algorithms for Convolutional
Neural Networks", 2016).

Shapes: T tiles, C channels in, K channels out. Maps should be channels-last.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP, _SIDE = 4, 6  # of a tile's output and of its input
_BLOCK_TILES = 320  # so that a block fits in the cache


def _make_transforms() -> list[Tensor]:
    """Return the transforms of flat tiles: data (36, 36), kernel (36, 9) and output (16, 36)."""
    # Polynomials are evaluated here and at infinity. The rounding error is less than at 0, ±1, ±2.
    points = (1, -1, 0, 0.5, -2)

    def make_vandermonde(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in points]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")

    one_axis = (make_vandermonde(_SIDE).inverse().T, make_vandermonde(3), make_vandermonde(_STEP).T)
    return [torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in one_axis]


_DATA, _KERNEL, _OUTPUT = _make_transforms()


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Return whether there are enough channels and tiles to amortize the transforms."""
    out_channels, in_channels = weight.shape[:2]
    # The direct backward pass is slower than its forward one, so training needs fewer channels.
    min_channels = 32 if torch.is_grad_enabled() and weight.requires_grad else 80
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and in_channels * out_channels >= min_channels * (in_channels + out_channels)
        and x.numel() >= 128 * _STEP**2 * in_channels
    )


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``F.conv2d(x, weight, bias, padding=1)``."""
    return _WinogradConvolution.apply(x, weight, bias)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_tiles(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _convolve_tiles(grad, weight.transpose(0, 1).flip(2, 3), None) if needs_x else None,
            _compute_weight_gradient(x, grad) if needs_weight else None,
            grad.sum((0, 2, 3)) if needs_bias else None,
        )


def _convolve_tiles(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch, _, height, width = x.shape
    kernels = _apply_transform(_KERNEL, weight.permute(2, 3, 0, 1).flatten(0, 1)).mT  # (36, C, K)
    sources = _make_tiles(x, margin=1)
    size = (batch, len(weight), _STEP * sources.shape[3], _STEP * sources.shape[4])
    output = torch.empty(size, dtype=x.dtype, memory_format=torch.channels_last)
    targets = _make_tiles(output, margin=0)
    for block in _iterate_blocks(sources):
        products = _apply_transform(_DATA, _flatten_tiles(sources[block])) @ kernels
        if bias is not None:
            products[0] += bias  # the cell of the point 1 is added to every output with weight 1
        targets[block] = _apply_transform(_OUTPUT, products).view_as(targets[block])
    if size[2:] == (height, width):
        return output
    return output[..., :height, :width].clone(memory_format=torch.channels_last)


def _compute_weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    sources, targets = _make_tiles(x, margin=1), _make_tiles(grad, margin=0)
    total = x.new_zeros(_SIDE**2, grad.shape[1], x.shape[1])
    for block in _iterate_blocks(sources):
        grad_products = _apply_transform(_OUTPUT.T, _flatten_tiles(targets[block]))
        total.baddbmm_(grad_products.mT, _apply_transform(_DATA, _flatten_tiles(sources[block])))
    return _apply_transform(_KERNEL.T, total).permute(1, 2, 0).unflatten(2, (3, 3))


def _make_tiles(x: Tensor, margin: int) -> Tensor:
    """Return 4×4 tiles with a zero-padded margin: (side, side, images, rows, columns, C)."""
    height, width = x.shape[2:]
    padding = (0, 0, margin, margin + -width % _STEP, margin, margin + -height % _STEP)
    x = x.permute(0, 2, 3, 1)
    x = F.pad(x, padding) if any(padding) else x
    side = _STEP + 2 * margin
    return x.unfold(1, side, _STEP).unfold(2, side, _STEP).permute(4, 5, 0, 1, 2, 3)


def _iterate_blocks(tiles: Tensor) -> Iterator[tuple[slice, ...]]:
    """Yield indices that split ``tiles`` into groups of small images, or bands of a large one."""
    images, rows, columns = tiles.shape[2:5]
    band = math.ceil(rows / math.ceil(rows * columns / _BLOCK_TILES))
    group = max(_BLOCK_TILES // (rows * columns), 1)
    for image in range(0, images, group):
        for row in range(0, rows, band):
            yield slice(None), slice(None), slice(image, image + group), slice(row, row + band)


def _flatten_tiles(tiles: Tensor) -> Tensor:
    """Reshape ``tiles`` to (cells, T, C)."""
    return tiles.reshape(len(tiles) ** 2, -1, tiles.shape[-1])


def _apply_transform(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix @ x.flatten(1)).unflatten(1, x.shape[1:])
