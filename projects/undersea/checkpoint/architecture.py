"""Serialize a model's config as JSON, from which only the parts listed here can be built."""

from typing import Any

from detectron2.config import LazyCall
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
)
from omegaconf import DictConfig, OmegaConf

import vit_uwa
import watermask

from .. import modeling
from ..config.loading import get_target

# The keys are stored in model files, so a released key must not change.
PARTS: dict[str, Any] = {
    "RCNN": modeling.RCNN,
    "ATSSHead": modeling.ATSSHead,
    "AnchorMatcher": modeling.AnchorMatcher,
    "BoxPredictor": modeling.BoxPredictor,
    "CascadeHeads": modeling.CascadeHeads,
    "CoverHead": modeling.CoverHead,
    "DenseProposals": modeling.DenseProposals,
    "ExtraLevels": modeling.ExtraLevels,
    "GFLHead": modeling.GFLHead,
    "JointRCNN": modeling.JointRCNN,
    "Mask2FormerHead": modeling.Mask2FormerHead,
    "OneStageDetector": modeling.OneStageDetector,
    "ProposalNetwork": modeling.ProposalNetwork,
    "RescoringPredictor": modeling.RescoringPredictor,
    "RescoringROIHeads": modeling.RescoringROIHeads,
    "RoIAlignPooler": modeling.RoIAlignPooler,
    "Segmentor": modeling.Segmentor,
    "SpeciesHead": modeling.SpeciesHead,
    "UperNetHead": modeling.UperNetHead,
    "XavierBoxHead": modeling.XavierBoxHead,
    "XavierFPN": modeling.XavierFPN,
    "resnet": modeling.resnet,
    "BEiT": vit_uwa.BEiT,
    "DINOv2": vit_uwa.DINOv2,
    "ViT": vit_uwa.ViT,
    "ViTUWA": vit_uwa.ViTUWA,
    "WaterMaskHead": watermask.WaterMaskHead,
    "WaterMaskROIHeads": watermask.WaterMaskROIHeads,
    "Box2BoxTransform": Box2BoxTransform,
    "DefaultAnchorGenerator": DefaultAnchorGenerator,
    "FastRCNNConvFCHead": FastRCNNConvFCHead,
    "FastRCNNOutputLayers": FastRCNNOutputLayers,
    "FPN": FPN,
    "GeneralizedRCNN": GeneralizedRCNN,
    "LastLevelMaxPool": LastLevelMaxPool,
    "MaskRCNNConvUpsampleHead": MaskRCNNConvUpsampleHead,
    "Matcher": Matcher,
    "ROIPooler": ROIPooler,
    "RPN": RPN,
    "ShapeSpec": ShapeSpec,
    "StandardROIHeads": StandardROIHeads,
    "StandardRPNHead": StandardRPNHead,
}


class UnknownPartError(LookupError):
    """The architecture has a part that is not in :data:`PARTS`, such as a custom head."""


def serialize_architecture(model: DictConfig) -> dict[str, Any]:
    """Serialize the lazy config ``model``: resolve its interpolations and name its parts."""
    return _serialize_node(OmegaConf.to_container(model, resolve=True))


def build_architecture(node: Any) -> Any:
    """Instantiate a serialized architecture, without importing or evaluating anything."""
    if isinstance(node, list):
        return [build_architecture(item) for item in node]
    if not isinstance(node, dict):
        return node
    arguments = {key: build_architecture(value) for key, value in node.items() if key != "part"}
    return _get_part(node["part"])(**arguments) if "part" in node else arguments


def to_config(node: Any) -> Any:
    """Convert a serialized architecture to a lazy config. Reject strings that would evaluate."""
    if isinstance(node, list):
        return [to_config(item) for item in node]
    if isinstance(node, str) and ("${" in node or node == "_target_"):
        raise UnknownPartError(node)
    if not isinstance(node, dict):
        return node
    arguments = {to_config(key): to_config(value) for key, value in node.items() if key != "part"}
    return LazyCall(_get_part(node["part"]))(**arguments) if "part" in node else arguments


def find_part_name(target: object) -> str | None:
    return next((name for name, part in PARTS.items() if part is target), None)


def _get_part(name: str) -> Any:
    if name not in PARTS:
        raise UnknownPartError(name)
    return PARTS[name]


def _serialize_node(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_serialize_node(item) for item in node]
    if not isinstance(node, dict):
        return node if isinstance(node, str | int | float | None) else {"part": repr(node)}
    arguments = {key: _serialize_node(value) for key, value in node.items() if key != "_target_"}
    if "_target_" not in node:
        return arguments
    target = get_target(node)
    return {"part": find_part_name(target) or repr(target), **arguments}
