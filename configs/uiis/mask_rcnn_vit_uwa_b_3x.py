from ..common.models.vit_uwa import use_vit_uwa
from .mask_rcnn_vit_uwa_t_3x import dataloader, lr_multiplier, model, optimizer, train

use_vit_uwa(model, train, "B")
