from ..common.models.cascade import use_cascade
from .mask_rcnn_r101_3x import dataloader, lr_multiplier, model, optimizer, train

model.roi_heads.box_predictor.update(cls_agnostic_bbox_reg=True, smooth_l1_beta=1.0)
use_cascade(model)
