"""The bundled model's framework: instances and cover in one pass, trained on partial labels.

Every class has an independent sigmoid, so the loss can exclude a class that an image does not
label, instead of treating it as background.
"""

from .batch import BatchCollator
from .cover_head import CoverHead
from .model import JointRCNN
from .proposals import DenseProposals
from .roi_heads import RescoringPredictor, RescoringROIHeads
from .species_head import SpeciesHead

__all__ = [
    "BatchCollator",
    "CoverHead",
    "DenseProposals",
    "JointRCNN",
    "RescoringPredictor",
    "RescoringROIHeads",
    "SpeciesHead",
]
