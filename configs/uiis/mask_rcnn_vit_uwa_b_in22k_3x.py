from ..common.optim import use_layer_decay
from .mask_rcnn_vit_uwa_b_3x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.drop_path = 0.2
model.backbone.bottom_up.vit.update(drop_path=0.2, pretrained_grid=24)
use_layer_decay(optimizer, 0.65)
train.init_checkpoint = "timm/vit_base_patch16_384.augreg_in21k_ft_in1k"
