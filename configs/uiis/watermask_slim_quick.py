"""WaterMask's head on the slim ViT-UWA. It trains in minutes on a CPU."""

from ..common.models.watermask import use_watermask
from .mask_rcnn_slim_quick import dataloader, lr_multiplier, model, optimizer, train

use_watermask(model, num_heads=1)
model.roi_heads.mask_head.update(num_classes=1, channels=64, predictor_std=0.02)
