# The model of watermask_vit_uwa_t_3x.py.
_BASE_: mask_rcnn_vit_uwa_t_3x.yaml
MODEL:
  ROI_HEADS:
    NAME: WaterMaskROIHeads
  ROI_MASK_HEAD:
    NAME: WaterMaskHead
  WATERMASK:
    NUM_HEADS: 2
