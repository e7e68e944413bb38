"""Training, evaluation and prediction."""

from ..evaluation import InstanceEvaluator, SemanticEvaluator  # config.yaml files name them here
from .evaluation import evaluate
from .launch import launch
from .muon import Muon
from .predictor import Predictor
from .train_loop import train

__all__ = [
    "InstanceEvaluator",
    "Muon",
    "Predictor",
    "SemanticEvaluator",
    "evaluate",
    "launch",
    "train",
]
