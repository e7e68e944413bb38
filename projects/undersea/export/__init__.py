"""Exporting a model to one ONNX file, which runs without torch or Detectron2."""

from .onnx_export import export_model

__all__ = ["export_model"]
