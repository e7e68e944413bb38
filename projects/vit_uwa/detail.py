"""The detail aware module (DAM, Eq. 4-5): a CNN pyramid that ends in difference convolutions."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import BasicBlock
from torch import Tensor, nn

_ROTATED_TAPS = [3, 0, 1, 6, 4, 2, 7, 8, 5]  # the paper's π, with taps numbered in row-major order


def _rotate_taps(kernel: Tensor) -> Tensor:
    taps = kernel.flatten(2).unbind(2)  # indexing by the list would copy it to the device
    return torch.stack([taps[index] for index in _ROTATED_TAPS], dim=2).unflatten(2, (3, 3))


def _sum_taps_at_centre(kernel: Tensor) -> Tensor:
    return F.pad(kernel.sum((2, 3), keepdim=True), (1, 1, 1, 1))


# The term that each type of difference convolution subtracts from its kernel.
DIFFERENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "angular": _rotate_taps,
    "central": _sum_taps_at_centre,
}


class DifferenceConv(nn.Module):
    """HFDConv: a standard 3×3 convolution plus difference convolutions, run as one kernel.

    Args:
        differences: names from :data:`DIFFERENCES`.
        theta: the weight of the subtracted term.
    """

    def __init__(
        self, in_channels: int, out_channels: int, differences: Sequence[str], theta: float
    ) -> None:
        super().__init__()
        self.theta = theta
        self.ordinary = Conv2d(in_channels, out_channels, 3, padding=1)
        self.differences = nn.ModuleDict(
            {name: nn.Conv2d(in_channels, out_channels, 3, padding=1) for name in differences}
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.differences:
            return self.ordinary(x)
        return F.conv2d(x, *self._merge_branches(), padding=1)

    def fold(self) -> None:
        """Merge the branches permanently, for inference."""
        self.ordinary.weight.data, self.ordinary.bias.data = self._merge_branches()
        self.differences.clear()

    def _merge_branches(self) -> tuple[Tensor, Tensor]:
        conv: Any = self.ordinary
        weight, bias = conv.weight, conv.bias
        for name, conv in self.differences.items():
            weight = weight + conv.weight - self.theta * DIFFERENCES[name](conv.weight)
            bias = bias + conv.bias
        return weight, bias


class DetailPyramid(nn.Module):
    """Computes four maps at strides 4, 8, 16 and 32, with the channels ``out_channels``.

    Args:
        width: the channels at stride 4, before the last convolution.
        differences, theta: see :class:`DifferenceConv`. With ``None`` for ``differences``, the
            last convolutions are 1×1, which makes this ViT-Adapter's spatial prior module.
        norm: creates a normalisation layer for a number of channels.
        finest: if false, the first map is ``None``, and its last convolution is frozen.
        num_blocks: residual blocks at each of the last three strides. The paper has none.
    """

    def __init__(
        self,
        width: int,
        out_channels: Sequence[int],
        differences: Sequence[str] | None,
        theta: float,
        finest: bool = True,
        norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
        num_blocks: int = 0,
    ) -> None:
        super().__init__()

        def make_conv(in_width: int, out_width: int, stride: int) -> Conv2d:
            return Conv2d(
                in_width,
                out_width,
                3,
                stride,
                1,
                bias=False,
                norm=norm(out_width),
                activation=F.relu_,
            )

        widths = [width, 2 * width, 4 * width, 4 * width]
        stem = nn.Sequential(
            make_conv(3, width, stride=2),
            make_conv(width, width, stride=1),
            make_conv(width, width, stride=1),
            nn.MaxPool2d(3, stride=2, padding=1),
        )
        downsamples = [make_conv(*pair, stride=2) for pair in pairwise(widths)]
        self.levels = nn.ModuleList([stem, *downsamples])
        self.blocks = nn.ModuleList(
            nn.Sequential(*(BasicBlock(channels, channels, norm=norm) for _ in range(count)))
            for channels, count in zip(widths, [0, *[num_blocks] * 3], strict=True)
        )
        self.outputs = nn.ModuleList(
            nn.Conv2d(in_width, out_width, 1)
            if differences is None
            else DifferenceConv(in_width, out_width, differences, theta)
            for in_width, out_width in zip(widths, out_channels, strict=True)
        )
        self.finest = finest
        self.outputs[0].requires_grad_(finest)

    def forward(self, x: Tensor) -> list[Any]:
        maps: list[Tensor | None] = []
        for level, blocks, output in zip(self.levels, self.blocks, self.outputs, strict=True):
            x = blocks(level(x))
            maps.append(output(x) if maps or self.finest else None)
        return maps
