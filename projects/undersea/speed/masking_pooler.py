"""RoIAlign over a pyramid without synchronization, for a GPU."""

import torch
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from watermask.sampling import to_rois

from ..modeling import RoIAlignPooler


class MaskingPooler(RoIAlignPooler):
    """Pools all boxes on every level, with those of other levels emptied so that they pool to 0.

    Indexing each level's boxes would synchronize with the device.
    """

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        rois = to_rois(box_lists)
        levels = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        is_on_level = levels == torch.arange(len(x), device=levels.device)[:, None]
        maps = [level.to(torch.float32, memory_format=torch.contiguous_format) for level in x]
        level_rois = rois.where(is_on_level[..., None], 0)
        level_inputs = zip(self.level_poolers, maps, level_rois, strict=True)
        pooled = [pooler(level, boxes) for pooler, level, boxes in level_inputs]
        return sum(pooled[1:], pooled[0])
