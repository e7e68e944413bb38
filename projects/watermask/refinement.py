"""A stage of the multi-level feature refinement module (MFRM).

Shapes: R boxes, C channels, M×M cells per box.
"""

import torch
from torch import Tensor, nn

from .sampling import sample_boxes


class DilatedContext(nn.Module):
    """Sums three dilated convolutions and the global average of each box."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)
            for dilation in (1, 3, 5)
        )
        self.merge = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        context = x.mean((2, 3), keepdim=True)
        for branch in self.branches:
            context = context + branch(x).relu_()
        return self.merge(context).relu_()


class RefinementStage(nn.Module):
    """Predicts a mask from a box's features, then refines them with it and with the fine map.

    Args:
        channels: the number of input channels. The stage returns half as many.
        fine_channels: the channels of the fine map, or 0 if there is none.
        fine_stride: the stride of the fine map, in pixels.
    """

    def __init__(
        self, channels: int, num_classes: int, fine_channels: int, fine_stride: int
    ) -> None:
        super().__init__()
        self.fine_stride = fine_stride
        self.predictor = nn.Conv2d(channels, num_classes, 1)
        self.fine_projection = nn.Conv2d(fine_channels, channels, 1) if fine_channels else None
        self.fuse = nn.Conv2d((2 if fine_channels else 1) * channels + 1, channels, 1)
        self.context = DilatedContext(channels)
        self.reduce = nn.Conv2d(channels, channels // 2 - 1, 1)

    def forward(
        self, x: Tensor, fine_map: Tensor | None, rois: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return features (R, C/2, M, M), and logits (R, 1, M, M) for the classes ``labels``."""
        logits = self.predictor(x).gather(1, labels.view(-1, 1, 1, 1).expand(-1, 1, *x.shape[2:]))
        mask = logits.sigmoid()

        sources = [x, mask]
        if self.fine_projection is not None:
            projected = self.fine_projection(fine_map).relu_()
            sources.insert(1, sample_boxes(projected, rois, x.shape[-1], self.fine_stride))

        x = self.context(self.fuse(_concat_channels(*sources)).relu_())
        return _concat_channels(self.reduce(x).relu_(), mask), logits


def _concat_channels(*maps: Tensor) -> Tensor:
    """Concatenate in channels-last layout, which ``cat`` drops if a map has one channel."""
    channels_last = [features.permute(0, 2, 3, 1) for features in maps]
    return torch.cat(channels_last, dim=-1).permute(0, 3, 1, 2)
