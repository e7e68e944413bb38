"""Decide whether a model may be optimized, and copy it so that training is not affected."""

import copy
from typing import Any

from torch import nn

from ..modeling import RCNN, JointRCNN, OneStageDetector, Segmentor


def is_optimizable(model: nn.Module) -> bool:
    """Return whether ``model`` has one of our meta-architectures. Any other runs as it is."""
    return isinstance(model, RCNN | JointRCNN | OneStageDetector | Segmentor)


def copy_model(model: nn.Module) -> nn.Module:
    """Copy the modules, parameters and buffers of ``model``, and share its other attributes.

    ``deepcopy`` alone fails on an activation that a module keeps, an open file, or a forward hook
    that refers to the trainer.
    """
    memo: dict[int, Any] = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
    for module in model.modules():
        for name, value in vars(module).items():
            if name not in ("_modules", "_parameters", "_buffers") and not _refers_to_module(value):
                is_container = isinstance(value, dict | list | set)
                memo.setdefault(id(value), copy.copy(value) if is_container else value)
    return copy.deepcopy(model, memo)


def _refers_to_module(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_refers_to_module, value.values() if isinstance(value, dict) else value))
    return isinstance(getattr(value, "__self__", value), nn.Module | nn.Parameter)
