"""Layers that several models use: variants of Detectron2's, and building blocks for heads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling import FPN, FastRCNNOutputLayers
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.structures import Boxes
from torch import Tensor, nn


class BoxPredictor(FastRCNNOutputLayers):
    """Runs in float32 under mixed precision, where scores would tie and boxes lose precision."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class RoIAlignPooler(ROIPooler):
    """Aligned, adaptive RoIAlign that keeps boxes in float32 under mixed precision."""

    def __init__(self, output_size: int, strides: Sequence[int] = (4, 8, 16, 32)) -> None:
        super().__init__(output_size, [1 / stride for stride in strides], 0, "ROIAlignV2")

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        # Detectron2 casts boxes to the features' type, and bfloat16 has a step of 8 px above 1024.
        return super().forward([level.float() for level in x], box_lists)


class XavierFPN(FPN):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for conv in (*self.lateral_convs, *self.output_convs):
            nn.init.xavier_uniform_(conv.weight)


class XavierBoxHead(FastRCNNConvFCHead):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for layer in self.fcs:
            nn.init.xavier_uniform_(layer.weight)


def make_conv_block(
    in_channels: int, out_channels: int, size: int, batch_norm: bool = False
) -> Conv2d:
    """Return a convolution with a ReLU, and either batch norm or a one-group ``GroupNorm``."""
    norm = nn.BatchNorm2d(out_channels) if batch_norm else nn.GroupNorm(1, out_channels)
    return Conv2d(
        in_channels, out_channels, size, 1, size // 2, bias=False, norm=norm, activation=F.relu_
    )


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    # An exported graph must resize even where the traced sizes happened to be equal.
    if not torch.compiler.is_exporting() and x.shape[-2:] == like.shape[-2:]:
        return x
    return F.interpolate(x, like.shape[-2:], mode="bilinear")
