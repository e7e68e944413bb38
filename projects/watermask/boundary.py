"""The boundary mask strategy (BMS, Eq. 3-5) and the boundary learning loss (BLL, Eq. 6).

A mask's interior comes from the coarser prediction, which has more context, and its boundary
from the finer one, which is trained on boundaries only. All maps are (R, 1, M, M).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TRAINING_WINDOW = 7
INFERENCE_WINDOW = 9
THRESHOLD = 0.15  # the paper's μ


def find_boundary(masks: Tensor, window: int, threshold: float = THRESHOLD) -> Tensor:
    """Return where binary ``masks`` differ from the mean of their ``window``×``window`` pixels.

    This is the paper's Laplacian. With its zero padding, foreground on the border is boundary too.
    """
    masks = masks.float()
    local_mean = F.avg_pool2d(masks, window, stride=1, padding=window // 2)
    return (masks - local_mean).abs() > threshold


def upsample_2x(maps: Tensor) -> Tensor:
    """Upsample ``maps`` by 2, bilinearly and with aligned corners."""
    return F.interpolate(maps.float(), scale_factor=2, mode="bilinear", align_corners=True)


def merge_at_boundary(
    coarse: Tensor, fine: Tensor, window: int = INFERENCE_WINDOW, threshold: float = THRESHOLD
) -> Tensor:
    """Return logits that are ``fine`` on the boundary of ``coarse``, and ``coarse`` elsewhere."""
    is_boundary = upsample_2x(find_boundary(coarse >= 0, window, threshold)) >= 0.5
    return torch.where(is_boundary, fine, upsample_2x(coarse))


def find_training_boundary(
    coarse: Tensor,
    coarse_target: Tensor,
    window: int = TRAINING_WINDOW,
    threshold: float = THRESHOLD,
) -> Tensor:
    """Return the pixels of the BLL: the predicted and the ground-truth coarse boundaries."""
    predicted = find_boundary(coarse >= 0, window, threshold)
    return upsample_2x(predicted | find_boundary(coarse_target, window, threshold)) >= 0.5
