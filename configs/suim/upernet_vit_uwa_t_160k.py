from ..common.data.suim import dataloader
from ..common.models.upernet import model
from ..common.models.vit_uwa import use_vit_uwa
from ..common.optim import adamw as optimizer
from ..common.optim import use_layer_decay
from ..common.schedule import linear_decay as lr_multiplier
from ..common.train import set_steps, train

use_vit_uwa(model, train, "T")
use_layer_decay(optimizer, 0.95)
optimizer.update(lr="${scaled_rate:1.2e-4,2,0.5}", weight_decay=0.01)
set_steps(train, 160_000)
train.update(eval_period=16_000, sync_batch_norm=True)
