"""Data sets, mappers and augmentations. Importing this registers the published data sets."""

from ..media.images import read_image
from .augmentations import ColourJitter, RandomChoice, Resize, TurbidWater
from .builtin import register_published_datasets
from .catalog import class_names, load_dataset, register_coco
from .copy_paste import CopyPaste, repeat_factor_sampler
from .mappers import InferenceMapper, InstanceMapper, SemanticMapper
from .mixture import Source, register_mixture, weighted_sampler
from .scenes import DrawDebris, DrawEquipment, DrawInvertebrates, PasteSchool, SceneMapper

__all__ = [
    "ColourJitter",
    "CopyPaste",
    "DrawDebris",
    "DrawEquipment",
    "DrawInvertebrates",
    "InferenceMapper",
    "InstanceMapper",
    "PasteSchool",
    "RandomChoice",
    "Resize",
    "SceneMapper",
    "SemanticMapper",
    "Source",
    "TurbidWater",
    "class_names",
    "load_dataset",
    "read_image",
    "register_coco",
    "register_mixture",
    "repeat_factor_sampler",
    "weighted_sampler",
]

register_published_datasets()
