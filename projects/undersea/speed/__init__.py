"""Optimizations that make a model faster without changing what it computes.

Each is applied to a built model, so that every model's forward pass is written once.
"""

from .prepare import prepare_for_inference, prepare_for_training

__all__ = ["prepare_for_inference", "prepare_for_training"]
