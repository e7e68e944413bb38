"""The slim ViT-UWA with a narrow UperNet. It trains in minutes on a CPU."""

from detectron2.config import LazyCall as L

from undersea.data import Resize
from undersea.data.augmentations import build_crop_augmentations

from ..common.data.suim import dataloader
from ..common.models.slim import PRETRAINED, use_slim_backbone
from ..common.models.upernet import model
from ..common.optim import muon as optimizer
from ..common.schedule import linear_decay as lr_multiplier
from ..common.train import set_steps, train

use_slim_backbone(model)
model.window_size = 320
model.head.update(in_channels="${..backbone.width}", channels=48, auxiliary_channels=48)
model.head.update(dice_weight=1.0, batch_norm=False)

dataloader.train.mapper.augmentations = build_crop_augmentations(
    L(Resize)(min_size="${model.window_size}", max_size=2048, jitter=[1.0, 1.4], antialias=True),
    crop=["${model.window_size}"] * 2,
)
dataloader.train.update(total_batch_size=4, num_workers=0)
dataloader.test.mapper.update(min_size=352, antialias=True)
dataloader.test.num_workers = 0

lr_multiplier.warmup_length = "${warmup:50}"
set_steps(train, 900)
train.update(init_checkpoint=PRETRAINED, eval_period=0, max_gradient_norm=5.0, seed=0)
