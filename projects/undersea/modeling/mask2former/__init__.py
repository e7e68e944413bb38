"""Mask2Former (Cheng et al., CVPR 2022) as a head for semantic segmentation."""

from .head import Mask2FormerHead

__all__ = ["Mask2FormerHead"]
