"""Write a survey's tables, images and report. Each is a function of the store."""

from .exporter import export_survey

__all__ = ["export_survey"]
