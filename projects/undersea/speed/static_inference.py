"""An R-CNN's inference as one CUDA graph, from uint8 images to masks, with one synchronization.

Shapes: B images of H×W pixels with padding, K detections per image with padding.
"""

import copy
from collections.abc import Hashable
from numbers import Real
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..modeling.comparison import find_difference, to_arrays
from ..modeling.introspection import get_output_types, get_stages
from ..modeling.losses import clip_boxes, to_bounds
from ..modeling.padding import pad_images, upload
from ..modeling.rcnn import RCNN, Predict, Records, get_output_size
from ..modeling.tensor_detector import Detections, TensorDetector
from .cuda_graphs import describe_error, warn_of_fallback
from .replayed_module import ReplayedModule

_TOLERANCE = 0.05  # of the comparison with the dynamic path, whose 16-bit sums round differently
_MAX_EMPTY_COMPARISONS = 8  # without a detection to compare, before the graph is trusted anyway


class StaticRCNN(TensorDetector):
    """Maps uint8 images (B, H, W, 3) to their detections, valid ones first, and their counts."""

    def forward(self, images: Tensor, sizes: Tensor, *_: Hashable) -> tuple[Detections, Tensor]:
        """``sizes`` (B, 2, 2) has the height and width of each input, and of its output.

        A count is -1 if that image's detections may differ from those of the dynamic path.
        """
        predictor = self.stages[-1].box_predictor
        bounds, output_bounds = to_bounds(sizes[:, 0]), to_bounds(sizes[:, 1])
        images = self.model.normalize_images(images, sizes[:, 0])
        limits = predictor.test_score_thresh, predictor.test_topk_per_image
        detections = self.detect(images, bounds, *limits)

        order = detections.is_valid.byte().argsort(dim=1, descending=True, stable=True)
        rows = torch.arange(len(order), device=order.device)[:, None], order
        detections = detections._replace(
            boxes=clip_boxes(detections.boxes[rows] * (output_bounds / bounds), output_bounds),
            scores=detections.scores[rows],
            labels=detections.labels[rows],
            masks=None if detections.masks is None else detections.masks[rows],
        )
        return detections, detections.is_valid.sum(1).where(detections.is_exact, -1)


class StaticInference:
    """The ``fast_path`` of an :class:`RCNN`. Any image that it cannot serve takes the dynamic path.

    Images of one size, rounded up to 32 pixels, share a graph, and so do batch sizes up to the
    next power of two.
    """

    def __init__(self, model: RCNN, compile: bool = False) -> None:
        # The copy shares its layers with `model`, and avoids a cycle that would delay freeing them.
        self.detector = StaticRCNN(copy.copy(model)).eval()
        self.replayed = ReplayedModule(self.detector, compile)
        self.is_enabled = True
        self._remaining_comparisons = _MAX_EMPTY_COMPARISONS

    def __call__(self, inputs: Records, predict_dynamically: Predict) -> Records:
        cause = None
        try:
            results = self.predict(inputs) if self.is_enabled else None
        except Exception as error:  # any layer may fail in a compilation, or run out of memory
            cause = describe_error(error)
        if cause:  # outside the handler, whose traceback holds the failed call's tensors
            self.replayed.release_graphs()
            expected = predict_dynamically(inputs)  # raises if the error is not the graph's
            self._disable(cause)
            return expected
        if results is None or not any(results):
            return predict_dynamically(inputs)
        if self._remaining_comparisons:
            self._compare_results(results, expected := predict_dynamically(inputs))
            return expected
        pairs = zip(results, inputs, strict=True)
        return [result or predict_dynamically([request])[0] for result, request in pairs]

    def predict(self, inputs: Records) -> list[dict[str, Any] | None] | None:
        """Return each image's result if it is exact, or ``None`` if the batch has no graph yet."""
        model, stages = self.detector.model, self.detector.stages
        if (get_stages(model), get_output_types(model)) != (stages, self.detector.outputs):
            return None
        if stages[-1].box_predictor.test_topk_per_image < 1:  # it means no limit
            return None
        device, batch_size = model.device, 1 << (len(inputs) - 1).bit_length()
        padded = inputs + inputs[-1:] * (batch_size - len(inputs))
        images, sizes = pad_images([request["image"] for request in padded], device.type == "cuda")
        output_sizes = torch.tensor([get_output_size(request) for request in padded])
        sizes = torch.stack([sizes, output_sizes], dim=1)
        outputs = self.replayed(
            upload(images, device), upload(sizes, device), *self._get_settings()
        )
        if outputs is None:
            return None
        detections, counts = outputs
        return [
            None if count < 0 else _get_result(detections, index, count, request)
            for index, (request, count) in enumerate(zip(inputs, counts.tolist(), strict=False))
        ]

    def _get_settings(self) -> list[Hashable]:
        """Return the thresholds and limits that a graph would hold as constants."""
        generator = self.detector.model.proposal_generator
        layers = [generator, self.detector.stages[-1].box_predictor]
        layers += [stage.mask_head for stage in self.detector.stages if stage.mask_on]
        values = [value for layer in layers for value in vars(layer).values()]
        for name in ("pre_nms_topk", "post_nms_topk"):
            values += getattr(generator, name, {}).values()
        return [value for value in values if isinstance(value, Real)]  # NumPy's scalars too

    def _compare_results(self, results: list[dict[str, Any] | None], expected: Records) -> None:
        predictor = self.detector.stages[-1].box_predictor
        self._remaining_comparisons -= 1
        for result, expected_result in zip(results, expected, strict=True):
            if result is None:
                continue
            first, second = to_arrays(result), to_arrays(expected_result)
            # Rounding may move a detection across the threshold, or across the limit.
            is_full = len(second["scores"]) == predictor.test_topk_per_image
            cutoff = second["scores"][-1] if is_full else predictor.test_score_thresh
            for pair in (first, second), (second, first):
                if difference := find_difference(*pair, _TOLERANCE, cutoff + _TOLERANCE):
                    return self._disable(f"it differs from the dynamic path in its {difference}")
            if len(second["scores"]):
                self._remaining_comparisons = 0
        return None

    def _disable(self, cause: str) -> None:
        self.is_enabled = False
        self.replayed.release_graphs()
        warn_of_fallback(cause)


def _get_result(
    detections: Detections, index: int, count: int, request: dict[str, Any]
) -> dict[str, Any]:
    instances = Instances(
        get_output_size(request),
        pred_boxes=Boxes(detections.boxes[index, :count]),
        scores=detections.scores[index, :count],
        pred_classes=detections.labels[index, :count],
    )
    if detections.masks is not None:
        instances.pred_masks = detections.masks[index, :count, None]
    result: dict[str, Any] = {"instances": instances}
    if detections.class_logits is not None:
        height, width = request["image"].shape[1:]
        result["sem_seg"] = detections.class_logits[index, :, :height, :width]
    return result
