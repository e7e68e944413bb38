"""The shipped configs and their models, model metadata, the bundled model and the hub.

``get``, ``get_config`` and ``get_config_file`` import torch and Detectron2 on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import require_detectron2

if TYPE_CHECKING:
    from ..checkpoint.zoo import get, get_config, get_config_file

__all__ = ["get", "get_config", "get_config_file"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_detectron2(f"{__name__}.{name}")
    return getattr(import_module("..checkpoint.zoo", __name__), name)
