from ..common.models.cascade import use_cascade
from .mask_rcnn_vit_uwa_s_3x import dataloader, lr_multiplier, model, optimizer, train

_heads = model.roi_heads
_heads.box_head.update(conv_dims=[256] * 4, conv_norm="BN", fc_dims=[1024])
_heads.box_predictor.input_shape.channels = "${...box_head.fc_dims[0]}"
_heads.box_predictor.update(box_reg_loss_type="giou", loss_weight=dict(loss_box_reg=10.0))
use_cascade(model)
