"""Run a detector on an image of any size, using only NumPy. Backends are imported lazily."""

from .backends.selection import load_detector
from .detection import Detection
from .detector import Detector, ModelInfo, ModelOptions, Prediction
from .image_inference import ImageInference, ImageResult

__all__ = [
    "Detection",
    "Detector",
    "ImageInference",
    "ImageResult",
    "ModelInfo",
    "ModelOptions",
    "Prediction",
    "load_detector",
]
