"""Encode the result of inference on an image as the records that the store keeps."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import cv2
import numpy as np

from ..geometry import Polygons, compute_union_area
from ..inference import Detection, ImageResult, ModelInfo
from ..inference.class_maps import compute_cover
from .store import Frame
from .tracking import compute_mean_colour

_PNG_FLAGS = cv2.IMWRITE_PNG_COMPRESSION, 6, cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE


def build_frame_record(
    frame: Frame, image: np.ndarray, result: ImageResult, model: ModelInfo, is_video: bool = False
) -> Frame:
    """Return ``frame`` with ``result``. Video frames are numerous, so their polygons are coarse."""
    frame = replace(frame, is_saturated=result.is_saturated, detections=[])
    for detection in result.detections:
        encoded = _encode_detection(detection, frame, model, is_coarse=is_video)
        if is_video and model.is_counted(detection.label):  # computing contrast needs the mask
            colour = compute_mean_colour(image, detection.mask)
            encoded = encoded._replace(mask=detection.mask, colour=colour)
        frame.detections.append(encoded)
    if result.class_map is not None:
        frame.cover = compute_cover(result.class_map)
    return frame


def encode_class_map(result: ImageResult, model: ModelInfo) -> bytes | None:
    """Return the class map as a PNG, unless its regions are stored as detections."""
    if result.class_map is None or not model.object_classes:
        return None
    return cv2.imencode(".png", result.class_map, _PNG_FLAGS)[1].tobytes()


def compute_mask_cover(detections: Iterable[Detection], frame: Frame) -> dict[int, float]:
    """Return each class's percentage of a frame, counting a pixel once where masks overlap."""
    by_label = defaultdict(list)
    for detection in detections:
        by_label[detection.label].append(detection.to_rle(frame.height, frame.width))
    pixel_count = frame.opaque_pixel_count or frame.height * frame.width
    return {
        label: 100 * compute_union_area(masks) / pixel_count for label, masks in by_label.items()
    }


def _encode_detection(
    detection: Detection, frame: Frame, model: ModelInfo, is_coarse: bool
) -> Detection:
    polygons, rle_counts = Polygons(), None
    if model.has_masks or model.has_class_map:
        polygons = Polygons.trace(detection.mask, is_coarse)
        # Without a stored class map, cover is computed from the exact masks.
        if polygons.has_holes or not polygons or not (model.has_class_map and model.object_classes):
            rle_counts = detection.mask.encode(frame.height, frame.width)["counts"]
    x1, y1, x2, y2 = (round(float(value), 2) for value in detection.box)
    score = round(detection.score, 4)
    return Detection(
        detection.label,
        score,
        (x1, y1, x2, y2),
        polygons=polygons,
        rle_counts=rle_counts,
        area=detection.mask.area,
        model_score=score,
    )
