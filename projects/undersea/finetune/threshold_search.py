"""Find the score thresholds that count best, for fine-tuning, evaluation and calibration.

Detections come from :class:`ImageInference`, as in a survey.

Shapes: I images, T thresholds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from ..concurrency import map_with_prefetch
from ..geometry import Box, compute_box_ious, match_greedily
from ..inference import Detection, Detector, ImageInference
from ..inference.detector import MIN_STORED_SCORE
from ..labels.records import Record, xywh_to_xyxy
from ..media.images import read_image
from ..progress import ProgressBar
from ..score_scale import shift_scores

_LOGIT_STEP = 0.1
_LOGITS = np.arange(-30, 31) * _LOGIT_STEP
_THRESHOLDS = expit(_LOGITS).round(3)
_MATCH_IOU = 0.3  # of boxes
_SMOOTHING = 0.3  # standard deviation in the logit, since the errors are a step function
_MIN_OBJECTS, _FULL_WEIGHT_OBJECTS = 3, 10  # of a class, for its errors to count at all and in full
_SHIFT_PENALTY = 0.5  # the errors that a threshold must save in order to move by 1 in the logit
_MIN_Z_SCORE = 2  # of the errors that a stricter MaxN threshold saves, over the recordings
_PILOT_IMAGES = 32  # of each data set


class LabelledImages(NamedTuple):
    """A data set on which thresholds are searched.

    Attributes:
        model_labels: the model's label for each class of the ``records``, or None to skip it.
    """

    records: Sequence[Record]
    model_labels: Sequence[int | None]


class Sample(NamedTuple):
    """The detections of one class in one image.

    Attributes:
        is_match: for each of the ``scores``, whether that detection is a labelled object.
        image_index: in its data set.
    """

    scores: np.ndarray
    is_match: np.ndarray
    object_count: int
    image_index: int = 0


class SearchResult(NamedTuple):
    """The threshold of one label group.

    Attributes:
        samples: that the threshold was chosen on, for each data set.
    """

    threshold: float
    samples: list[list[Sample]]


def match_detections(
    detections: Sequence[Detection], ious: np.ndarray, min_iou: float
) -> list[tuple[int, int]]:
    """Return (detection, object) index pairs, matched by descending score and then by IoU."""
    scores = np.array([detection.score for detection in detections])
    return match_greedily((ious >= min_iou) * (scores[:, None] + ious / 1e6), 1e-9)


def create_sample(detections: Sequence[Detection], boxes: Sequence[Box]) -> Sample:
    """Match the ``detections`` of one class in one image to its labelled ``boxes``."""
    ious = compute_box_ious([detection.box for detection in detections], boxes)
    matched_rows = [row for row, _ in match_detections(detections, ious, _MATCH_IOU)]
    scores = np.array([detection.score for detection in detections])
    return Sample(scores, np.isin(np.arange(len(detections)), matched_rows), len(boxes))


def search_thresholds(
    detector: Detector, datasets: Sequence[LabelledImages], label_groups: Sequence[Sequence[int]]
) -> list[SearchResult]:
    """Return one threshold on the detector's scores for each of the ``label_groups``.

    Which tiles a survey takes depends on the calibrated scores. So a pilot pass over a few images
    gives provisional thresholds, with which all images are then processed.
    """

    def run_pass(inference: ImageInference, images: Sequence[LabelledImages]) -> list[SearchResult]:
        by_dataset = [_collect_samples(inference, dataset) for dataset in images]
        by_group = [
            [[sample for label in labels for sample in samples[label]] for samples in by_dataset]
            for labels in label_groups
        ]
        return [SearchResult(choose_count_threshold(samples), samples) for samples in by_group]

    subsets = [
        LabelledImages(records[:: math.ceil(len(records) / _PILOT_IMAGES)], model_labels)
        for records, model_labels in datasets
    ]
    pilot = run_pass(ImageInference(detector, min_score=float(_THRESHOLDS[0])), subsets)
    thresholds = [0.5] * len(detector.info.classes)
    for labels, result in zip(label_groups, pilot, strict=True):
        for label in labels:
            thresholds[label] = result.threshold
    return run_pass(
        ImageInference(detector, min_score=MIN_STORED_SCORE, thresholds=thresholds), datasets
    )


def choose_count_threshold(datasets: Sequence[Sequence[Sample]]) -> float:
    """Return the threshold with the least mean of 1 - F1 and the relative error of the counts.

    Each of the ``datasets`` that has an object counts equally. F1 keeps false positives from
    cancelling false negatives.
    """
    losses, total_objects = [], 0
    for samples in datasets:
        if object_count := sum(sample.object_count for sample in samples):
            counts, expected = _count_detections(samples)
            matches = sum(_count_scores(sample.scores[sample.is_match]) for sample in samples)
            f1 = 2 * matches / (counts.sum(0) + object_count)
            losses.append((1 - f1 + abs(counts - expected).sum(0) / object_count) / 2)
            total_objects += object_count
    if total_objects < _MIN_OBJECTS:  # false positives alone would suppress the class
        return 0.5
    weight = total_objects * min(total_objects / _FULL_WEIGHT_OBJECTS, 1)
    return float(_THRESHOLDS[_find_minimum(weight * np.mean(losses, axis=0), default_logit=0)])


def choose_maxn_threshold(
    samples: Sequence[Sample], recordings: Sequence[Sequence[int]], count_threshold: float
) -> float:
    """Return ``count_threshold``, or a higher one whose MaxN errors are significantly smaller.

    Args:
        recordings: the ``image_index`` of each frame, for each recording.
    """
    by_image, errors = {sample.image_index: sample for sample in samples}, []
    for recording in recordings:
        frames = [by_image[index] for index in recording if index in by_image]
        if len(frames) > 1:
            counts, expected = _count_detections(frames)
            errors.append(abs(counts.max(0) - expected.max()))
    if not errors or sum(sample.object_count for sample in samples) < _MIN_OBJECTS:
        return count_threshold
    count_index = abs(_THRESHOLDS - count_threshold).argmin()
    maxn_index = _find_minimum(np.sum(errors, axis=0), _LOGITS[count_index])
    savings = np.array([error[count_index] - error[maxn_index] for error in errors])
    is_significant = savings.sum() >= max(_MIN_Z_SCORE * np.linalg.norm(savings), 1)
    is_stricter = maxn_index > count_index
    return float(_THRESHOLDS[maxn_index]) if is_significant and is_stricter else count_threshold


def _find_minimum(errors: np.ndarray, default_logit: float) -> int:
    """Return the index of the least of the smoothed ``errors`` (T), near ``default_logit``."""
    smoothed = gaussian_filter1d(errors.astype(float), _SMOOTHING / _LOGIT_STEP, mode="nearest")
    return int((smoothed + _SHIFT_PENALTY * abs(_LOGITS - default_logit)).argmin())


def _count_detections(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the detected counts (I, T) and the labelled ones (I, 1)."""
    counts = np.array([_count_scores(sample.scores) for sample in samples])
    return counts, np.array([[sample.object_count] for sample in samples])


def _count_scores(scores: np.ndarray) -> np.ndarray:
    return (scores[:, None] >= _THRESHOLDS).sum(0)


def _collect_samples(inference: ImageInference, dataset: LabelledImages) -> list[list[Sample]]:
    """Return, by label, a sample for each image with a known count. Scores are the detector's."""

    def detect_objects(record: Record) -> list[Detection]:
        image = read_image(record["file_name"], (record["height"], record["width"]))
        return inference(image).detections

    model, (records, model_labels) = inference.model, dataset
    samples: list[list[Sample]] = [[] for _ in model.classes]
    results = map_with_prefetch(detect_objects, records, inference.detector.workers)
    progress = ProgressBar(results, "Choosing thresholds", len(records), leave=False, disable=None)
    for image_index, (instances, record) in enumerate(zip(progress, records, strict=True)):
        for label in {label for label in model_labels if label is not None}:
            objects = [
                annotation
                for annotation in record["annotations"]
                if model_labels[annotation["category_id"]] == label
            ]
            if record.get("ignored") or any(annotation.get("iscrowd") for annotation in objects):
                continue
            detections = [
                detection
                for detection in instances
                if model.get_parent_label(detection.label) == label
            ]
            scores = np.array([detection.score for detection in detections])
            if inference.thresholds:
                scores = shift_scores(scores, 1 - inference.thresholds[label])
            boxes = [xywh_to_xyxy(annotation["bbox"]) for annotation in objects]
            sample = create_sample(detections, boxes)
            samples[label].append(sample._replace(scores=scores, image_index=image_index))
    return samples
