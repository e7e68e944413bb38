# The model of models/mask_rcnn.py from Detectron2's own parts, and the 1x recipe on UIIS.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  MASK_ON: True
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: 7
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NUM_CONV: 4
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask
DATASETS:
  TRAIN: ("uiis_train",)
  TEST: ("uiis_val",)
DATALOADER:
  NUM_WORKERS: 2
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  WEIGHT_DECAY_NORM: 0.0001
  WARMUP_ITERS: 500
  STEPS: (15752, 21659)
  MAX_ITER: 23628
  CLIP_GRADIENTS: # of each parameter, where the lazy configs clip the global norm
    ENABLED: True
    CLIP_TYPE: norm
    CLIP_VALUE: 35.0
