"""WaterMask with narrow heads, on a short schedule for a laptop."""

import torch
from detectron2.config import LazyCall as L

from ..common.optim import wrap_optimizer
from ..common.quick import make_detector_quick
from ..common.train import set_steps
from .watermask_r50_1x import dataloader, lr_multiplier, model, optimizer, train

make_detector_quick(model, dataloader, size=288)
optimizer = L(wrap_optimizer(torch.optim.AdamW))(
    params=optimizer.params, lr=2e-4, weight_decay=0.05, fused=True
)
set_steps(train, 1000)
