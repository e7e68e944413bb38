"""The bundled model's training config, for one GPU."""

from detectron2.config import LazyCall as L

from undersea.engine.parameter_groups import pretrained_vit_groups

from ..common.data.mixture import dataloader
from ..common.models.joint import model
from ..common.models.slim import PRETRAINED
from ..common.optim import muon as optimizer
from ..common.schedule import linear_decay as lr_multiplier
from ..common.train import set_steps, train

optimizer.params = L(pretrained_vit_groups)(vit_lr=8e-5, decay=0.85)
lr_multiplier.update(warmup_length="${warmup:200}", warmup_factor=0.01)
set_steps(train, 10_000)
train.update(init_checkpoint=PRETRAINED, eval_period=0, checkpoint_period=1000, seed=0)
train.update(max_gradient_norm=5.0, average_decay=0.998)
