"""Apply a config's ``train`` keys under Detectron2's own script, which does not read them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn
from torch.optim import Optimizer

from ..errors import InputError


def adapt_optimizer(
    optimizer_class: type[Optimizer], train: DictConfig
) -> Callable[..., Optimizer]:
    """Return a constructor whose optimizer clips gradients to ``train.max_gradient_norm``.

    It raises if ``train`` asks for something that only undersea's trainer does. That trainer
    constructs ``optimizer_class`` directly.
    """

    @wraps(optimizer_class, updated=())
    def build_optimizer(*args: Any, **kwargs: Any) -> Optimizer:
        if keys := _list_unsupported_keys(train):
            raise InputError(
                f"this script would ignore {', '.join(f'train.{key}={train[key]}' for key in keys)}"
                ". Reset them to their defaults, or train with `python -m undersea.train_net`"
            )
        optimizer = optimizer_class(*args, **kwargs)
        if max_norm := train.get("max_gradient_norm"):
            optimizer.register_step_pre_hook(lambda self, *_: _clip_gradients(self, max_norm))
        return optimizer

    return build_optimizer


def _list_unsupported_keys(train: DictConfig) -> list[str]:
    script_precision = "float16" if train.get("amp", {}).get("enabled") else "float32"
    is_set = {
        "average_decay": train.get("average_decay"),
        "accumulation_steps": train.get("accumulation_steps", 1) != 1,
        "hooks": train.get("hooks"),
        "writers": train.get("writers"),
        "precision": train.get("precision", "auto") not in ("auto", script_precision),
        "sync_batch_norm": train.get("sync_batch_norm") and comm.get_world_size() > 1,
    }
    return [key for key, value in is_set.items() if value]


def _clip_gradients(optimizer: Optimizer, max_norm: float) -> None:
    # A GradScaler leaves the unscaling to a fused optimizer, and sets its `grad_scale`.
    scale = getattr(optimizer, "grad_scale", None)
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    nn.utils.clip_grad_norm_(parameters, max_norm * (1 if scale is None else float(scale)))
