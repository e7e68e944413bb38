"""The paper's best model on SUIM. The authors start from ViT-Adapter's COCO-Stuff model instead."""

from detectron2.config import LazyCall as L

from undersea.modeling import Mask2FormerHead
from vit_uwa import BEiT

from ..common.models.vit_uwa import IMAGENET_PIXELS as _PIXELS
from .upernet_vit_uwa_l_160k import dataloader, lr_multiplier, model, optimizer, train

model.update(_PIXELS, window_size=896, window_stride=512, flip=True)
model.backbone.drop_path = 0.3
model.backbone.vit = L(BEiT)(
    image_size="${...window_size}", width=1024, depth=24, num_heads=16, drop_path=0.3
)
model.head = L(Mask2FormerHead)(
    in_channels="${..backbone.vit.width}",
    num_classes=8,
    width=1024,
    num_heads=32,
    hidden=4096,
    num_queries=200,
)

dataloader.train.total_batch_size = "${per_process:1}"
dataloader.train.mapper.augmentations[0].max_size = dataloader.test.mapper.max_size = 3584
optimizer.params.decay = 0.9
optimizer.lr = "${scaled_rate:2e-5,1,0.5}"
train.update(max_iter=80_000, eval_period=8_000)
train.init_checkpoint = "timm/beitv2_large_patch16_224.in1k_ft_in22k"
