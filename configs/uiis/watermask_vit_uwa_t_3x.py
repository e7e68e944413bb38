"""WaterMask's head on ViT-UWA, which neither paper has."""

from ..common.models.watermask import use_watermask
from .mask_rcnn_vit_uwa_t_3x import dataloader, lr_multiplier, model, optimizer, train

use_watermask(model, num_heads=2)
