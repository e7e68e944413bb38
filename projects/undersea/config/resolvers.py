"""Interpolations that adapt a config to the data set, the batch size and the step count.

They are evaluated on access, so the derived values follow an override.
"""

import math
from collections.abc import Callable

import torch
from detectron2.config import instantiate
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf


def compute_batch_size(images_per_process: int) -> int:
    """``${per_process:2}``: the total batch size for two images on each GPU."""
    return images_per_process * comm.get_world_size()


def count_steps(epochs: float, *, _root_: DictConfig) -> int:
    """``${steps:12}``: the number of steps in twelve epochs."""
    loader = _root_.dataloader.train
    steps_per_epoch = math.ceil(len(instantiate(loader.dataset)) / loader.total_batch_size)
    return math.ceil(epochs * steps_per_epoch)


def compute_warmup_fraction(step_count: int, *, _root_: DictConfig) -> float:
    """``${warmup:500}``: 500 steps as a fraction of the run, and at most 0.1."""
    return min(step_count / _root_.train.max_iter, 0.1)


def scale_learning_rate(
    base_lr: float, base_batch_size: int, exponent: float, *, _root_: DictConfig
) -> float:
    """``${scaled_rate:0.0025,2,1}``: 0.0025 * (batch size / 2) ** 1."""
    return base_lr * (_root_.dataloader.train.total_batch_size / base_batch_size) ** exponent


def resolve_period(step_count: int, *, _root_: DictConfig) -> int:
    """``${period:0}``: the steps between checkpoints, where 0 means ``train.max_iter``."""
    return step_count or _root_.train.max_iter


def get_default_device() -> str:
    """``${best_device:}``: a GPU, if the machine that reads the config has one."""
    return "cuda" if torch.cuda.is_available() else "cpu"


# The keys are used in configs and stored in each run's config.yaml.
_RESOLVERS: dict[str, Callable[..., object]] = {
    "per_process": compute_batch_size,
    "steps": count_steps,
    "warmup": compute_warmup_fraction,
    "scaled_rate": scale_learning_rate,
    "period": resolve_period,
    "best_device": get_default_device,
}
for _name, _resolver in _RESOLVERS.items():
    OmegaConf.register_new_resolver(_name, _resolver, replace=True)
