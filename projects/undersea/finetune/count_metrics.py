"""A detector's confusion matrix and count errors."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..inference import Detection
from .threshold_search import Sample, choose_count_threshold, create_sample, match_detections

_MATCH_IOU = 0.5


class CountMetrics:
    """Accumulates the confusion matrix at ``threshold``, and samples for the count errors.

    Attributes:
        confusion: labelled class by predicted class, with a last row and column for no match.
        samples: by counted label, one for each image whose count is known.
    """

    def __init__(self, num_classes: int, threshold: float, counted_labels: Iterable[int]) -> None:
        self.threshold = threshold
        self.confusion = np.zeros((num_classes + 1, num_classes + 1), np.int64)
        self.samples: dict[int, list[Sample]] = {label: [] for label in counted_labels}

    def add_image(
        self,
        objects: Sequence[Detection],
        crowds: Sequence[Detection],
        detections: Sequence[Detection],
    ) -> None:
        """Add one image. The count of a class that has a crowd region in it is unknown."""
        for label in self.samples.keys() - {crowd.label for crowd in crowds}:
            boxes = [target.box for target in objects if target.label == label]
            candidates = [detection for detection in detections if detection.label == label]
            self.samples[label].append(create_sample(candidates, boxes))
        accepted = [detection for detection in detections if detection.score >= self.threshold]
        self._update_confusion(objects, crowds, accepted)

    def compute_errors(self, threshold: float) -> tuple[dict[int, float], dict[int, float]]:
        """Return the mean absolute and mean signed count error per image, by counted label."""
        absolute, signed = {}, {}
        for label, samples in self.samples.items():
            errors = [
                (sample.scores >= threshold).sum() - sample.object_count for sample in samples
            ]
            absolute[label] = float(np.abs(errors).sum() / max(len(errors), 1))
            signed[label] = float(np.sum(errors) / max(len(errors), 1))
        return absolute, signed

    def choose_threshold(self, labels: Iterable[int]) -> float:
        """Return the threshold that counts ``labels`` best, by the criterion of fine-tuning."""
        samples = [sample for label in labels for sample in self.samples[label]]
        return choose_count_threshold([samples])

    def _update_confusion(
        self,
        objects: Sequence[Detection],
        crowds: Sequence[Detection],
        detections: Sequence[Detection],
    ) -> None:
        ious = np.zeros((len(detections), len(objects)))
        for row, column in np.ndindex(ious.shape):
            ious[row, column] = detections[row].mask.compute_iou(objects[column].mask)
        predicted = np.array([detection.label for detection in detections], int)
        labelled = np.array([target.label for target in objects], int)
        unmatched_rows, unmatched_columns = set(range(len(detections))), set(range(len(objects)))
        # Match equal classes first, so that a duplicate of another class cannot take the object.
        for is_eligible in (predicted[:, None] == labelled, True):
            for row, column in match_detections(detections, ious * is_eligible, _MATCH_IOU):
                self.confusion[labelled[column], predicted[row]] += 1
                ious[row] = ious[:, column] = 0
                unmatched_rows.remove(row)
                unmatched_columns.remove(column)
        for detection in (detections[row] for row in unmatched_rows):
            masks = (crowd.mask for crowd in crowds if crowd.label == detection.label)
            overlap = max(map(detection.mask.count_intersection, masks), default=0)
            self.confusion[-1, detection.label] += overlap < _MATCH_IOU * detection.mask.area
        for column in unmatched_columns:
            self.confusion[labelled[column], -1] += 1
