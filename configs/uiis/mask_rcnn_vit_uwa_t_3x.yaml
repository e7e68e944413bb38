# The model of mask_rcnn_vit_uwa_t_3x.py. DefaultTrainer has only SGD, and the paper uses AdamW.
_BASE_: ../common/Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: timm/deit_tiny_patch16_224.fb_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_vit_uwa_fpn_backbone
  VIT_UWA:
    SIZE: T
INPUT:
  MIN_SIZE_TRAIN: (480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800)
SOLVER:
  STEPS: (53163, 64977)
  MAX_ITER: 70884
