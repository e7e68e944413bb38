"""Equivalents, in standard ONNX operators, of the operations that cannot be exported directly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import ROIPooler
from onnxscript import opset18 as op
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import roi_align

OPSET = 18


@torch.library.custom_op("undersea::select", mutates_args=())
def select_boxes(
    boxes: Tensor, scores: Tensor, iou: float, min_score: Tensor, limit: Tensor
) -> Tensor:
    """Apply NMS within each group, and keep the ``limit`` highest scores of all groups.

    Args:
        boxes, scores: (G, N, 4) and (G, N), for G groups such as classes.

    Returns:
        (K + 1, 2): the group and the index of each box, by descending score. The last row is
        padding, so that no later operator receives an empty tensor.
    """
    raise NotImplementedError("this operator exists only in exported graphs")


@select_boxes.register_fake
def _(boxes: Tensor, scores: Tensor, iou: float, min_score: Tensor, limit: Tensor) -> Tensor:
    # The graph is valid for any count. Tracing only needs one that broadcasts with nothing.
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(min=3), 2, dtype=torch.int64)


def _translate_select_boxes(boxes: Any, scores: Any, iou: float, min_score: Any, limit: Any) -> Any:
    def make_ints(*values: int) -> Any:
        return op.Constant(value_ints=list(values))

    def make_floats(*values: float) -> Any:
        return op.Constant(value_floats=list(values))

    limit, min_score = op.Reshape(limit, make_ints(1)), op.Reshape(min_score, make_ints(1))
    as_batch = op.Unsqueeze(scores, make_ints(1))
    rows = op.NonMaxSuppression(boxes, as_batch, limit, make_floats(iou), min_score)
    rows = op.Gather(rows, make_ints(0, 2), axis=1)
    count = op.Min(op.Shape(rows, end=1), limit)
    # The padding row ranks last, and is always selected.
    padding = op.Unsqueeze(make_ints(0, 0), make_ints(0))
    ranks = op.Concat(op.GatherND(scores, rows), make_floats(-1e30), axis=0)
    _, order = op.TopK(ranks, op.Add(count, make_ints(1)), axis=0)
    return op.Gather(op.Concat(rows, padding, axis=0), order, axis=0)


TRANSLATIONS: dict[Any, Any] = {torch.ops.undersea.select.default: _translate_select_boxes}


def _embedding_bag(rows: Tensor, table: Tensor, per_sample_weights: Tensor, **_: Any) -> Tensor:
    """``embedding_bag`` for bags (N, K), which torch would export as a loop over them."""
    gathered = table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
    return (per_sample_weights[:, None] @ gathered)[:, 0]


def _rfft2(x: Tensor) -> Tensor:
    """``rfft2`` as matrix products, since few runtimes have ONNX's DFT for any size."""
    height, width = x.shape[-2:]
    (cos, sin), (half_cos, half_sin) = (
        _make_basis(height, height),
        _make_basis(width, width // 2 + 1),
    )
    real, imaginary = x @ half_cos, -(x @ half_sin)
    components = cos @ real + sin @ imaginary, cos @ imaginary - sin @ real
    return torch.view_as_complex(torch.stack(components, dim=-1))


def _irfft2(spectrum: Tensor, s: Sequence[int]) -> Tensor:
    height, width = s
    (cos, sin), (half_cos, half_sin) = (
        _make_basis(height, height),
        _make_basis(width, width // 2 + 1),
    )
    columns = torch.arange(width // 2 + 1)
    multiplicity = 1 + ((columns > 0) & (2 * columns < width)).float()  # counts the conjugate half
    real, imaginary = (values * multiplicity for values in torch.view_as_real(spectrum).unbind(-1))
    real, imaginary = cos @ real - sin @ imaginary, cos @ imaginary + sin @ real
    return (real @ half_cos.T - imaginary @ half_sin.T) / (height * width)


def _make_basis(length: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines (length, count) of the lowest frequencies."""
    steps = torch.arange(length)[:, None] * torch.arange(count) % torch.full((), length)
    angles = steps.float() * (2 * math.pi) / length
    return angles.cos(), angles.sin()


def _interpolate(x: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    """Antialiased bicubic resizing as matrix products. OpenVINO's operator gives other values."""
    if not (options["antialias"] and options["mode"] == "bicubic"):
        return F.interpolate(x, size, **options)

    def compute_weights(input_size: int, output_size: int) -> Tensor:
        scale = torch.full((), input_size, dtype=torch.float32) / output_size
        input_centres = torch.arange(input_size) + 0.5
        offsets = input_centres - (torch.arange(output_size)[:, None] + 0.5) * scale
        d = offsets.abs() / scale.clamp(min=1)
        near, far = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
        kernel = near.where(d < 1, far * (d < 2))
        return kernel / kernel.sum(1, keepdim=True)

    return compute_weights(x.shape[2], size[0]) @ x @ compute_weights(x.shape[3], size[1]).T


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.fft.rfft2: _rfft2,
    torch.fft.irfft2: _irfft2,
    F.embedding_bag: _embedding_bag,
    F.interpolate: _interpolate,
    # Detectron2's anchor generator omits `indexing`, which the exporter requires.
    torch.meshgrid: lambda *axes, indexing: torch.meshgrid(*axes, indexing=indexing or "ij"),
}


class ExportableFunctions(TorchFunctionMode):
    """Applies ``_REPLACEMENTS`` during tracing. Decomposing them later would trace again."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def pool_rois(pooler: ROIPooler, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return the output of ``pooler`` for one image, without sorting the boxes by level.

    The levels are stacked vertically, each with its border replicated as RoIAlign would read it.
    """
    padded = [F.pad(level, (1, 1, 1, 1), mode="replicate") for level in maps]
    width = padded[0].shape[3]
    canvas = torch.cat([F.pad(level, (0, width - level.shape[3])) for level in padded], dim=2)

    sides = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    levels = pooler.canonical_level + torch.log2(sides / pooler.canonical_box_size + 1e-8)
    levels = levels.floor().clamp(pooler.min_level, pooler.max_level)
    tops = torch.ones_like(levels)
    for level_index, level in enumerate(padded[:-1], pooler.min_level):
        tops = tops + (levels > level_index) * level.shape[2]
    corners = torch.stack([torch.ones_like(tops), tops] * 2, dim=1)
    rois = F.pad(boxes / 2 ** levels[:, None] + corners, (1, 0))
    return roi_align(canvas, rois, pooler.output_size, 1.0, 0, aligned=True)


class DynamicAvgPool(nn.Module):
    """``AdaptiveAvgPool2d`` as two matrix products, since ONNX has it only for fixed sizes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return self._make_bins(x.shape[2]) @ x @ self._make_bins(x.shape[3]).T

    def _make_bins(self, length: int) -> Tensor:
        cells, bins = torch.arange(length), torch.arange(self.size)[:, None]
        ends_after_start = (cells + 1) * self.size > bins * length
        inside = ends_after_start & (cells * self.size < (bins + 1) * length)
        return inside / inside.sum(1, keepdim=True)
