"""ViT-UWA-T with narrow heads, on a short schedule for a laptop."""

from ..common.optim import use_layer_decay
from ..common.quick import make_detector_quick
from ..common.train import set_steps
from .mask_rcnn_vit_uwa_t_3x import dataloader, lr_multiplier, model, optimizer, train

make_detector_quick(model, dataloader, size=256)
model.roi_heads.mask_head.conv_dims = [64] * 5
# The learning rate of the new layers is too high for the pretrained ones.
use_layer_decay(optimizer, 0.5)
optimizer.lr = 6e-4
set_steps(train, 700)
