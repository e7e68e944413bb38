from detectron2.config import LazyCall as L
from detectron2.modeling import StandardROIHeads

from undersea.config.loading import get_target
from watermask import WaterMaskHead, WaterMaskROIHeads


def use_watermask(model, num_heads=1):
    """Use WaterMask's mask head. ``num_heads`` is 1 in the published 1× models, and 2 in the 3×."""
    heads = model.roi_heads
    heads.mask_head = L(WaterMaskHead)(
        input_shape=heads.mask_head.input_shape,
        num_classes="${..num_classes}",
        channels="${model.backbone.out_channels}",
        patch_size=3,
        num_neighbours=11,
        num_heads=num_heads,
    )
    if get_target(heads) is StandardROIHeads:
        heads._target_ = WaterMaskROIHeads
    elif get_target(heads) is not WaterMaskROIHeads:  # such as Detectron2's CascadeROIHeads
        heads.mask_head.pooler, heads.mask_pooler = heads.mask_pooler, None
