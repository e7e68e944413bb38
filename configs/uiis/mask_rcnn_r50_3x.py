from ..common.schedule import schedule_3x as lr_multiplier
from .mask_rcnn_r50_1x import dataloader, model, optimizer, train

dataloader.train.mapper.augmentations[0].min_size = list(range(480, 801, 32))
train.epochs = 36
