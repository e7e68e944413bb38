"""Build the lazy config of a fine-tuning run."""

import math
import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import LinearParamScheduler
from omegaconf import DictConfig

from ..config.loading import escape_interpolations
from ..data import (
    ColourJitter,
    InferenceMapper,
    Resize,
    SceneMapper,
    SemanticMapper,
    load_dataset,
    repeat_factor_sampler,
)
from ..data.augmentations import build_crop_augmentations
from ..data.catalog import register_records
from ..data.scenes.scene import EraseUnlabelled
from ..engine import InstanceEvaluator, Muon, SemanticEvaluator
from ..engine.parameter_groups import matrix_decay_groups
from ..evaluation.instance_evaluator import compute_mask_fraction
from ..fileio.paths import remove_private_directories
from ..geometry import AnnotationArea
from ..labels import LabelledData, LabelType
from ..labels.class_names import match_classes
from ..labels.records import Record
from ..labels.training_hashes import encode_perceptual_hashes, encode_training_hashes
from ..media.duplicates import encode_hashes
from .initial_model import InitialModel
from .run_settings import RunSettings, compute_crop_fraction

_MAX_EVALUATION_COUNT = 10
_SCALE_RANGE = 0.8, 1.3  # of a training image, relative to the test size
_MAX_ASPECT_RATIO = 3  # of a crop


def compute_max_short_side(settings: RunSettings) -> int:
    """Return the maximum short side of an image in training, in pixels."""
    return math.ceil(_SCALE_RANGE[1] * settings.short_side)


def build_config(
    data: LabelledData,
    records: list[Record],
    initial_model: InitialModel,
    settings: RunSettings,
    output_directory: Path,
    device: torch.device,
    precision: str,
) -> DictConfig:
    """Return the config that trains ``initial_model``, with a warm-up and a linear decay.

    Args:
        records: the training images of ``data``, after resizing and mask generation.
    """
    cfg = initial_model.cfg.copy()
    cfg.dataloader = _build_dataloader_config(data, records, initial_model, settings, device)
    if data.label_type == LabelType.POINTS or "sparse_labels" in cfg.model.get("head", ()):
        cfg.model.head.sparse_labels = data.label_type == LabelType.POINTS
    optimizer = Muon if settings.optimizer == "Muon" else torch.optim.AdamW
    cfg.optimizer = L(optimizer)(
        params=L(matrix_decay_groups)(
            output_lr=settings.classifier_rate_factor * settings.learning_rate
        ),
        lr=settings.learning_rate,
        weight_decay=0.05,
        betas=[0.9, 0.99],
    )
    if device.type == "cuda":  # a fused optimizer lets the trainer keep its losses on the device
        cfg.optimizer.fused = True
    cfg.lr_multiplier = L(WarmupParamScheduler)(
        scheduler=L(LinearParamScheduler)(start_value=1.0, end_value=0.0),
        warmup_length="${warmup:200}",
        warmup_factor=0.01,
    )
    # Evaluating an image costs about as much as training on one. Limit it to 1/8 of the time.
    evaluation_budget = settings.step_count * settings.batch_size // (8 * len(data.splits["val"]))
    evaluation_count = max(min(evaluation_budget, settings.epoch_count, _MAX_EVALUATION_COUNT), 1)
    cfg.train = {
        # Only for config.yaml, which may be shared: the run passes its directory to `train`.
        "output_dir": escape_interpolations(remove_private_directories(str(output_directory))),
        "init_checkpoint": "" if initial_model.weights else cfg.train.init_checkpoint,
        "max_iter": settings.step_count,
        "eval_period": math.ceil(settings.step_count / evaluation_count),
        "checkpoint_period": 100 if device.type == "cpu" else 1000,
        "log_period": max(min(settings.step_count // 20, 20), 1),
        "device": str(device),
        "precision": precision,
        "max_gradient_norm": 5.0,
        "seed": settings.seed,
        "sync_batch_norm": False,
        "ddp": {},
        "score_start": _has_all_classes(initial_model, data.classes),
        "best_of": None
        if data.is_semantic or compute_mask_fraction(data.splits["val"]) > 0.5
        else "bbox",
    }
    return cfg


def _has_all_classes(initial_model: InitialModel, classes: list[str]) -> bool:
    model_classes = initial_model.weights.class_names if initial_model.weights else None
    return None not in match_classes(classes, model_classes or ())


def _build_dataloader_config(
    data: LabelledData,
    records: list[Record],
    initial_model: InitialModel,
    settings: RunSettings,
    device: torch.device,
) -> dict[str, Any]:
    test_mapper, size = initial_model.cfg.dataloader.test.mapper, settings.short_side
    aspect_ratio = statistics.median(record["width"] / record["height"] for record in records)
    max_size = round(
        size * max(test_mapper.max_size / test_mapper.min_size, aspect_ratio, 1 / aspect_ratio)
    )
    resize_options = {"min_size": size, "max_size": max_size, "antialias": True}
    # On a CPU, workers would only take cores from the model.
    worker_count = 0 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    train_loader = L(build_detection_train_loader)(
        dataset=L(load_dataset)(names=register_split(data, "train", records)),
        sampler=L(repeat_factor_sampler)(dataset="${..dataset}", threshold=0.1),
        total_batch_size=settings.batch_size,
        aspect_ratio_grouping=False,
        num_workers=worker_count,
    )
    if data.is_semantic:
        resize, crop = (
            L(Resize)(**resize_options, jitter=list(_SCALE_RANGE)),
            [initial_model.cfg.model.window_size] * 2,
        )
        train_loader.mapper = L(SemanticMapper)(
            augmentations=build_crop_augmentations(resize, crop)
        )
    else:
        train_loader.mapper = _build_scene_mapper(initial_model, data, size, aspect_ratio)
    validation_name = register_split(data, "val")
    test_loader = L(build_detection_test_loader)(
        dataset=L(load_dataset)(names=validation_name),
        mapper=L(InferenceMapper)(
            **resize_options, size_multiple=test_mapper.get("size_multiple", 1)
        ),
        num_workers=worker_count,
    )
    evaluator = SemanticEvaluator if data.is_semantic else InstanceEvaluator
    cover_classes = initial_model.cfg.dataloader.get("cover_classes", ())
    if data.label_type == LabelType.POINTS:
        cover_classes = data.classes  # none is a background
    return {
        "train": train_loader,
        "test": test_loader,
        "evaluator": L(evaluator)(dataset_name=validation_name),
        "cover_classes": [escape_interpolations(name) for name in cover_classes],
        "learnt": encode_training_hashes(data.splits["train"], initial_model.training_hashes),
        "perceptual_hashes": encode_perceptual_hashes(
            data.splits["train"], initial_model.weights.info if initial_model.weights else None
        ),
        **(_describe_cover_images(data, initial_model) if data.is_semantic else {}),
    }


def _describe_cover_images(data: LabelledData, initial_model: InitialModel) -> dict[str, Any]:
    """Return what a survey needs to know of a semantic model's images: see ``ModelInfo``."""
    info, records = initial_model.weights and initial_model.weights.info, data.splits["train"]
    signatures, area = [], AnnotationArea()
    if data.label_type == LabelType.POINTS:
        signatures = [record["signature"] for record in records]
        positions = [
            (record["points"][:, 1::-1] + 0.5) / (record["width"], record["height"])
            for record in data.records
        ]
        area = AnnotationArea.from_points(np.concatenate(positions))
    sides = (min(record["height"], record["width"]) for record in records)
    return {
        "annotation_area": [] if area.is_whole_image else list(area),
        "source_short_side": statistics.median_low(sides),
        "point_image_hashes": encode_hashes(signatures, info.point_image_hashes if info else ""),
    }


def _build_scene_mapper(
    initial_model: InitialModel, data: LabelledData, size: int, aspect_ratio: float
) -> DictConfig:
    """Return a mapper whose crops have the median aspect ratio and usually contain an object."""
    short_side = size * compute_crop_fraction(data)
    sides = (
        short_side * min(max(ratio, 1), _MAX_ASPECT_RATIO)
        for ratio in (1 / aspect_ratio, aspect_ratio)
    )
    return L(SceneMapper)(
        dataset="${..dataset}",
        num_classes=len(data.classes),
        object_probability=0.7,
        size=[32 * max(math.ceil(side / 32 - 0.25), 1) for side in sides],
        short_sides=[scale * size for scale in _SCALE_RANGE],
        effects=[] if initial_model.supports_partial_labels else [L(EraseUnlabelled)()],
        colours=[L(T.RandomApply)(tfm_or_aug=L(ColourJitter)(), prob=0.3)],
    )


def register_split(data: LabelledData, split: str, records: list[Record] | None = None) -> str:
    """Register a split in Detectron2's catalog, and return its data set name.

    Args:
        records: replace the records of the split.
    """
    name, images = f"own_{split}", records or data.splits[split]
    labels = {class_id: label for label, class_id in enumerate(data.get_class_ids(split))}
    register_records(
        name,
        lambda: images,
        thing_classes=data.classes,
        thing_dataset_id_to_contiguous_id=labels,
        validation=split == "val",
    )
    return name
