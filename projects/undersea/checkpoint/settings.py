"""Find settings that change a model's outputs without changing any of its keys or shapes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import nn

from ..model_zoo.hub import is_hub_name
from .architecture import UnknownPartError, build_architecture
from .header import report_invalid_header
from .validation import validate_sizes
from .weights import Weights

# Attributes of modules, with the yacs key that usually sets each.
_ATTRIBUTES = {
    "stride": "MODEL.RESNETS.STRIDE_IN_1X1",
    "dilation": "MODEL.RESNETS.RES5_DILATION",
    "offset": "MODEL.ANCHOR_GENERATOR.OFFSET",
    "output_size": "POOLER_RESOLUTION",
    "aligned": "POOLER_TYPE",
    "sampling_ratio": "POOLER_SAMPLING_RATIO",
    "fusion": "MODEL.VIT_UWA.FUSION",
    "high_pass": "MODEL.VIT_UWA.HIGH_PASS",
    "window_size": "MODEL.VIT_UWA.WINDOW_SIZE",
    "num_neighbours": "MODEL.WATERMASK.NUM_NEIGHBOURS",
    "boundary_merge": "MODEL.WATERMASK.BOUNDARY_MERGE",
    "boundary_threshold": "MODEL.WATERMASK.BOUNDARY_THRESHOLD",
    "inference_window": "MODEL.WATERMASK.INFERENCE_WINDOW",
}
_INPUT_KEYS = {
    "pixel_mean": "MODEL.PIXEL_MEAN",
    "pixel_std": "MODEL.PIXEL_STD",
    "input_format": "INPUT.FORMAT",
}


def find_setting_differences(weights: Weights, model: nn.Module) -> list[str]:
    """Describe where ``model`` differs from the one that ``weights`` were trained in.

    Only a model file records that. timm's and Detectron2's weights follow known conventions.
    """
    if weights.info is not None:
        with report_invalid_header(weights.source):
            architecture = weights.info.architecture
            return [*_compare_inputs(architecture, model), *_compare_modules(architecture, model)]
    if is_hub_name(weights.source):
        return [*_compare_inputs({"input_format": "RGB"}, model), *_find_1x1_strides(model)]
    if weights.is_caffe_style:
        return list(_compare_inputs({"input_format": "BGR"}, model))
    return []


def _compare_inputs(architecture: dict[str, Any], model: nn.Module) -> Iterator[str]:
    for name, yacs_key in _INPUT_KEYS.items():
        expected, actual = architecture.get(name), getattr(model, name, None)
        if expected is None or actual is None:
            continue
        if isinstance(actual, torch.Tensor):
            actual = [round(value, 3) for value in actual.flatten().tolist()]
            if len(actual) == len(expected) and np.allclose(actual, expected, atol=1e-3):
                continue
        if actual != expected:
            yield f"{name} ({yacs_key}) is {actual}, expected {expected}"


@torch.random.fork_rng(devices=[])
def _compare_modules(architecture: dict[str, Any], model: nn.Module) -> list[str]:
    """Describe the first difference in each attribute. A model with a custom part has none."""
    validate_sizes(architecture)
    differences: dict[str, str] = {}
    modules = dict(model.named_modules())
    with suppress(UnknownPartError):
        with torch.device("meta"):
            reference = build_architecture(architecture)
        for path, module in reference.named_modules():
            for name, yacs_key in _ATTRIBUTES.items():
                expected = vars(module).get(name)
                actual = getattr(modules.get(path), name, expected)
                if name in vars(module) and actual != expected:
                    text = f"{path}.{name} ({yacs_key}) is {actual}, expected {expected}"
                    differences.setdefault(name, text)
        rpn = architecture.get("proposal_generator") or {}
        generator = modules.get("proposal_generator.anchor_generator")
        if generator is not None and "anchor_generator" in rpn:
            anchors = _list_anchors(build_architecture(rpn["anchor_generator"]))
            if _list_anchors(generator) != anchors:
                sizes = rpn["anchor_generator"]["sizes"]
                differences["anchors"] = f"the anchors (MODEL.ANCHOR_GENERATOR) are not {sizes}"
    return list(differences.values())


def _list_anchors(generator: nn.Module) -> list[Any]:
    return [anchors.round().tolist() for anchors in generator.buffers()]


def _find_1x1_strides(model: nn.Module) -> list[str]:
    return [
        f"{path}.conv1.stride ({_ATTRIBUTES['stride']}) is {block.conv1.stride}, expected (1, 1)"
        for path, block in model.named_modules()
        if isinstance(block, BottleneckBlock) and block.conv1.stride != (1, 1)
    ][:1]
