"""Report config errors that would otherwise cause a traceback or a useless run."""

import inspect
import math
from collections.abc import Collection
from typing import Any

from detectron2.config import instantiate
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..config.defaults import get_dataset_names
from ..config.loading import get_num_classes, get_target
from ..data import load_dataset
from ..errors import InputError
from ..modeling.resnet import FixedStatsBatchNorm

_NON_NEGATIVE_KEYS = (
    "dataloader.test.num_workers",
    "dataloader.train.num_workers",
    "train.eval_period",
    "train.checkpoint_period",
    "train.checkpointer.period",
    "train.log_period",
)
_UPPER_LIMITS = {
    "optimizer.lr": math.inf,
    "train.max_gradient_norm": math.inf,
    "train.average_decay": 1,
}


def require_integer(cfg: DictConfig, key: str, minimum: int = 0) -> int:
    """Return the value of ``key``, which defaults to ``minimum`` and must not be below it."""
    value = OmegaConf.select(cfg, key, default=minimum)
    if not (isinstance(value, int) and value >= minimum):
        raise InputError(f"{key} is {value}, expected an integer >= {minimum}")
    return value


def validate_training_numbers(cfg: DictConfig) -> None:
    # `train.max_iter` interpolates the data set and the batch size, and OmegaConf would wrap
    # their errors in its own exception type, so they are validated first.
    if get_dataset_names(cfg, "train") and get_target(cfg.dataloader.train.dataset) is load_dataset:
        instantiate(cfg.dataloader.train.dataset)
    if "total_batch_size" in cfg.dataloader.train:
        _validate_batch_size(cfg)
    require_integer(cfg, "train.max_iter", 1)
    for key in _NON_NEGATIVE_KEYS:
        require_integer(cfg, key)
    for key, limit in _UPPER_LIMITS.items():
        value = OmegaConf.select(cfg, key)
        if value is not None and not (isinstance(value, int | float) and 0 < value < limit):
            raise InputError(f"{key} is {value}, expected a number between 0 and {limit}")
    seed = cfg.train.get("seed")
    if not (seed is None or (isinstance(seed, int) and seed < 2**31)):
        raise InputError(f"train.seed is {seed}, expected an integer below 2**31")


def _validate_batch_size(cfg: DictConfig) -> None:
    batch_size = require_integer(cfg, "dataloader.train.total_batch_size", 1)
    local_batch_size, remainder = divmod(batch_size, process_count := comm.get_world_size())
    if remainder:
        raise InputError(
            f"dataloader.train.total_batch_size is {batch_size}, which is not divisible by the "
            f"{process_count} processes"
        )
    if local_batch_size % (steps := require_integer(cfg, "train.accumulation_steps", 1)):
        raise InputError(
            f"train.accumulation_steps is {steps}, which does not divide the {local_batch_size} "
            "images of a process. Set dataloader.train.total_batch_size to the full batch size"
        )


def instantiate_list(cfg: DictConfig, key: str, expected_type: type, **objects: Any) -> list[Any]:
    """Instantiate the list of lazy calls at ``key``. Each must return an ``expected_type``.

    Args:
        objects: arguments for the calls that have such a parameter, and give it no value.
    """

    def add_objects(call: Any) -> Any:
        if not (isinstance(call, DictConfig) and "_target_" in call and get_target(call)):
            return call
        names = objects.keys() & inspect.signature(get_target(call)).parameters
        return {**call, **{name: objects[name] for name in names if call.get(name) is None}}

    try:
        items = [instantiate(add_objects(call)) for call in OmegaConf.select(cfg, key) or ()]
    except (ImportError, TypeError) as error:
        raise InputError(f"cannot build {key}: {error}") from error
    for item in items:
        if not isinstance(item, expected_type):
            raise InputError(f"{key} contains {item!r}, expected a {expected_type.__name__}")
    return items


def validate_class_count(
    cfg: DictConfig, class_count: int, overridden_keys: Collection[str]
) -> None:
    """Raise if an overridden ``num_classes`` is not the ``class_count`` of the training set."""
    for key in (key for key in overridden_keys if key.endswith(".num_classes")):
        value = OmegaConf.select(cfg, key)
        is_class_agnostic_head = value == 1 != get_num_classes(cfg.model)
        if value != class_count and not is_class_agnostic_head:
            raise InputError(
                f"{key} is {value}, but {cfg.dataloader.train.dataset.names} has {class_count} "
                "classes. Remove the override: the model is sized to the data"
            )


def validate_training_from_scratch(model: nn.Module) -> None:
    if any(isinstance(module, FixedStatsBatchNorm) for module in model.modules()):
        raise InputError(
            "the ResNet's norms are fixed to pretrained statistics, but train.init_checkpoint is "
            "empty. To train from scratch, set model.backbone.bottom_up={norm: GN, freeze_at: 0}"
        )
