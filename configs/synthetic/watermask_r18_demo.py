"""A narrow WaterMask for the demo's synthetic scenes. It trains from scratch, on a CPU."""

import torch
from detectron2.config import LazyCall as L

from undersea.data.synthetic import CLASSES

from ..common.optim import wrap_optimizer
from ..uiis.watermask_r50_1x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(depth=18, freeze_at=0, norm="GN")
model.backbone.out_channels = 32
model.proposal_generator.update(pre_nms_topk=[300, 200], post_nms_topk=[100, 50])
model.proposal_generator.anchor_generator.sizes = [[24], [40], [64], [96], [128]]
model.roi_heads.update(num_classes=len(CLASSES), batch_size_per_image=48)
model.roi_heads.box_head.fc_dims = [256, 256]

dataloader.train.dataset.names = "synthetic_train"
dataloader.train.mapper.augmentations[0].min_size = 96
dataloader.train.num_workers = 0
dataloader.test.dataset.names = "synthetic_val"
dataloader.test.mapper.min_size = 96
dataloader.test.num_workers = 0
dataloader.class_names = list(CLASSES)

optimizer = L(wrap_optimizer(torch.optim.AdamW))(params=optimizer.params, lr=1e-3, fused=True)
train.update(init_checkpoint="", epochs=5, eval_period=0, log_period=50, seed=0)
