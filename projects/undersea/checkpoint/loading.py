"""Build a model for inference from weights, a config or both."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from detectron2.config import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..config.loading import (
    ConfigSource,
    get_num_classes,
    list_config_names,
    load_config,
    set_num_classes,
)
from ..errors import InputError
from ..fileio.checksums import compute_file_hash
from ..labels.formats import suim
from ..model_zoo.bundled import BUNDLED, locate_weights
from ..model_zoo.hub import is_hub_name
from ..model_zoo.metadata import ModelInfo
from ..modeling import JointRCNN
from ..modeling.introspection import estimate_capacity, get_output_types, set_count_thresholds
from ..score_scale import shift_thresholds
from .architecture import UnknownPartError, build_architecture
from .header import describe_config, update_header
from .validation import validate_forward_pass, validate_sizes
from .weights import Weights, read_weights


@torch.random.fork_rng(devices=[])  # weight initialization consumes random numbers
def load_model(
    weights: str | Path | None = None, config: ConfigSource | None = None
) -> tuple[nn.Module, ModelInfo]:
    """Return a model in evaluation mode, and its metadata.

    A model file needs no config. Other weights do, and a config's architecture replaces a model
    file's. A config alone uses its ``train.init_checkpoint``, unless that is only a backbone.
    With neither argument, this loads the bundled model.
    """
    if config is None:
        model, info = build_from_header(read_weights(weights or BUNDLED))
    else:
        model, info = _build_from_config(load_config(config), weights)
    outputs = get_output_types(model)
    return model, replace(
        info,
        object_classes=info.object_classes if outputs.has_objects else 0,
        has_masks=outputs.has_masks,
        has_class_map=outputs.has_class_map,
        lost_class_map=isinstance(model, JointRCNN) and not outputs.has_class_map,
        capacity=estimate_capacity(model),
    )


def describe_model(model: nn.Module, info: ModelInfo, weights: str | Path | None) -> ModelInfo:
    """Return the metadata that a survey needs of a result of ``load_model(weights)``."""
    path = locate_weights(weights)
    thresholds = shift_thresholds(info.count_thresholds, info.maxn_thresholds)
    return replace(
        info,
        name=path.name,
        digest=compute_file_hash(path),
        # SUIM's two-letter codes are unreadable in a report.
        classes=list(suim.NAMES.values()) if info.classes == suim.CLASSES else info.classes,
        capacity=estimate_capacity(model),  # the caller may have changed the detection limit
        count_thresholds=thresholds["count_thresholds"],
        maxn_thresholds=thresholds["maxn_thresholds"],
    )


def get_full_model_source(cfg: DictConfig) -> str | None:
    """Return ``train.init_checkpoint``, unless it is empty or names a backbone on a hub."""
    source = cfg.train.get("init_checkpoint")
    is_backbone = not source or is_hub_name(source) or "://ImageNetPretrained/" in str(source)
    return None if is_backbone else source


def build_with_weights(cfg: DictConfig, weights: Weights) -> tuple[nn.Module, ModelInfo]:
    """Build the model of ``cfg`` with the classes and tensors of ``weights``. Modifies ``cfg``."""
    class_names, class_ids = weights.class_names, []
    if info := weights.info:
        class_names = info.class_names
        class_ids = info.class_ids[: len(class_names)]
        set_num_classes(cfg.model, len(class_names))
    # Some of the authors' checkpoints record COCO's or VOC's names by mistake.
    elif not class_names or len(class_names) != get_num_classes(cfg.model):
        class_names = get_class_names(cfg)
    _set_attention_head_count(cfg, weights)
    model = instantiate(cfg.model)
    weights.load_into(model)
    return model.eval(), describe_config(cfg, class_names, class_ids)


def build_from_header(weights: Weights) -> tuple[nn.Module, ModelInfo]:
    """Build the model that the header of ``weights`` describes."""
    if (info := weights.info) is None:
        names = [name for name in list_config_names() if _is_compatible(load_config(name), weights)]
        raise InputError(
            f"{weights.source} stores no architecture, so name its config; "
            f"it fits {', '.join(names) or 'none that ship with undersea'}"
        )
    with _report_build_errors(weights.source):
        validate_sizes(info.architecture)
        # Build on the meta device first, so that a header cannot allocate more than its file has.
        with torch.device("meta"):
            meta_model = build_architecture(info.architecture)
        if not isinstance(meta_model, nn.Module):
            raise InputError(f"{weights.source} describes no model")
        if mismatches := weights.find_mismatches(meta_model):
            reason, keys = next(iter(mismatches.items()))
            raise InputError(
                f"{weights.source} is damaged: tensors are {reason}, such as {keys[0]}"
            )
        model = build_architecture(info.architecture).eval()
        weights.load_into(model)
        set_count_thresholds(model, info.count_thresholds)
        validate_forward_pass(model, info.architecture)
    return model, info


def _build_from_config(cfg: DictConfig, source: str | Path | None) -> tuple[nn.Module, ModelInfo]:
    if not (source := source or get_full_model_source(cfg)):
        warnings.warn("no weights were given, so this model is untrained", stacklevel=4)
        return instantiate(cfg.model).eval(), describe_config(cfg, get_class_names(cfg))
    weights = read_weights(source)
    model, info = build_with_weights(cfg, weights)
    if weights.info is not None:
        info = update_header(weights.info, {"architecture": info.architecture})
        set_count_thresholds(model, info.count_thresholds)
    return model, info


@contextmanager
def _report_build_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnknownPartError as error:
        raise InputError(
            f"{source} uses {error}, which is not one of undersea's parts: "
            "give the config that it was trained with"
        ) from error
    except Exception as error:  # a header can pass any argument to any constructor
        cause = str(error).partition("\n")[0]
        raise InputError(f"{source} describes a model that cannot be built: {cause}") from error


def _set_attention_head_count(cfg: DictConfig, weights: Weights) -> None:
    """Infer ``num_heads`` of Cascade WaterMask from ``weights``: its config is unpublished."""
    pattern = re.compile(r"mask_head\.0\..*attention_\d\.W")
    if head_count := sum(bool(pattern.search(key)) for key in weights.tensors):
        for stage in OmegaConf.select(cfg, "model.roi_heads.stages", default=[]):
            if "num_heads" in stage.mask_head:
                stage.mask_head.num_heads = head_count


def get_class_names(cfg: DictConfig) -> list[str]:
    """Return the class names that ``cfg`` lists, or else placeholders."""
    names, count = list(cfg.dataloader.get("class_names", ())), get_num_classes(cfg.model)
    return names if len(names) == count else [f"class {label}" for label in range(count)]


def _is_compatible(cfg: DictConfig, weights: Weights) -> bool:
    _set_attention_head_count(cfg, weights)
    with torch.device("meta"):
        return not weights.find_mismatches(instantiate(cfg.model))
