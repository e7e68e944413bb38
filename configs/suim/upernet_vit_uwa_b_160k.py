from ..common.models.vit_uwa import use_vit_uwa
from .upernet_vit_uwa_t_160k import dataloader, lr_multiplier, model, optimizer, train

use_vit_uwa(model, train, "B")
optimizer.lr = "${scaled_rate:6e-5,2,0.5}"
