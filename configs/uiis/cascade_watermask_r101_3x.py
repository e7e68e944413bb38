from ..common.models.cascade import use_cascade
from .watermask_r101_3x import dataloader, lr_multiplier, model, optimizer, train

model.roi_heads.box_predictor.update(cls_agnostic_bbox_reg=True, smooth_l1_beta=1.0)
model.roi_heads.mask_head.num_heads = 1  # which gives the paper's 107.0 M parameters
use_cascade(model)
