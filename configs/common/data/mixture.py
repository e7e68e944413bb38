"""The bundled model's training data sets, and the augmentations that compose scenes from them."""

from functools import partial

from detectron2.config import LazyCall as L
from detectron2.data import transforms as T

from undersea.data import (
    ColourJitter,
    DrawDebris,
    DrawEquipment,
    DrawInvertebrates,
    PasteSchool,
    SceneMapper,
    Source,
    TurbidWater,
    register_mixture,
    weighted_sampler,
)
from undersea.labels.formats import suim
from undersea.modeling.joint import BatchCollator

from .uiis import dataloader

_CLASSES = list(dataloader.class_names)
_FISH, _DIVERS, _ROBOTS = map(_CLASSES.index, ("fish", "human divers", "robots"))
_CROWDED = {"fish": 12}
_school = partial(L(PasteSchool), dataset="${...dataset}", label=_FISH)
_fixed_cameras = partial(Source, absent_classes=["human divers", "robots"], is_independent=True)

register_mixture(
    "mixture_train",
    [
        Source("uiis_train", crowd_thresholds=_CROWDED),
        Source(
            "suim_train",
            class_mapping=suim.UIIS_NAMES,
            min_solidities={"fish": 0.75, "human divers": 0, "robots": 0, "wrecks/ruins": 0},
            crowd_thresholds=_CROWDED,
        ),
        Source(
            "aquarium_train",
            class_mapping={"shark": "fish", "stingray": "fish"},
            ambiguous_classes={"penguin": "fish", "puffin": "fish"},
        ),
        _fixed_cameras("ozfish_fit", weight=1.6),
        # These have many frames of few scenes.
        _fixed_cameras("deepfish_fit", weight=0.8),
        _fixed_cameras("kelp_train", weight=0.4),
        _fixed_cameras("river_herring_train", weight=0.5),
    ],
    classes=_CLASSES,
    other_classes=["water"],
    held_out=["uiis_val", "suim_test", "aquarium_val"],
)

dataloader.train.dataset.update(names="mixture_train", filter_empty=False)
dataloader.train.update(
    sampler=L(weighted_sampler)(dataset="${..dataset}"),
    mapper=L(SceneMapper)(
        dataset="${..dataset}",
        num_classes=len(_CLASSES),
        size=[384, 576],
        short_sides=[370, 540],
        mosaic_probability=0.2,
        effects=[
            _school(probability=0.17),
            _school(probability=0.03, counts=[60, 300], spacings=[0.95, 1.5], lengths=[16, 50]),
            L(DrawDebris)(label=_FISH, probability=0.12),
            L(DrawInvertebrates)(label=_FISH, probability=0.2),
            L(DrawEquipment)(labels=[_FISH, _DIVERS, _ROBOTS], probability=0.04),
        ],
        colours=[
            L(T.RandomApply)(tfm_or_aug=L(ColourJitter)(), prob=0.4),
            L(T.RandomApply)(tfm_or_aug=L(TurbidWater)(), prob=0.3),
        ],
    ),
    collate_fn=L(BatchCollator)(num_classes="${..mapper.num_classes}"),
    total_batch_size=32,
    aspect_ratio_grouping=False,
    num_workers=14,
)
dataloader.test.mapper.update(min_size=384, max_size=3072, antialias=True)
dataloader.test.num_workers = 0
