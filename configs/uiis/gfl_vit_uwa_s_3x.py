from undersea.modeling import GFLHead

from .atss_vit_uwa_s_3x import dataloader, lr_multiplier, model, optimizer, train

model.head._target_ = GFLHead
