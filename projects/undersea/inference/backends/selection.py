"""Select the backend that runs a model."""

import shutil
from importlib.util import find_spec

from ...errors import InputError, require_detectron2
from ...model_zoo.bundled import WEIGHTS_FILE, locate_weights
from ..detector import Detector, ModelOptions


def load_detector(options: ModelOptions) -> Detector:
    """Load a model. Exported models, and the bundled one on a CPU, run without torch."""
    path = locate_weights(options.weights)
    is_exported = path.suffix.lower() == ".onnx"
    if is_exported and (options.config or options.device not in ("auto", "cpu")):
        raise InputError(
            f"{path} is an ONNX model, which takes no --config and runs only on the CPU. For a "
            "GPU, pass the model file that it was exported from"
        )
    if is_exported or (path == WEIGHTS_FILE and not options.config and _is_cpu(options.device)):
        from .openvino_backend import OnnxDetector

        return OnnxDetector(path, options)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path == WEIGHTS_FILE and not options.config:
        require_detectron2(f"the device {options.device}", "Or omit --device to use the CPU")
    hint = "Or convert it with `undersea export` on a computer that has them"
    require_detectron2(f"running {path.name}", hint)
    from .torch_backend import TorchDetector

    return TorchDetector(options)


def _is_cpu(device: str) -> bool:
    if device != "auto":
        return device == "cpu"
    # Importing torch takes seconds, so it is queried only if a GPU is likely.
    if not (shutil.which("nvidia-smi") and find_spec("torch") and find_spec("detectron2")):
        return True
    from .torch_backend import has_gpu

    return not has_gpu()
