"""ViT-Adapter, the paper's baseline: ViT-UWA without its prior and its difference convolutions."""

from .upernet_vit_uwa_t_short import dataloader, lr_multiplier, model, optimizer, train

model.backbone.update(high_pass=None, differences=None)
