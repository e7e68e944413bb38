"""Mask2Former at its default width on BEiTv2-B, for a small GPU. The paper has no such row."""

from vit_uwa import SIZES as _SIZES

from .mask2former_beitv2_uwa_l_80k import dataloader, lr_multiplier, model, optimizer, train

model.update(window_size=512, window_stride=341)
model.backbone.update(_SIZES["B"].adapter)
model.backbone.vit.update(_SIZES["B"].vit)
model.head.update(width=256, num_heads=8, hidden=1024, num_queries=100)
train.init_checkpoint = "timm/beitv2_base_patch16_224.in1k_ft_in22k"
