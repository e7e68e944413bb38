"""Access to any model's output types and detection settings, whatever its architecture."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from detectron2.modeling import FastRCNNOutputLayers, GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from torch import nn

from .cascade import CascadeHeads
from .joint import DenseProposals, JointRCNN
from .one_stage import OneStageDetector
from .rcnn import RCNN
from .score_shift import ScoreShift, add_score_shift
from .segmentor import Segmentor

_PROPOSALS_PER_OBJECT = 4  # approximately, after NMS in a crowded image


class OutputTypes(NamedTuple):
    has_objects: bool
    has_masks: bool
    has_class_map: bool
    other_classes: list[str]  # only in the class map, where they follow the object classes


def is_semantic(meta_architecture: type) -> bool:
    """Return whether models of this class predict only a class for every pixel."""
    return isinstance(meta_architecture, type) and issubclass(meta_architecture, Segmentor)


def get_output_types(model: nn.Module) -> OutputTypes:
    if is_semantic(type(model)):
        return OutputTypes(False, False, True, [])
    has_masks = isinstance(model, GeneralizedRCNN) and get_stages(model)[-1].mask_on
    if isinstance(model, JointRCNN) and model.cover_head is not None:
        return OutputTypes(True, has_masks, True, model.cover_head.other_classes)
    return OutputTypes(True, has_masks, False, [])


def limit_detections(model: nn.Module, min_score: float | None, max_detections: int | None) -> None:
    """Set a model's score threshold and its limit on detections. ``None`` changes nothing."""
    if (selector := _get_selector(model)) is None:
        return
    if min_score is not None:
        selector.test_score_thresh = min_score
    if max_detections is not None:
        selector.test_topk_per_image = max_detections


def set_count_thresholds(model: nn.Module, thresholds: Sequence[float]) -> None:
    """Make a model shift its scores so that ``thresholds``, by label, map to 0.5.

    This replaces any previous shift. Empty ``thresholds`` remove it.
    """
    selector = _get_selector(model)
    layers = list(selector.modules()) if isinstance(selector, nn.Module) else []
    for layer in layers:
        if thresholds and isinstance(layer, FastRCNNOutputLayers):
            add_score_shift(layer)
    shifting_layers = [layer for layer in layers if hasattr(layer, "score_shift")]
    for layer in shifting_layers:
        layer.score_shift = ScoreShift(thresholds).to(next(model.parameters()).device)
    if thresholds and not shifting_layers:
        warnings.warn(
            f"count_thresholds are not applied: {type(selector or model).__name__} is not a "
            "FastRCNNOutputLayers and has no `score_shift`",
            stacklevel=2,
        )


def estimate_capacity(model: nn.Module) -> int:
    """Estimate how many objects a model can detect in one image."""
    if (selector := _get_selector(model)) is None:
        return 0
    generator = getattr(model, "proposal_generator", None)
    if isinstance(generator, RPN):
        max_proposals = generator.post_nms_topk[False]
    elif isinstance(generator, DenseProposals):
        max_proposals = generator.test_proposals
    else:
        return selector.test_topk_per_image
    return min(selector.test_topk_per_image, max(max_proposals // _PROPOSALS_PER_OBJECT, 1))


def predict_compact(model: nn.Module, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Run any model, without upsampling its masks and class logits if it supports that."""
    return model.predict_compact(inputs) if isinstance(model, RCNN) else model(inputs)


def _get_selector(model: nn.Module) -> Any:
    """Return the module that thresholds and suppresses detections, if the model has one."""
    if isinstance(model, GeneralizedRCNN):
        predictor = get_stages(model)[-1].box_predictor  # a list in Detectron2's cascade
        return predictor[-1] if isinstance(predictor, nn.ModuleList) else predictor
    return model.head if isinstance(model, OneStageDetector) else None


def get_stages(model: GeneralizedRCNN) -> list[Any]:
    """Return the RoI heads of each stage of a cascade, or a list of the model's only RoI heads."""
    heads = model.roi_heads
    return list(heads.stages) if isinstance(heads, CascadeHeads) else [heads]
