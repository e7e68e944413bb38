from ..common.models.watermask import use_watermask
from .mask_rcnn_r50_1x import dataloader, lr_multiplier, model, optimizer, train

use_watermask(model, num_heads=1)
