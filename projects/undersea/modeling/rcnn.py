"""The R-CNN meta-architecture."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import Tensor

from vit_uwa.tracing import pin_size

from .masks import paste_masks
from .tta import average_masks, has_views, make_views, merge_detections

Records = list[dict[str, Any]]  # a batch of Detectron2's inputs, or of its outputs
Predict = Callable[[Records], Records]


class RCNN(GeneralizedRCNN):
    """``GeneralizedRCNN`` with test-time augmentation, and inference without pasting masks.

    Args:
        flip: in inference, also run on the flipped image. See :func:`make_views` for multi-scale.

    Attributes:
        fast_path: if set, it predicts for single views, and gets the dynamic path as a fallback.
    """

    fast_path: Callable[[Records, Predict], Records] | None = None

    def __init__(self, *, flip: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.flip = flip

    def preprocess_image(self, batched_inputs: Records) -> ImageList:
        images = [{"image": pin_size(request["image"])} for request in batched_inputs]
        return super().preprocess_image(images)

    def normalize_images(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Return the (B, 3, H, W) of :meth:`preprocess_image`, for a result of ``pad_images``."""
        images = (images.permute(0, 3, 1, 2) - self.pixel_mean) / self.pixel_std
        rows, columns = (
            torch.arange(length, device=images.device) < sides[:, None]
            for length, sides in zip(images.shape[2:], sizes.T, strict=True)
        )
        return images.mul_(rows[:, None, :, None] & columns[:, None, None])

    def inference(
        self,
        batched_inputs: Records,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> Records | list[Instances]:
        if detected_instances is None and do_postprocess:
            results = self.predict_compact(batched_inputs)
            return [{"instances": ensure_pasted_masks(result["instances"])} for result in results]
        if detected_instances is None and has_views(batched_inputs[0], self.flip):
            results = [self.detect_in_views(request) for request in batched_inputs]
        else:
            results = super().inference(batched_inputs, detected_instances, do_postprocess=False)
        if not do_postprocess:
            return results
        pairs = zip(results, batched_inputs, strict=True)
        return [{"instances": ensure_pasted_masks(rescale_instances(*pair))} for pair in pairs]

    def detect_in_views(self, request: dict[str, Any]) -> Instances:
        """Detect in every view of one input, then average the masks of the merged detections."""

        def detect(image: Tensor, boxes: list[Instances] | None = None) -> Instances:
            return GeneralizedRCNN.inference(self, [{"image": image}], boxes, False)[0]

        views, size = make_views(request, self.flip), request["image"].shape[1:]
        last_stage = getattr(self.roi_heads, "stages", [self.roi_heads])[-1]
        detections = merge_detections(views, detect, size, last_stage.box_predictor)
        if last_stage.mask_on:
            detections.pred_masks = average_masks(views, detect, detections)
        return detections

    def predict_compact(self, batched_inputs: Records) -> Records:
        """Predict, leaving ``pred_masks`` as (R, 1, M, M) probabilities that span their boxes.

        Pasted, 100 masks of a 24-megapixel photo would take 2.4 GB.
        """
        if self.fast_path is None or has_views(batched_inputs[0], self.flip):
            return self._predict_dynamically(batched_inputs)
        return self.fast_path(batched_inputs, self._predict_dynamically)

    def _predict_dynamically(self, batched_inputs: Records) -> Records:
        results = self.inference(batched_inputs, do_postprocess=False)
        rescaled = map(rescale_instances, results, batched_inputs)
        return [{"instances": instances} for instances in rescaled]


def get_output_size(request: dict[str, Any]) -> tuple[int, int]:
    height, width = request["image"].shape[1:]
    return request.get("height", height), request.get("width", width)


def rescale_instances(instances: Instances, request: dict[str, Any]) -> Instances:
    """Scale the boxes to the output size of ``request``, without pasting the masks."""
    height, width = instances.image_size
    size = request.get("height", height), request.get("width", width)
    if not instances.has("pred_masks"):
        return detector_postprocess(instances, *size)

    # Under another name, the masks are filtered with their boxes but not pasted.
    fields = instances.get_fields()
    fields["box_masks"] = fields.pop("pred_masks")
    instances = detector_postprocess(instances, *size)
    instances.pred_masks = instances.get_fields().pop("box_masks")
    return instances


def ensure_pasted_masks(instances: Instances) -> Instances:
    """Paste the ``pred_masks`` of ``instances`` in place, unless they are pasted already."""
    if instances.has("pred_masks") and instances.pred_masks.ndim == 4:
        instances.pred_masks = paste_masks(instances)
    return instances
