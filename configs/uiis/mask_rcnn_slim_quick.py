"""Mask R-CNN on the slim ViT-UWA. It trains in minutes on a CPU."""

from ..common.data.balanced_crops import use_balanced_crops
from ..common.data.uiis import dataloader
from ..common.models.mask_rcnn import model
from ..common.models.slim import PRETRAINED, make_detector_slim
from ..common.optim import muon as optimizer
from ..common.schedule import linear_decay as lr_multiplier
from ..common.train import set_steps, train

make_detector_slim(model)
model.roi_heads.mask_head.conv_dims = [64] * 5

use_balanced_crops(dataloader, sizes=[288, 288, 320, 352, 384, 448])
dataloader.train.update(total_batch_size=2, num_workers=0)  # a worker would occupy a core
dataloader.test.mapper.update(min_size=384, max_size=704, antialias=True)
dataloader.test.num_workers = 0

lr_multiplier.update(warmup_length="${warmup:50}", warmup_factor=0.01)
set_steps(train, 400)
train.update(init_checkpoint=PRETRAINED, eval_period=0, max_gradient_norm=5.0, seed=0)
