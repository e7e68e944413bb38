"""Model files, published checkpoints and pretrained backbones. Reading one never runs code."""

from ..model_zoo.bundled import BUNDLED, locate_weights
from ..model_zoo.hub import is_hub_name
from .header import describe_config, update_header
from .loading import build_with_weights, describe_model, get_full_model_source, load_model
from .model_file import save_model
from .transfer import load_pretrained
from .weights import read_weights

__all__ = [
    "BUNDLED",
    "build_with_weights",
    "describe_config",
    "describe_model",
    "get_full_model_source",
    "is_hub_name",
    "load_model",
    "load_pretrained",
    "locate_weights",
    "read_weights",
    "save_model",
    "update_header",
]
