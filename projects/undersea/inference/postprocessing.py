"""Convert a backend's raw prediction to distinct detections in image coordinates."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..geometry import LocalMask, Window
from ..geometry.duplicates import Candidate, DuplicateFilter
from ..score_scale import shift_scores
from .detection import Detection
from .detector import ModelInfo, Prediction


def predict_shifted(
    predict: Callable[[np.ndarray, float], Prediction],
    image: np.ndarray,
    min_score: float,
    thresholds: Sequence[float],
) -> Prediction:
    """Predict, and shift each class's scores so that its entry in ``thresholds`` maps to 0.5.

    Objects whose shifted score is below ``min_score`` are dropped, and the others are sorted.
    """
    if thresholds:
        prediction = predict(image, shift_scores(min_score, 1 - min(thresholds)))
        scores = shift_scores(prediction.scores, np.array(thresholds)[prediction.labels])
    else:
        prediction = predict(image, min_score)
        scores = prediction.scores
    indices = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]
    return prediction._replace(
        boxes=prediction.boxes[indices],
        scores=scores[indices],
        labels=prediction.labels[indices],
        masks=None if prediction.masks is None else prediction.masks[indices],
    )


def to_detections(prediction: Prediction, view: Window) -> list[Detection]:
    """Convert the prediction for the window ``view`` to detections in image coordinates."""
    detections = []
    for index, (x1, y1, x2, y2) in enumerate(prediction.boxes.tolist()):
        if prediction.masks is None:
            mask = LocalMask.from_window(Window.from_box((x1, y1, x2, y2)))
        else:
            mask = LocalMask.from_probabilities(
                prediction.masks[index], (x1, y1, x2, y2), *view.shape
            )
        if mask.area:  # a reviewer could neither verify nor correct an empty mask
            box = x1 + view.left, y1 + view.top, x2 + view.left, y2 + view.top
            label, score = int(prediction.labels[index]), float(prediction.scores[index])
            detections.append(Detection(label, score, box, mask.translate(view.top, view.left)))
    return detections


def suppress_duplicates(detections: Iterable[Detection], model: ModelInfo) -> list[Detection]:
    """Return one detection for each object, sorted by descending score."""
    detections = list(detections)
    candidates = [Candidate(item.label, item.score, item.mask) for item in detections]
    distinct = DuplicateFilter(model.has_masks, model.cover_classes).select_distinct(candidates)
    return [detections[index]._replace(score=score) for index, score in distinct]
