from detectron2.config import LazyCall as L
from detectron2.data import transforms as T

from undersea.data import Resize


def make_detector_quick(model, dataloader, size):
    """Narrow the heads and resize the images to a short side of ``size``, for a CPU."""
    model.backbone.out_channels = 64
    model.proposal_generator.update(pre_nms_topk=[600, 600], post_nms_topk=[300, 300])
    model.proposal_generator.anchor_generator.sizes = [[16], [32], [64], [128], [256]]
    model.roi_heads.batch_size_per_image = 128
    model.roi_heads.box_head.fc_dims = [512, 512]
    dataloader.train.mapper.augmentations = [
        L(Resize)(min_size=size, max_size=1333),
        L(T.RandomFlip)(),
    ]
    dataloader.test.mapper.min_size = size
