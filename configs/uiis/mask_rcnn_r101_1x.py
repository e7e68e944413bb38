from .mask_rcnn_r50_1x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.depth = 101
train.init_checkpoint = "timm/resnet101.tv_in1k"
