from ..common.models.one_stage import model
from ..common.models.vit_uwa import use_vit_uwa
from .mask_rcnn_vit_uwa_s_3x import dataloader, lr_multiplier, optimizer, train

use_vit_uwa(model, train, "S")
model.backbone.bottom_up.finest = False
