"""ViT-UWA's augmentation for detection."""

from detectron2.config import LazyCall as L
from detectron2.data import transforms as T

from undersea.data import RandomChoice, Resize

_resize = L(Resize)(min_size=list(range(480, 801, 32)), max_size=1333)
_zoom = [
    L(Resize)(min_size=[400, 500, 600], max_size=1333),
    L(T.RandomCrop)(crop_type="absolute_range", crop_size=[384, 600]),
]

augmentations = [
    L(T.RandomFlip)(),
    L(RandomChoice)(options=[[_resize], [*_zoom, _resize]]),
    L(T.RandomCrop)(crop_type="absolute", crop_size=[1024, 1024]),
]
