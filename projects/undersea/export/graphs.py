"""Traceable single-image wrappers of the models, for images of any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling import RCNN, RoIAlignPooler, Segmentor
from ..modeling.nms import Selection
from ..modeling.tensor_detector import TensorDetector
from .operators import DynamicAvgPool, ExportableFunctions, pool_rois, select_boxes


class DetectorGraph(TensorDetector):
    """Maps an RGB image (1, 3, H, W) to boxes, scores, labels, and any masks and class logits.

    With a species head it also scores a ``crop``, which is independent of the image.
    """

    def __init__(self, model: RCNN) -> None:
        super().__init__(model)
        self.output_names = ["boxes", "scores", "labels"]
        self.output_names += ["masks"] * self.outputs.has_masks
        self.output_names += ["class_logits"] * self.outputs.has_class_map
        self.output_names += ["species_scores"] * bool(getattr(model, "species_head", None))

    def forward(
        self, image: Tensor, min_score: Tensor, max_detections: Tensor, crop: Tensor | None = None
    ) -> list[Tensor]:
        height, width = image.shape[2:]
        padded = _pad_images((image - self.model.pixel_mean) / self.model.pixel_std)
        bounds = torch.stack([image.new_full((1, 1), side) for side in (width, height) * 2], dim=2)
        with ExportableFunctions():
            detections = self.detect(padded, bounds, min_score, max_detections)
            rows = detections.is_valid[0].nonzero()[:, 0]
            outputs = [values[0][rows] for values in detections[:4] if values is not None]
            if detections.class_logits is not None:
                outputs.append(detections.class_logits[0, :, :height, :width])
            if crop is not None:
                outputs.append(self.model.species_head(self.model.embed_crops(crop))[0])
        return outputs

    def select_boxes(self, boxes: Tensor, scores: Tensor, *settings: Any) -> Selection:
        """Use ONNX's operator, which has no capacity and is always exact."""
        iou_threshold, *limits = settings[:3]
        rows = select_boxes(boxes[0], scores[0], iou_threshold, *map(torch.as_tensor, limits))
        indices = rows[:, 0] * scores.shape[2] + rows[:, 1]
        is_valid = torch.arange(rows.shape[0]) < rows.shape[0] - 1
        return Selection(indices[None], is_valid[None], torch.ones(1, dtype=torch.bool))

    def pool_boxes(self, pooler: RoIAlignPooler, maps: list[Tensor], boxes: Tensor) -> Tensor:
        return pool_rois(pooler, maps, boxes[0])


class SegmentorGraph(nn.Module):
    """Maps an RGB image (1, 3, H, W) to class logits, with all its sliding windows as one batch."""

    def __init__(self, model: Segmentor) -> None:
        super().__init__()
        self.model, self.output_names = model, ["class_logits"]
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.AdaptiveAvgPool2d):
                    setattr(parent, name, DynamicAvgPool(child.output_size))  # type: ignore[arg-type]

    def forward(self, image: Tensor) -> list[Tensor]:
        rows, columns = (self._make_windows(side) for side in image.shape[2:])
        crops = self.model.normalize(image[0])[:, rows.flatten()][..., columns.flatten()]
        crops = crops.view(3, *rows.shape, *columns.shape).permute(1, 3, 0, 2, 4).flatten(0, 1)

        padded = _pad_images(crops)
        with ExportableFunctions():
            logits = self.model.head(list(self.model.backbone(padded).values()))
        logits = F.interpolate(logits, padded.shape[2:], mode="bilinear")
        logits = logits[:, :, : rows.shape[1], : columns.shape[1]]

        mosaic = logits.unflatten(0, (rows.shape[0], columns.shape[0])).permute(2, 0, 3, 1, 4)
        mosaic = mosaic.flatten(3).flatten(1, 2)
        mosaic = _make_averaging_matrix(rows, image.shape[2]) @ mosaic
        return [mosaic @ _make_averaging_matrix(columns, image.shape[3]).T]

    def _make_windows(self, length: int) -> Tensor:
        """Return the pixel indices (windows, side) of each window along one axis."""
        side, stride = torch.sym_min(length, self.model.window_size), self.model.window_stride
        count = (length - side + stride - 1) // stride + 1
        return (torch.arange(count) * stride).clamp(max=length - side)[:, None] + torch.arange(side)


def _pad_images(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    # Written as a product, the padded size lets the tracer prove that every stride divides it.
    return F.pad(images, (0, (width + 31) // 32 * 32 - width, 0, (height + 31) // 32 * 32 - height))


def _make_averaging_matrix(windows: Tensor, length: int) -> Tensor:
    """Return the weight (length, windows × side) of each pixel of each window in the result."""
    coverage = (torch.arange(length)[:, None] == windows.flatten()).float()
    return coverage / coverage.sum(1, keepdim=True)
