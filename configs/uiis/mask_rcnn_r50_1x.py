from ..common.data.uiis import dataloader
from ..common.models.mask_rcnn import model
from ..common.optim import sgd as optimizer
from ..common.schedule import schedule_1x as lr_multiplier
from ..common.train import train

train.init_checkpoint = "timm/resnet50.tv_in1k"
train.max_gradient_norm = 35
