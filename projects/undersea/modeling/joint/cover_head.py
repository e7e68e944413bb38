"""A small semantic head, which classifies every pixel so that cover sums to 100%."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...labels.label_maps import IGNORE
from ..layers import make_conv_block, resize_like
from ..losses import dice_loss
from ..segmentor import SemanticHead
from .batch import LABEL_STRIDE, TrainingBatch


class CoverHead(SemanticHead):
    """Predicts class logits at stride 8, from a backbone's last three maps.

    Args:
        other_classes: the names of the classes that follow the detector's, such as water.
        num_classes: the detector's number of classes.
        sparse_labels: only a few points of each image have a label.
        exclusive_classes: labels whose objects are boxed wherever the class is labelled, so that
            boxes alone show which pixels are not of that class.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        other_classes: Sequence[str],
        channels: int = 96,
        sparse_labels: bool = False,
        exclusive_classes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.other_classes = list(other_classes)
        self.sparse_labels = sparse_labels
        self.exclusive_classes = list(exclusive_classes)
        self.laterals = nn.ModuleList(
            make_conv_block(in_channels, channels, size) for size in (1, 3, 3)
        )
        self.scene = nn.Conv2d(channels, channels, 1)
        self.output = make_conv_block(channels, channels, 3)
        self.classifier = nn.Conv2d(channels, num_classes + len(other_classes), 1)
        nn.init.normal_(self.classifier.weight, std=0.01)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.laterals, maps[-3:], strict=True)
        fine, middle, coarse = (conv(level) for conv, level in pairs)
        # Whether rock is a reef or a wreck often depends on the global context.
        coarse = coarse + self.scene(coarse.mean((2, 3), keepdim=True))
        middle = middle + resize_like(coarse, middle)
        return self.classifier(self.output(fine + resize_like(middle, fine)))

    def losses(self, maps: Sequence[Tensor], targets: Tensor) -> dict[str, Tensor]:
        # Twice the logits' resolution is sufficient for boundaries.
        targets = targets[:, 1::LABEL_STRIDE, 1::LABEL_STRIDE]
        return self._compare_logits(resize_like(self(maps).float().contiguous(), targets), targets)

    def compute_partial_losses(
        self, maps: Sequence[Tensor], batch: TrainingBatch
    ) -> dict[str, Tensor]:
        """Return the losses against the label maps, and against the absence of boxes."""
        logits = resize_like(self(maps).float().contiguous(), batch.sem_seg)
        losses = self._compare_logits(logits, batch.sem_seg.long())
        if self.exclusive_classes:
            is_absent = torch.zeros_like(logits, dtype=torch.bool)
            for label in self.exclusive_classes:
                is_absent[:, label] = ~batch.unlabelled[:, label] & ~_fill_boxes(batch, label)
            allowed_logits = logits.masked_fill(is_absent, -torch.inf)
            entropy = logits.logsumexp(1) - allowed_logits.logsumexp(1)
            losses["loss_cover_absent"] = (entropy * (batch.sem_seg == IGNORE)).mean()
        return losses

    def _compare_logits(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        entropy = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none").sum()
        # Dividing by at least one image's pixels limits the weight of a few labelled ones.
        min_pixels = 1 if self.sparse_labels else targets[0].numel()
        pixel_count = torch.count_nonzero(targets != IGNORE).clamp(min=min_pixels)
        return {
            "loss_cover": entropy / pixel_count,
            "loss_cover_dice": dice_loss(logits, targets) / 2,
        }


def _fill_boxes(batch: TrainingBatch, label: int) -> Tensor:
    """Return a mask of the shape of ``batch.sem_seg``, true in the boxes of class ``label``."""
    x1, y1, x2, y2 = (batch.boxes / LABEL_STRIDE).unsqueeze(-1).unbind(2)
    rows, columns = (torch.arange(side, device=x1.device) for side in batch.sem_seg.shape[1:])
    in_rows = (rows + 1 > y1) & (rows < y2) & (batch.classes == label)[..., None]
    in_columns = (columns + 1 > x1) & (columns < x2)
    return in_rows.float().mT @ in_columns.float() > 0
