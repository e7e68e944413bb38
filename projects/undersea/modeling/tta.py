"""Test-time augmentation with several scales and flipping, as in ``GeneralizedRCNNWithTTA``.

That class takes only yacs configs, and its resizing differs from that of training here.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from torch import Tensor

Size = tuple[int, int]


class View(NamedTuple):
    image: Tensor
    is_flipped: bool
    weight: float

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[2]

    def transform_instances(self, instances: Instances, size: Size) -> Instances:
        """Map the boxes of ``instances`` to an image of ``size``, into or out of this view."""
        height, width = instances.image_size
        boxes = instances.pred_boxes.tensor
        if self.is_flipped:
            left, top, right, bottom = boxes.unbind(1)
            boxes = torch.stack([width - right, top, width - left, bottom], dim=1)
        boxes = Boxes(boxes * boxes.new_tensor([size[1] / width, size[0] / height] * 2))
        fields = {"scores": instances.scores, "pred_classes": instances.pred_classes}
        return Instances(size, pred_boxes=boxes, **fields)


def has_views(request: dict[str, Any], flip: bool) -> bool:
    return flip or "scales" in request


def make_views(request: dict[str, Any], flip: bool) -> list[View]:
    """Return the views of an input, which may have ``"scales"``: resized images with weights."""
    flips = [False, True] if flip else [False]
    return [
        View(image.flip(2) if is_flipped else image, is_flipped, weight / len(flips))
        for image, weight in request.get("scales", [(request["image"], 1)])
        for is_flipped in flips
    ]


def merge_detections(
    views: Iterable[View], detect: Callable[[Tensor], Instances], size: Size, selector: Any
) -> Instances:
    """Run NMS on the detections of all views, with the settings of a model's ``selector``."""
    per_view = [view.transform_instances(detect(view.image), size) for view in views]
    detections = Instances.cat(per_view)
    boxes, iou_threshold = detections.pred_boxes.tensor, selector.test_nms_thresh
    keep_indices = batched_nms(boxes, detections.scores, detections.pred_classes, iou_threshold)
    return detections[keep_indices[: selector.test_topk_per_image]]


def average_masks(
    views: Iterable[View],
    detect: Callable[[Tensor, list[Instances]], Instances],
    instances: Instances,
) -> Tensor:
    """Average the mask probabilities (R, 1, M, M) that each view gives for the same boxes."""
    total = torch.zeros(())
    for view in views:
        masks = detect(view.image, [view.transform_instances(instances, view.size)]).pred_masks
        total = total + view.weight * (masks.flip(3) if view.is_flipped else masks)
    return total
