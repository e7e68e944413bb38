"""Crops of one size, with rare classes oversampled, for short runs on UIIS."""

from detectron2.config import LazyCall as L

from undersea.data import CopyPaste, InstanceMapper, Resize, repeat_factor_sampler
from undersea.data.augmentations import build_crop_augmentations


def _build_mapper(resize, crop=None):
    return L(InstanceMapper)(augmentations=build_crop_augmentations(resize, crop), refit_boxes=True)


def use_balanced_crops(dataloader, sizes):
    """Resize to a short side from ``sizes``, and crop to 4:3 with the smallest as the height."""
    height = min(sizes)
    dataloader.train.sampler = L(repeat_factor_sampler)(dataset="${..dataset}", threshold=0.1)
    dataloader.train.mapper = L(CopyPaste)(
        mapper=_build_mapper(
            L(Resize)(min_size=sizes, max_size=1333, antialias=True),
            crop=[height, height * 4 // 3],
        ),
        source_mapper=_build_mapper(
            L(Resize)(min_size=height, max_size=1333, jitter=[0.4, 1], antialias=True)
        ),
        dataset="${..dataset}",
        probability=0.25,
    )
