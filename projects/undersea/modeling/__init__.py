"""Detectors and segmentors for the two models, where Detectron2's are missing or differ."""

from .cascade import CascadeHeads
from .joint import (
    CoverHead,
    DenseProposals,
    JointRCNN,
    RescoringPredictor,
    RescoringROIHeads,
    SpeciesHead,
)
from .layers import BoxPredictor, RoIAlignPooler, XavierBoxHead, XavierFPN
from .mask2former import Mask2FormerHead
from .one_stage import ATSSHead, ExtraLevels, GFLHead, OneStageDetector
from .rcnn import RCNN
from .resnet import resnet
from .rpn import AnchorMatcher, ProposalNetwork
from .segmentor import Segmentor
from .upernet import UperNetHead

__all__ = [
    "RCNN",
    "ATSSHead",
    "AnchorMatcher",
    "BoxPredictor",
    "CascadeHeads",
    "CoverHead",
    "DenseProposals",
    "ExtraLevels",
    "GFLHead",
    "JointRCNN",
    "Mask2FormerHead",
    "OneStageDetector",
    "ProposalNetwork",
    "RescoringPredictor",
    "RescoringROIHeads",
    "RoIAlignPooler",
    "Segmentor",
    "SpeciesHead",
    "UperNetHead",
    "XavierBoxHead",
    "XavierFPN",
    "resnet",
]
