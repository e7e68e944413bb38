"""WaterMask's head on ViT-UWA with a frozen DINOv2, which neither paper has."""

from ..common.models.vit_uwa import use_frozen_dinov2
from .watermask_vit_uwa_s_3x import dataloader, lr_multiplier, model, optimizer, train

use_frozen_dinov2(model, train, "small")
