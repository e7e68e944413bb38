"""The plain ViT, whose tokens after each stage are resized to make the four maps."""

from .upernet_vit_uwa_t_short import dataloader, lr_multiplier, model, optimizer, train

model.backbone.update(high_pass=None, detail_width=0)
