"""ATSS and GFL: detectors that predict a box at every cell of a pyramid, and no masks."""

from .atss import ATSSHead
from .detector import ExtraLevels, OneStageDetector
from .gfl import GFLHead

__all__ = ["ATSSHead", "ExtraLevels", "GFLHead", "OneStageDetector"]
