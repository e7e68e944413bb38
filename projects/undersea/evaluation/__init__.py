"""Evaluators for Detectron2's ``inference_on_dataset``."""

from .evaluator import Evaluator, Scores
from .instance_evaluator import InstanceEvaluator
from .semantic_evaluator import SemanticEvaluator

__all__ = ["Evaluator", "InstanceEvaluator", "Scores", "SemanticEvaluator"]
