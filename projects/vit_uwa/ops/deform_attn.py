"""Multi-scale deformable attention: the public function and its `torch.library` registration.

Shape letters: N images, S cells in all L levels together, Q queries, M heads of D channels,
P points for each head and level.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import kernels, loader, portable
from .reference import ms_deform_attn_traceable


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Sum weighted bilinear samples of a feature pyramid (Zhu et al., Deformable DETR, Eq. 3).

    Cells outside a level count as zero. A NaN or infinite location lies outside: it adds
    nothing, and its gradients are zero.

    Args:
        value: (N, S, M, D), the levels concatenated, each in row-major order.
        spatial_shapes: the (height, width) of each of the L levels.
        sampling_locations: (N, Q, M, L, P, 2) as (x, y); 0 and 1 are the outer edges of a level.
        attention_weights: (N, Q, M, L, P).

    Returns:
        (N, Q, M·D) in the dtype of `value`. Locations, weights and sums are float32, or float64
        if `value` is.
    """
    if isinstance(spatial_shapes, Tensor):
        spatial_shapes = spatial_shapes.tolist()
    if any(isinstance(shape, int) or len(shape) != 2 for shape in spatial_shapes):
        raise ValueError(f"spatial_shapes must contain (height, width) pairs, got {spatial_shapes}")
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if torch.jit.is_tracing() or is_exporting:
        # The tracer, which Detectron2 counts operations with, cannot record a SymInt[], and other
        # runtimes support only the standard operators.
        promoted, *samples = _promote_tensors(value, value, sampling_locations, attention_weights)
        return ms_deform_attn_traceable(promoted, spatial_shapes, *samples).to(value.dtype)
    shapes = [side for shape in spatial_shapes for side in shape]
    inputs = value, shapes, sampling_locations, attention_weights
    if _needs_dispatcher(value):
        return _forward(*inputs)
    if torch.is_autocast_enabled(value.device.type):
        return _call_with_autocast(_DirectCall.apply, *inputs)
    return _DirectCall.apply(*inputs)


def _needs_dispatcher(value: Tensor) -> bool:
    """Return whether a compiler, a mode or a transform must see the registered operator."""
    return (
        torch.compiler.is_compiling()
        or type(value) is not Tensor
        or value.is_meta
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
    )


# A schema has no list of pairs, so from here on `shapes` is flat: height, width, height, width...
def _run_forward(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> Tensor:
    _validate_inputs(value, shapes, locations, weights)
    if not (value.numel() and weights.numel()):
        return value.new_zeros(_get_output_size(value, weights))
    backend = _select_backend(value, weights)
    return backend.forward(value.contiguous(), shapes, *_promote_tensors(value, locations, weights))


def _run_backward(
    grad_output: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _validate_inputs(value, shapes, locations, weights)
    if grad_output.shape != (size := _get_output_size(value, weights)):
        raise ValueError(f"grad_output must be {size}, got {tuple(grad_output.shape)}")
    if not (value.numel() and weights.numel()):
        return _make_zeros(value), _make_zeros(locations), _make_zeros(weights)
    # The kernels' atomic adds run in a nondeterministic order.
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    backend = portable if is_deterministic else _select_backend(value, weights)
    grad_value, grad_locations, grad_weights = backend.backward(
        grad_output.to(value).contiguous(),
        value.contiguous(),
        shapes,
        *_promote_tensors(value, locations, weights),
    )
    return grad_value, grad_locations.to(locations.dtype), grad_weights.to(weights.dtype)


_forward = torch.library.custom_op("vit_uwa::ms_deform_attn", _run_forward, mutates_args=())
_backward = torch.library.custom_op(
    "vit_uwa::ms_deform_attn_backward", _run_backward, mutates_args=()
)


class _DirectCall(torch.autograd.Function):
    """The operator without `torch.library`'s wrappers, which take longer than its kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_inputs(ctx, inputs)
        return _run_forward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        return _compute_gradients(_run_backward, ctx, grad_output)


def _select_backend(value: Tensor, weights: Tensor) -> kernels.Kernels | ModuleType:
    """Return the implementation to use. Each takes valid, contiguous, non-empty tensors."""
    if value.is_cuda and kernels.supports_inputs(value, weights):
        return loader.get_kernels(value.device.index) or portable
    return portable


def _promote_tensors(value: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Make `tensors` contiguous, in the accumulation dtype for `value`."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    return [tensor.to(dtype).contiguous() for tensor in tensors]


def _get_output_size(value: Tensor, weights: Tensor) -> tuple[int, ...]:
    return *weights.shape[:2], value.shape[2] * value.shape[3]


def _make_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, memory_format=torch.contiguous_format)


def _validate_inputs(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> None:
    levels = list(zip(shapes[::2], shapes[1::2], strict=True))
    if value.ndim != 4:
        raise ValueError(f"value must be (N, S, M, D), got {tuple(value.shape)}")
    batch, cells, heads, _ = value.shape
    if any(side < 1 for side in shapes):
        raise ValueError(f"spatial_shapes must be positive, got {levels}")
    if (total := sum(height * width for height, width in levels)) != cells:
        raise ValueError(
            f"spatial_shapes {levels} have {total} cells, "
            f"but value {tuple(value.shape)} has S={cells}"
        )
    size = tuple(locations.shape)
    if len(size) != 6 or size != (batch, size[1], heads, len(levels), size[4], 2):
        raise ValueError(
            f"sampling_locations must be (N={batch}, Q, M={heads}, L={len(levels)}, P, 2), "
            f"got {size}"
        )
    if weights.shape != size[:5]:
        raise ValueError(f"attention_weights must be {size[:5]}, got {tuple(weights.shape)}")
    names = "value, sampling_locations and attention_weights"
    dtypes = [tensor.dtype for tensor in (value, locations, weights)]
    devices = [tensor.device for tensor in (value, locations, weights)]
    if not all(dtype.is_floating_point for dtype in dtypes):
        raise TypeError(f"{names} must be floating point, got {dtypes}")
    if len(set(devices)) > 1:
        raise ValueError(f"{names} must be on one device, got {list(map(str, devices))}")


@_forward.register_fake
def _(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> Tensor:
    _validate_inputs(value, shapes, locations, weights)
    return value.new_empty(_get_output_size(value, weights))


@_backward.register_fake
def _(
    grad_output: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _make_zeros(value), _make_zeros(locations), _make_zeros(weights)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    value, ctx.shapes, locations, weights = inputs
    ctx.save_for_backward(value, locations, weights)


def _compute_gradients(
    backward: Callable[..., Any], ctx: Any, grad_output: Tensor
) -> tuple[Tensor, None, Tensor, Tensor]:
    value, locations, weights = ctx.saved_tensors
    grads = backward(grad_output, value, ctx.shapes, locations, weights)
    return grads[0], None, grads[1], grads[2]


_forward.register_autograd(partial(_compute_gradients, _backward), setup_context=_save_inputs)


def _call_with_autocast(
    forward: Callable[..., Tensor],
    value: Tensor,
    shapes: list[int],
    locations: Tensor,
    weights: Tensor,
) -> Tensor:
    """Cast only `value`: a bfloat16 location has a step of half a pixel on a 128-wide level."""
    device = value.device.type
    if value.is_floating_point() and value.dtype != torch.float64:
        value = value.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return forward(value, shapes, locations, weights)


# `torch.library.register_autocast` can only cast every argument to the same dtype.
for _key in ("AutocastCPU", "AutocastCUDA"):
    torch.library.impl("vit_uwa::ms_deform_attn", _key, partial(_call_with_autocast, _forward))
