"""Let Detectron2's scripts load our weights, and count the operations of fused attention."""

import logging
import math
from typing import Any

from fvcore.nn.flop_count import _DEFAULT_SUPPORTED_OPS
from fvcore.nn.jit_handles import get_shape
from torch import nn

from ..errors import InputError
from ..model_zoo.hub import is_hub_name
from .settings import find_setting_differences
from .transfer import load_matching_weights, read_initial_weights
from .weights import MODEL_PREFIX


def is_undersea_source(source: str) -> bool:
    """Return whether ``DetectionCheckpointer`` needs :func:`load_checked_weights` for it."""
    return source.startswith(MODEL_PREFIX) or source.endswith(".safetensors") or is_hub_name(source)


def load_checked_weights(model: nn.Module, source: str, strict: bool) -> None:
    """Load ``source`` into ``model``, or raise if the model would compute something else with it.

    Args:
        strict: every key must match, unless ``source`` is the hub name of a backbone.
    """
    weights = read_initial_weights(source)
    if differences := find_setting_differences(weights, model):
        raise InputError(
            "\n  ".join([f"{source} was trained with other settings:", *differences])
            + "\nSet these keys, or start from one of undersea's YAML configs"
        )
    if strict and not is_hub_name(source):
        weights.load_into(model)
    else:  # Detectron2's scripts show only the logs of their own package
        logging.getLogger("detectron2.checkpoint").warning(load_matching_weights(weights, model))


def _count_attention_operations(inputs: list[Any], _: list[Any]) -> int:
    """Count the multiply-adds of fused attention: the scores and the weighted sums."""
    queries, keys, values = (get_shape(operand) or [] for operand in inputs[:3])
    return math.prod(queries[:-1]) * keys[-2] * (queries[-1] + values[-1])


# fvcore has no public way to give a handler to an analysis that another script creates.
_DEFAULT_SUPPORTED_OPS.setdefault("aten::scaled_dot_product_attention", _count_attention_operations)
