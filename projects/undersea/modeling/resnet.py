"""Detectron2's ResNet, configured like torchvision's in the published detectors."""

import torch
import torch.nn.functional as F
from detectron2.modeling import ResNet
from detectron2.modeling.backbone import BasicStem
from torch import Tensor, nn

from ..errors import InputError


class FixedStatsBatchNorm(nn.Module):
    """Batch norm whose statistics are fixed. Unlike in ``FrozenBN``, its scale and shift train."""

    running_mean: Tensor
    running_var: Tensor
    eps = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def resnet(depth: int = 50, freeze_at: int = 2, norm: str | None = None) -> ResNet:
    """Build a ResNet that strides in its 3×3 convolutions and outputs res2 to res5.

    Args:
        freeze_at: 1 freezes the stem, 2 res2 as well, and so on.
        norm: one of Detectron2's names, such as "GN" to train from scratch. By default the
            pretrained statistics are kept.
    """
    if depth not in (18, 34, 50, 101, 152):
        raise InputError(f"a ResNet's depth must be 18, 34, 50, 101 or 152, got {depth}")
    norm_layer = norm or FixedStatsBatchNorm
    return ResNet(
        BasicStem(norm=norm_layer),
        ResNet.make_default_stages(depth, norm=norm_layer),
        out_features=["res2", "res3", "res4", "res5"],
        freeze_at=freeze_at,
    )
