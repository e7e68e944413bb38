"""Convolutions that select the fastest CPU algorithm for their shapes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from . import winograd
from .folding import fuse_conv_norm, is_affine


class FastConv2d(Conv2d):
    """Replaces torch's or Detectron2's ``Conv2d``, which adds a norm and an activation."""

    def forward(self, x: Tensor) -> Tensor:
        norm, activation = getattr(self, "norm", None), getattr(self, "activation", None)
        if is_affine(norm):
            # Scaling the kernel is less work than scaling the map, forward and backward.
            x = self.convolve(x, *fuse_conv_norm(self))
        else:
            x = self.convolve(x, self.weight, self.bias)
            x = x if norm is None else norm(x)
        return x if activation is None else activation(x)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        supports_winograd = self.is_standard_3x3 and not torch.is_autocast_enabled("cpu")
        if supports_winograd and winograd.is_faster(x, weight):
            return winograd.conv3x3(x, weight, bias)
        if has_disjoint_patches(self) and torch.is_grad_enabled():
            return convolve_patches(x, weight, bias)
        if torch.is_grad_enabled() and min(x.shape[2:]) < max(self.kernel_size):
            # In bfloat16, oneDNN does not initialize the gradient of a tap that reads only padding.
            padded = F.pad(x, self._reversed_padding_repeated_twice)
            return F.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)
        return self._conv_forward(x, weight, bias)

    @property
    def is_standard_3x3(self) -> bool:
        return (
            self.kernel_size == (3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and (self.groups, self.padding_mode) == (1, "zeros")
        )


def has_disjoint_patches(conv: nn.Conv2d | nn.ConvTranspose2d) -> bool:
    return (
        conv.kernel_size == conv.stride != (1, 1)
        and conv.padding == conv.output_padding == (0, 0)
        and (conv.dilation, conv.groups) == ((1, 1), 1)
    )


def convolve_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``F.conv2d`` with a stride equal to the kernel size, as a linear layer.

    oneDNN's backward pass for such convolutions is slow. ``x`` should be channels-last.
    """
    height, width = weight.shape[2:]
    x = x[..., : x.shape[2] // height * height, : x.shape[3] // width * width]
    patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 3, 5, 1)
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(patches.flatten(3), matrix, bias).permute(0, 3, 1, 2)


class FastConvTranspose2d(nn.ConvTranspose2d):
    """Trains as a linear layer if its patches are disjoint: see :func:`convolve_patches`."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not (has_disjoint_patches(self) and torch.is_grad_enabled()) or output_size:
            return super().forward(x, output_size)
        height, width = self.kernel_size
        bias = None if self.bias is None else self.bias.repeat(height * width)
        matrix = self.weight.permute(2, 3, 1, 0).flatten(0, 2)
        patches = F.linear(x.permute(0, 2, 3, 1), matrix, bias)
        cells = patches.unflatten(3, (height, width, -1)).transpose(2, 3)
        return cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class SparseGradientConv2d(FastConv2d):
    """A convolution whose backward pass visits only the cells with a non-zero gradient.

    A proposal network's loss reads 256 anchors of an image, among some 90,000 cells.
    """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_standard_3x3:
            return super().convolve(x, weight, bias)
        return _SparseGradientConvolution.apply(super().convolve, x, weight, bias)


class _SparseGradientConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return convolve(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        batch, channels, height, width = x.shape
        grad = grad.permute(0, 2, 3, 1)
        images, rows, columns = torch.linalg.vector_norm(grad, 1, dim=-1).nonzero(as_tuple=True)
        grad_cells = grad[images, rows, columns].to(weight.dtype)  # (S, K), for S cells

        offsets = torch.arange(-1, 2, device=x.device)
        rows, columns = rows[:, None, None] + offsets[:, None], columns[:, None, None] + offsets
        inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).unsqueeze(-1)
        cells = images[:, None, None], rows.clamp(0, height - 1), columns.clamp(0, width - 1)

        patches = x.permute(0, 2, 3, 1)[cells].to(weight.dtype) * inside  # (S, 3, 3, C)
        grad_patches = torch.einsum("sk,kcij->sijc", grad_cells, weight) * inside
        grad_x = x.new_zeros(batch, height, width, channels)
        grad_x.index_put_(cells, grad_patches.to(x.dtype), accumulate=True)
        grad_weight = torch.einsum("sk,sijc->kcij", grad_cells, patches)
        grad_bias = grad_cells.sum(0) if ctx.needs_input_grad[3] else None
        return None, grad_x.permute(0, 3, 1, 2), grad_weight, grad_bias
