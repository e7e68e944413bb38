"""The meta-architecture for semantic segmentation, with sliding-window and multi-scale testing."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from detectron2.structures import ImageList
from torch import Tensor, nn

from vit_uwa.tracing import pin_size

from ..labels.label_maps import IGNORE
from .padding import upload
from .rcnn import get_output_size
from .tta import has_views, make_views


class SemanticHead(nn.Module):
    """Maps a backbone's feature maps, finest first, to class scores at any stride."""

    def to_logits(self, scores: Tensor) -> Tensor:
        """Convert ``scores``, averaged over windows, to logits. By default they are logits."""
        return scores

    def losses(self, maps: Sequence[Tensor], targets: Tensor) -> dict[str, Tensor]:
        """Return the losses against ``targets`` (B, H, W), where :data:`IGNORE` is unlabelled."""
        raise NotImplementedError


class Segmentor(nn.Module):
    """Trains on crops of one size, and labels an image by sliding a window of that size over it.

    Inputs are Detectron2's, and each output is ``{"sem_seg": logits}``, (classes, H, W). An input
    may also have ``"scales"``, pairs of a resized image and its weight: the probabilities are
    then averaged over those.

    Args:
        window_stride: by default two thirds of the window.
        flip: in inference, also average over the flipped image.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        backbone: Backbone,
        head: SemanticHead,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        window_size: int = 512,
        window_stride: int | None = None,
        flip: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.flip = flip
        self.window_size = window_size
        self.window_stride = min(window_stride or 2 * window_size // 3, window_size)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)

    def forward(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        if not self.training:
            return [{"sem_seg": self._predict(request)} for request in inputs]
        return self.losses(*self.collate(inputs))

    def collate(self, inputs: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
        """Return a batch's images and labels, padded to the window and on the model's device."""
        images = [self.normalize(sample["image"]) for sample in inputs]
        labels = [upload(sample["sem_seg"], images[0].device) for sample in inputs]
        batch = ImageList.from_tensors(images, self.window_size).tensor
        return batch, ImageList.from_tensors(labels, self.window_size, IGNORE).tensor.long()

    def losses(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return self.head.losses(list(self.backbone(images).values()), targets)

    def normalize(self, image: Tensor) -> Tensor:
        return (upload(image, self.pixel_mean.device) - self.pixel_mean) / self.pixel_std

    def slide_window(self, image: Tensor) -> Tensor:
        """Return scores (1, classes, H, W) for an image (3, H, W), averaged over its windows."""
        image = pin_size(self.normalize(image)[None])
        total, counts = torch.empty(0), torch.zeros_like(image[0, 0])
        for rows, columns in product(*map(self._make_windows, image.shape[2:])):
            logits = self._predict_window(image[..., rows, columns])
            if total.numel() == 0:  # the number of classes is known only from the first window
                total = logits.new_zeros(*logits.shape[:2], *counts.shape)
            total[..., rows, columns] += logits
            counts[rows, columns] += 1
        return total / counts

    def _predict(self, request: dict[str, Any]) -> Tensor:
        size = get_output_size(request)

        def predict_logits(image: Tensor, is_flipped: bool = False) -> Tensor:
            scores = self.slide_window(image).flip(3) if is_flipped else self.slide_window(image)
            return self.head.to_logits(F.interpolate(scores, size, mode="bilinear")[0])

        if not has_views(request, self.flip):
            return predict_logits(request["image"])
        mean = torch.zeros(())
        for image, is_flipped, weight in make_views(request, self.flip):
            mean = predict_logits(image, is_flipped).softmax(0).mul_(weight).add_(mean)
        return mean.log_()

    def _make_windows(self, length: int) -> list[slice]:
        """Return the windows along one axis. The last is shifted to end at the border."""
        last = max(length - self.window_size, 0)
        starts = [*range(0, last, self.window_stride), last]
        return [slice(start, start + self.window_size) for start in starts]

    def _predict_window(self, window: Tensor) -> Tensor:
        height, width = window.shape[2:]
        padded = ImageList.from_tensors(list(window), self.backbone.size_divisibility).tensor
        logits = self.head(list(self.backbone(padded).values())).float().contiguous()
        return F.interpolate(logits, padded.shape[2:], mode="bilinear")[..., :height, :width]
