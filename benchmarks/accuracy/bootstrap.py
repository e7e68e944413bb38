"""Bootstrap confidence intervals of the mIoU over the images of a test set.

Shapes: I images, C classes, R resamples.
"""

from pathlib import Path

import numpy as np

from undersea.data.mappers import read_record_image
from undersea.engine import Predictor, SemanticEvaluator

_RESAMPLE_COUNT = 10_000


def compute_image_overlaps(weights: Path, dataset: str) -> np.ndarray:
    """Return each image's intersection and union of each class in pixels, as (I, 2, C)."""
    predictor, evaluator = Predictor(weights), SemanticEvaluator(dataset)
    evaluator.set_model_classes(predictor.metadata.stuff_classes)
    overlaps = []
    for record in evaluator.records:
        evaluator.confusion[:] = 0
        evaluator.process([record], [predictor(read_record_image(record))])
        overlaps.append(evaluator.compute_overlaps(evaluator.confusion))
    return np.array(overlaps)


def bootstrap_miou(overlaps: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mIoU and that of each resample (R,). All models get the same resamples."""
    image_count = len(overlaps)
    weights = np.random.default_rng(0).multinomial(
        image_count, np.full(image_count, 1 / image_count), _RESAMPLE_COUNT
    )
    intersections, unions = np.einsum(
        "ri,ikc->krc", np.vstack([np.ones(image_count), weights]), overlaps
    )
    with np.errstate(invalid="ignore"):
        scores = np.nanmean(100 * intersections / unions, axis=1)
    return float(scores[0]), scores[1:]


def format_interval(score: float, resampled_scores: np.ndarray) -> str:
    low, high = np.percentile(resampled_scores, [2.5, 97.5])
    return f"{score:.1f} ({low:.1f} to {high:.1f})"
