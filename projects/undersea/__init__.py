"""Underwater segmentation with WaterMask and ViT-UWA.

Importing this package is instant: torch and Detectron2 are imported on first use.
"""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from .errors import InputError, require_detectron2

if TYPE_CHECKING:
    from .config.loading import load_config
    from .engine.predictor import Predictor
    from .survey import predict, report

__all__ = ["InputError", "Predictor", "load_config", "predict", "report"]
__version__ = version("undersea")

_LAZY_MODULES = {
    "Predictor": ".engine.predictor",
    "load_config": ".config.loading",
    "predict": ".survey",
    "report": ".survey",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _LAZY_MODULES[name] != ".survey":
        require_detectron2(f"undersea.{name}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def _load_checkpoint(load: Any, checkpointer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Wrap ``DetectionCheckpointer.load``. Unlike a path handler, this can check the model."""
    adapters = import_module(".checkpoint.detectron2_adapters", __name__)
    if not adapters.is_undersea_source(source := str(args[0] if args else kwargs["path"])):
        return load(*args, **kwargs)
    model = checkpointer.model
    adapters.load_checked_weights(model, source, strict=not model.training)
    return {}


def _restore_numpy_aliases(module: ModuleType) -> None:
    import_module(".compat", __name__).restore_numpy_aliases(module)


# Each hook runs as soon as its part of Detectron2 is imported, which it may be already.
register_post_import_hook(lambda _: import_module(".data", __name__), "detectron2.data")
register_post_import_hook(_restore_numpy_aliases, "detectron2.data.build")
register_post_import_hook(_restore_numpy_aliases, "detectron2.evaluation.sem_seg_evaluation")
register_post_import_hook(
    lambda module: wrap_function_wrapper(module, "DetectionCheckpointer.load", _load_checkpoint),
    "detectron2.checkpoint",
)
