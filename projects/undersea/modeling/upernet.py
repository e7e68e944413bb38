"""UperNet (Xiao et al., ECCV 2018) with its auxiliary head, as MMSegmentation builds it."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from ..errors import InputError
from ..labels.label_maps import IGNORE
from .layers import make_conv_block, resize_like
from .losses import dice_loss
from .segmentor import SemanticHead


class UperNetHead(SemanticHead):
    """Predicts class logits at the finest stride of four maps, which are ordered finest first.

    Args:
        in_channels: the channels of each map.
        pool_sizes: the output sizes of the pyramid pooling module, on the coarsest map.
        dice_weight: the weight of a class-balanced Dice loss, which is not in the paper.
        batch_norm: if false, a one-group ``GroupNorm`` is used, which suits very small batches.
        sparse_labels: only a few points have a label, so the loss is averaged over those.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        channels: int = 512,
        pool_sizes: Sequence[int] = (1, 2, 3, 6),
        auxiliary_channels: int = 256,
        auxiliary_weight: float = 0.4,
        dice_weight: float = 0.0,
        batch_norm: bool = True,
        sparse_labels: bool = False,
    ) -> None:
        super().__init__()
        self.auxiliary_weight = auxiliary_weight
        self.dice_weight = dice_weight
        self.sparse_labels = sparse_labels
        make_conv = partial(_make_conv, batch_norm=batch_norm)
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), make_conv(in_channels, channels, 1))
            for size in pool_sizes
        )
        self.bottleneck = make_conv(in_channels + len(pool_sizes) * channels, channels, 3)
        self.laterals = nn.ModuleList(make_conv(in_channels, channels, 1) for _ in range(3))
        self.outputs = nn.ModuleList(make_conv(channels, channels, 3) for _ in range(3))
        self.classifier = _make_classifier(make_conv(4 * channels, channels, 3), num_classes)
        self.auxiliary = _make_classifier(
            make_conv(in_channels, auxiliary_channels, 3), num_classes
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer, coarsest = maps
        pooled = [resize_like(pool(coarsest), coarsest) for pool in self.pools]
        x = self.bottleneck(torch.cat([coarsest, *pooled], dim=1))

        levels = [x]
        for level, lateral, output in [*zip(finer, self.laterals, self.outputs, strict=True)][::-1]:
            x = lateral(level) + resize_like(x, level)
            levels.insert(0, output(x))
        return self.classifier(torch.cat([resize_like(level, x) for level in levels], dim=1))

    def losses(self, maps: Sequence[Tensor], targets: Tensor) -> dict[str, Tensor]:
        """Return the cross-entropy of both heads, and the Dice loss if it has a weight."""
        if self.training and len(targets) < 2 and type(self.bottleneck.norm) is nn.BatchNorm2d:
            raise InputError(
                f"UperNet's batch norm after global pooling needs two images per forward pass, got "
                f"{len(targets)}. Increase the batch size, or set model.head.batch_norm=false"
            )
        auxiliary = _compute_cross_entropy(self.auxiliary(maps[2]), targets)
        logits = self(maps)
        losses = {
            "loss_sem_seg": _compute_cross_entropy(logits, targets),
            "loss_auxiliary": self.auxiliary_weight * auxiliary,
        }
        if self.sparse_labels:
            fraction = torch.count_nonzero(targets != IGNORE).clamp(min=1) / targets.numel()
            losses = {name: loss / fraction for name, loss in losses.items()}
        if self.dice_weight:
            losses["loss_dice"] = self.dice_weight * dice_loss(logits, targets)
        return losses


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over all pixels. As published, ignored ones count as zero."""
    logits = resize_like(logits.float().contiguous(), targets)
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none").mean()


def _make_conv(in_channels: int, out_channels: int, size: int, batch_norm: bool) -> Conv2d:
    conv = make_conv_block(in_channels, out_channels, size, batch_norm)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _make_classifier(hidden: Conv2d, num_classes: int) -> nn.Sequential:
    logits = Conv2d(hidden.out_channels, num_classes, 1)
    nn.init.normal_(logits.weight, std=0.01)
    nn.init.zeros_(logits.bias)
    return nn.Sequential(hidden, nn.Dropout2d(0.1), logits)
