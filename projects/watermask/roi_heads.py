"""RoI heads that pass the pyramid's finest level to WaterMask's head."""

from typing import Any

from detectron2.config import configurable
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads import select_foreground_proposals
from detectron2.structures import Instances
from torch import Tensor


@ROI_HEADS_REGISTRY.register()
class WaterMaskROIHeads(StandardROIHeads):
    """:class:`StandardROIHeads` for a :class:`WaterMaskHead`.

    Args:
        fine_feature: the name of the finest level, if it is not the first of ``mask_in_features``.
    """

    @configurable
    def __init__(self, *, fine_feature: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fine_feature = fine_feature

    def get_fine_map(self, features: dict[str, Tensor]) -> Tensor:
        return features[self.fine_feature or self.mask_in_features[0]]

    def _forward_mask(
        self, features: dict[str, Tensor], instances: list[Instances]
    ) -> dict[str, Tensor] | list[Instances]:
        if not self.mask_on:
            return {} if self.training else instances
        if self.training:
            instances, _ = select_foreground_proposals(instances, self.num_classes)
        levels = [features[name] for name in self.mask_in_features]
        boxes = [image.proposal_boxes if self.training else image.pred_boxes for image in instances]
        return self.mask_head(
            self.mask_pooler(levels, boxes), self.get_fine_map(features), instances
        )
