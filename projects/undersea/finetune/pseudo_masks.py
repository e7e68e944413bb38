"""Predict masks for objects that have only a box, with a model that was trained on real masks.

Without them, the mask head would degrade as the backbone's features change.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from pycocotools import mask as rle

from ..data.mappers import read_record_image
from ..engine import Predictor
from ..engine.environment import autocast
from ..geometry import Box, LocalMask, compute_box_ious
from ..labels.records import Record, xywh_to_xyxy
from ..progress import ProgressBar
from .initial_model import InitialModel
from .run_settings import RunSettings

_TARGET_MASKED_IMAGES = 200  # for a model that can train on boxes alone in the other images
_MIN_BOX_IOU = 0.6  # between the bounding box of a pseudo-mask and the labelled box


def add_pseudo_masks(
    records: Sequence[Record],
    initial_model: InitialModel,
    settings: RunSettings,
    device: str,
    precision: str,
) -> list[Record]:
    """Return ``records``, with ``segmentation`` and ``is_guess`` added to box annotations."""
    records = list(records)
    box_indices = [
        index
        for index, record in enumerate(records)
        if any(map(_is_box_only, record["annotations"]))
    ]
    allows_partial_labels = initial_model.supports_partial_labels
    if allows_partial_labels:
        masked_count = sum(
            any("segmentation" in annotation for annotation in record["annotations"])
            for record in records
        )
        box_indices = (
            np.random.default_rng(0)
            .permutation(box_indices)[: max(_TARGET_MASKED_IMAGES - masked_count, 0)]
            .tolist()
        )
    if not (box_indices and "roi_heads" in initial_model.cfg.model):
        return records

    # Such a model has a class-agnostic mask head. For other models, use the bundled model.
    weights = (
        [initial_model.weights.source]
        if allows_partial_labels and initial_model.weights and not settings.config
        else []
    )
    predictor = Predictor(
        *weights, min_size=settings.short_side, device=device, precision=precision
    )
    for index in ProgressBar(box_indices, "Outlining boxes", leave=False, disable=None):
        record = records[index]
        annotations = [dict(annotation) for annotation in record["annotations"]]
        boxes = [
            xywh_to_xyxy(annotation["bbox"])
            for annotation in annotations
            if _is_box_only(annotation)
        ]
        masks = _predict_masks(predictor, read_record_image(record), boxes)
        for annotation, box, mask in zip(
            [*filter(_is_box_only, annotations)], boxes, masks, strict=True
        ):
            encoded_mask = mask.encode(record["height"], record["width"])
            if (
                not allows_partial_labels
                or compute_box_ious(xywh_to_xyxy(rle.toBbox(encoded_mask)), box) >= _MIN_BOX_IOU
            ):
                annotation.update(segmentation=encoded_mask, is_guess=True)
        records[index] = record | {"annotations": annotations}
    return records


def _predict_masks(predictor: Predictor, image: np.ndarray, boxes: list[Box]) -> list[LocalMask]:
    model_input, (height, width) = predictor.mapper.prepare(image), image.shape[:2]
    size, scaled_boxes = model_input["image"].shape[1:], Boxes(torch.tensor(boxes))
    scaled_boxes.scale(size[1] / width, size[0] / height)
    instances = Instances(
        size, pred_boxes=scaled_boxes, pred_classes=torch.zeros(len(boxes), dtype=torch.int64)
    )
    model: Any = predictor.model
    with torch.no_grad(), autocast(predictor.device, predictor.precision):
        (output,) = model.inference([model_input], [instances], do_postprocess=False)
    masks = output.pred_masks[:, 0].float().cpu().numpy()
    return [
        LocalMask.from_probabilities(mask, box, height, width)
        for mask, box in zip(masks, boxes, strict=True)
    ]


def _is_box_only(annotation: Record) -> bool:
    return "segmentation" not in annotation and not annotation["iscrowd"]
