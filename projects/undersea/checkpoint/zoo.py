"""The functions of ``undersea.model_zoo``, which follow those of ``detectron2.model_zoo``."""

from pathlib import Path

import torch
from detectron2.config import CfgNode, LazyConfig, get_cfg, instantiate
from detectron2.modeling import build_model
from omegaconf import DictConfig
from torch import nn

from vit_uwa import add_vit_uwa_config
from watermask import add_watermask_config

from .. import compat
from ..config.loading import find_shipped_config
from ..config.resolvers import get_default_device
from ..model_zoo.hub import is_hub_name
from .detectron2_adapters import load_checked_weights
from .loading import load_model


def get_config_file(name: str) -> str:
    """Return the path of a shipped config, such as ``uiis/watermask_r50_1x``.

    The suffix ``.py`` is optional. Names in ``common/`` and ``.yaml`` files are accepted too.
    """
    return str(find_shipped_config(name))


@compat.disable_telemetry()
def get_config(name: str) -> DictConfig | CfgNode:
    """Return a shipped config: a lazy one for a Python file, or a yacs one for a YAML file."""
    if (path := get_config_file(name)).endswith(".py"):
        return LazyConfig.load(path)
    cfg = get_cfg()
    add_watermask_config(cfg)
    add_vit_uwa_config(cfg)
    cfg.merge_from_file(path)
    cfg.MODEL.DEVICE = get_default_device()
    return cfg


def get(
    name: str, weights: str | Path | None = None, device: str | torch.device | None = None
) -> nn.Module:
    """Return the model of a shipped config, in training mode as Detectron2 returns it.

    Args:
        weights: a whole model's, or a backbone's hub name. By default the model is untrained.
        device: by default a GPU if there is one.
    """
    cfg, device = get_config(name), device or get_default_device()
    if isinstance(cfg, CfgNode):
        cfg.MODEL.DEVICE = "cpu"
        model = build_model(cfg)
    elif weights and not is_hub_name(weights):
        return load_model(weights, cfg)[0].to(device).train()
    else:
        model = instantiate(cfg.model)
    if weights:
        load_checked_weights(model, str(weights), strict=True)
    return model.to(device)
