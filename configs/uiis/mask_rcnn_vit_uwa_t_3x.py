from ..common.data.multi_scale_crops import augmentations
from ..common.data.uiis import dataloader
from ..common.models.mask_rcnn import model
from ..common.models.vit_uwa import use_vit_uwa
from ..common.optim import adamw as optimizer
from ..common.schedule import schedule_3x as lr_multiplier
from ..common.train import train

use_vit_uwa(model, train, "T")
dataloader.train.mapper.augmentations = augmentations
train.epochs = 36
