"""ViT-UWA-T with a narrow UperNet, on a short schedule for a laptop."""

from .upernet_vit_uwa_t_160k import dataloader, lr_multiplier, model, optimizer, train

model.window_size = 192
model.head.update(channels=64, auxiliary_channels=64)
dataloader.train.total_batch_size = 4
# The learning rate of the new layers is too high for the pretrained ones.
optimizer.params.decay = 0.5
optimizer.lr = 1e-3
train.max_iter = 500
