from detectron2.data import MetadataCatalog

from ..common.data.uiis import dataloader
from ..common.models.mask_rcnn import model as _stock
from ..common.schedule import schedule_1x as lr_multiplier
from ..uiis.mask_rcnn_vit_uwa_t_3x import model, optimizer, train

dataloader.train.dataset.names = "coco_2017_train"
dataloader.train.total_batch_size = 16
dataloader.test.dataset.names = "coco_2017_val"
dataloader.class_names = MetadataCatalog.get("coco_2017_train").thing_classes

model.roi_heads.num_classes = 80
model.backbone.bottom_up.vit.layer_scale = None
# The published config inherits WaterMask's statistics, for training too.
model.update(pixel_mean=_stock.pixel_mean, pixel_std=_stock.pixel_std)
optimizer.update(lr="${scaled_rate:2e-4,16,0.5}", weight_decay=0.01)
train.epochs = 12
