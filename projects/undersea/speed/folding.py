"""Folding of consecutive linear operations into one."""

from typing import Any

from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from vit_uwa.detail import DifferenceConv

from ..modeling.resnet import FixedStatsBatchNorm


def fold_layers(model: nn.Module) -> None:
    """Fold every norm into its convolution, and merge the branches of each HFDConv."""
    for module in list(model.modules()):
        if isinstance(module, DifferenceConv):
            module.fold()
    for conv in model.modules():
        # Another subclass may apply its `norm` in another way.
        is_known = type(conv).__module__.startswith(("detectron2.", f"{__package__}."))
        if is_known and isinstance(conv, nn.Conv2d) and is_affine(getattr(conv, "norm", None)):
            weight, bias = fuse_conv_norm(conv)
            conv.weight, conv.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
            conv.norm = None  # type: ignore[assignment]


def is_affine(norm: nn.Module | None) -> bool:
    """Return whether ``norm`` only scales and shifts each channel, independently of the input."""
    if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
        return norm.track_running_stats and norm.affine and not norm.training
    return isinstance(norm, FixedStatsBatchNorm | FrozenBatchNorm2d)


def fuse_conv_norm(conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of ``conv`` followed by ``conv.norm``, differentiable in both."""
    norm: Any = conv.norm
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    return conv.weight * scale.view(-1, 1, 1, 1), norm.bias + offset * scale
