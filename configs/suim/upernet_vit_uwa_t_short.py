"""The full ViT-UWA-T with a narrow UperNet, on small crops. It trains in hours on a CPU."""

from ..common.optim import muon as optimizer
from ..common.optim import use_layer_decay
from .upernet_vit_uwa_t_160k import dataloader, lr_multiplier, model, train

model.window_size = 224
model.head.update(channels=64, auxiliary_channels=64, dice_weight=1.0)

dataloader.train.mapper.augmentations[0].update(jitter=[0.8, 1.6], antialias=True)
dataloader.train.update(total_batch_size=4, num_workers=0)
dataloader.test.mapper.update(min_size=256, antialias=True)
dataloader.test.num_workers = 0

# The learning rate of the new layers is too high for the pretrained ones.
use_layer_decay(optimizer, 0.75)
optimizer.update(lr=1e-3, betas=[0.9, 0.999])
lr_multiplier.warmup_length = "${warmup:300}"
train.update(max_iter=3500, eval_period=0, max_gradient_norm=5.0, seed=0)
