"""Point sampling of a feature map inside boxes, for the MFRM."""

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes
from torch import Tensor


def to_rois(boxes: list[Boxes]) -> Tensor:
    """Return (R, 5): the ``boxes`` of all images, each preceded by the index of its image.

    Unlike Detectron2's ``convert_boxes_to_pooler_format``, it does not synchronize with the host.
    """
    return torch.cat([F.pad(image.tensor, (1, 0), value=i) for i, image in enumerate(boxes)])


def sample_boxes(features: Tensor, rois: Tensor, size: int, stride: int) -> Tensor:
    """Sample each box on a ``size``×``size`` grid, bilinearly, with zeros outside the map.

    RoIAlign would repeat the map's edge instead, and average over large boxes.

    Args:
        features: (B, C, H, W), at a stride of ``stride`` pixels.
        rois: (R, 5), each an image index and x1, y1, x2, y2 in pixels.

    Returns:
        (R, C, size, size).
    """
    _, channels, height, width = features.shape
    images, x1, y1, x2, y2 = rois.float().unbind(1)
    rows, row_weights = _compute_taps(y1 / stride, y2 / stride, size, height)
    columns, column_weights = _compute_taps(x1 / stride, x2 / stride, size, width)
    rows = rows + images.long()[:, None, None] * height

    cells = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    samples = F.embedding_bag(
        cells.view(-1, 4),
        features.permute(0, 2, 3, 1).reshape(-1, channels).contiguous(),
        mode="sum",
        per_sample_weights=weights.view(-1, 4).to(features.dtype),
    )
    return samples.view(-1, size, size, channels).permute(0, 3, 1, 2)


def _compute_taps(start: Tensor, end: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """Return the two cells around each sample on one axis, and their weights: both (R, size, 2)."""
    steps = (torch.arange(size, device=start.device) + 0.5) / size
    points = (start[:, None] + steps * (end - start)[:, None] - 0.5).unsqueeze(-1)
    cells = points.floor() + torch.arange(2, device=start.device)
    weights = (1 - (points - cells).abs()) * ((cells >= 0) & (cells < length))
    return cells.long().clamp(0, length - 1), weights
