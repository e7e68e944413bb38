"""Calls of the attention layer and of third-party operators, each through its public interface.

Third-party packages are imported on use, so a missing one affects only its own checks.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from undersea.engine.environment import autocast
from vit_uwa.deformable import compute_cell_centres
from vit_uwa.ops.reference import ms_deform_attn_reference

from ..speed.synthetic_inputs import AttentionShape, ForwardCall, make_operator_call

CallFactory = Callable[[AttentionShape, torch.device, torch.dtype], ForwardCall]

make_grid_sample_call = partial(make_operator_call, operator=ms_deform_attn_reference)


def make_detr_call(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> ForwardCall:
    from torch_ms_deform_attn import ms_deform_attn as detr

    value, *samples = inputs = [operand.to(dtype) for operand in shape.make_operands(device)]
    return ForwardCall(partial(detr, value, *_make_level_table(shape, device), *samples), inputs)


def make_deformops_call(
    shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> ForwardCall:
    from deformops.registry import msda

    value, locations, weights = shape.make_operands(device)
    # deformops requires the weights to have the dtype of the values.
    value, *samples = inputs = [value.to(dtype), locations, weights.to(dtype)]
    return ForwardCall(partial(msda, value, *_make_level_table(shape, device), *samples), inputs)


def make_layer_call(
    shape: AttentionShape, device: torch.device, dtype: torch.dtype, compiled: bool = False
) -> ForwardCall:
    layer, queries, source = shape.make_layer(device)
    forward = _wrap_layer(layer, device, dtype, compiled)
    return ForwardCall(
        partial(forward, queries, source, shape.query_grids, shape.level_grids),
        [queries, source, *layer.parameters()],
    )


def make_deformops_layer_call(
    shape: AttentionShape, device: torch.device, dtype: torch.dtype, compiled: bool = False
) -> ForwardCall:
    from deformops.nn import MultiScaleDeformAttn2d

    original, queries, source = shape.make_layer(device)
    head_count, level_count, point_count = original.sample_shape
    layer = MultiScaleDeformAttn2d(
        original.value_proj.out_features,
        num_heads=head_count,
        num_levels=level_count,
        num_points=point_count,
    )
    # Sharing the linear layers lets the values be narrower than the queries, as in B and L.
    layer.proj_offset, layer.proj_weights = original.sampling_offsets, original.attention_weights
    layer.proj_value, layer.proj_output = original.value_proj, original.output_proj
    centres = compute_cell_centres(shape.query_grids, device)
    reference_points = centres[None, :, None].expand(-1, -1, level_count, -1)
    forward = _wrap_layer(layer, device, dtype, compiled)
    return ForwardCall(
        partial(forward, queries, reference_points, source, *_make_level_table(shape, device)),
        [queries, source, *layer.parameters()],
    )


def _wrap_layer(
    layer: nn.Module, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Callable[..., Tensor]:
    if compiled:
        torch.compiler.reset()  # past the recompilation limit, the layer would run eagerly
        layer.compile(dynamic=False)
    return autocast(device, dtype)(layer)


def _make_level_table(shape: AttentionShape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each level's shape and the index of its first cell."""
    shapes = torch.tensor(shape.level_grids, device=device)
    cell_counts = shapes.prod(1)
    return shapes, cell_counts.cumsum(0) - cell_counts
