"""Calibrate a model of the bundled architecture on registered data sets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logit

from ..checkpoint import load_model, locate_weights, save_model
from ..data import class_names, load_dataset
from ..errors import InputError
from ..fileio.checksums import compute_file_hash
from ..inference import Detector
from ..labels.class_names import match_classes
from ..media.duplicates import compute_signature, encode_hashes
from ..media.images import read_image
from ..modeling import RescoringPredictor
from ..progress import ProgressBar
from .threshold_search import LabelledImages, Sample, search_thresholds

_FISH_NAMES = {"shark": "fish", "stingray": "fish"}
_SLOPE_BOUNDS = 0.25, 4


def calibrate_model(
    weights: Path,
    output: Path,
    detector: Detector,
    fish_datasets: Sequence[str],
    other_datasets: Sequence[str],
    training_datasets: Sequence[str] = (),
    config: str | None = None,
) -> None:
    """Write ``weights`` to ``output``, with scores that count best at 0.5 and no thresholds.

    The slope of the logits is Platt's. The classes other than fish share one slope and offset,
    since some have too few objects for their own.

    Args:
        detector: runs ``weights``, or a file that was exported from them.
        training_datasets: whose images the file records, for ``undersea evaluate`` to exclude.
    """
    if detector.info.digest != compute_file_hash(locate_weights(weights)):
        raise InputError(f"{detector.info.name} was not exported from {weights}")
    model, info = load_model(weights, config)
    predictors = [layer for layer in model.modules() if isinstance(layer, RescoringPredictor)]
    classes = info.class_names
    if not predictors or "fish" not in classes:
        raise InputError(f"{weights} needs a RescoringPredictor and a class named fish")
    fish_label = classes.index("fish")
    other_labels = [label for label in range(len(classes)) if label != fish_label]
    datasets = [_load_images(name, classes, [fish_label]) for name in fish_datasets]
    datasets += [_load_images(name, classes, other_labels) for name in other_datasets]
    paths = [record["file_name"] for name in training_datasets for record in load_dataset(name)]

    calibration, label_groups = predictors[0].calibration, [[fish_label], other_labels]
    if info.count_thresholds:  # which the detector's scores include
        calibration[:, 1] -= torch.tensor(info.count_thresholds).logit()
    results = search_thresholds(detector, datasets, label_groups)
    for labels, (threshold, samples) in zip(label_groups, results, strict=True):
        slope = _fit_slope([sample for dataset_samples in samples for sample in dataset_samples])
        calibration[labels, 1] -= float(logit(threshold))
        calibration[labels] *= slope
        names = ", ".join(classes[label] for label in labels)
        print(f"{names}: a score of {threshold:g} becomes 0.5, with a slope of {slope:.2f}")
        for name, dataset_samples in zip([*fish_datasets, *other_datasets], samples, strict=True):
            if dataset_samples:
                print(f"  {name}: {_format_scores(dataset_samples, threshold)}")

    images = map(
        read_image, ProgressBar(paths, "Hashing training images", leave=False, disable=None)
    )
    hashes = encode_hashes(map(compute_signature, images), info.perceptual_hashes)
    info = replace(info, count_thresholds=[], maxn_thresholds=[], perceptual_hashes=hashes)
    save_model(model, info, output)


def _load_images(name: str, classes: Sequence[str], labels: Sequence[int]) -> LabelledImages:
    """Return the data set ``name``, of which only the objects with ``labels`` are scored."""
    names = [_FISH_NAMES.get(class_name, class_name) for class_name in class_names(name)]
    model_labels = [label if label in labels else None for label in match_classes(names, classes)]
    if all(label is None for label in model_labels):
        raise InputError(f"{name} has none of the classes {[classes[label] for label in labels]}")
    return LabelledImages(load_dataset(name), model_labels)


def _fit_slope(samples: Sequence[Sample]) -> float:
    """Return the slope of a logistic regression of the matches on the logits."""
    logits = logit(
        np.clip([score for sample in samples for score in sample.scores], 1e-6, 1 - 1e-6)
    )
    signs = np.array([2 * match - 1 for sample in samples for match in sample.is_match.tolist()])
    if len(set(signs)) < 2:
        return 1.0

    def compute_loss(parameters: np.ndarray) -> float:
        return np.logaddexp(0, -signs * (parameters[0] * logits + parameters[1])).mean()

    return float(minimize(compute_loss, [1, 0], bounds=[_SLOPE_BOUNDS, (None, None)]).x[0])


def _format_scores(samples: Sequence[Sample], threshold: float) -> str:
    counts = np.array([np.sum(sample.scores >= threshold) for sample in samples])
    expected = np.array([sample.object_count for sample in samples])
    matches = sum(np.sum(sample.scores[sample.is_match] >= threshold) for sample in samples)
    f1 = 200 * matches / max(counts.sum() + expected.sum(), 1)
    error = abs(counts - expected).sum() / max(expected.sum(), 1)
    return f"F1 {f1:.1f}, count error {error:.2f}, {counts.sum()} counted of {expected.sum()}"
