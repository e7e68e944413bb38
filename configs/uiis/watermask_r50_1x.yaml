# The model of watermask_r50_1x.py.
_BASE_: ../common/Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: timm/resnet50.tv_in1k
  PIXEL_MEAN: [81.236, 113.761, 117.095]
  PIXEL_STD: [60.598, 58.471, 62.821]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  ROI_HEADS:
    NAME: WaterMaskROIHeads
  ROI_MASK_HEAD:
    NAME: WaterMaskHead
