"""Fit and store a fine-tuned model's thresholds for counts and for MaxN."""

from collections.abc import Sequence
from dataclasses import replace

from ..checkpoint import load_model, save_model
from ..inference import ModelOptions
from ..inference.backends.torch_backend import TorchDetector
from ..labels.records import Record
from ..labels.splitting import group_by_recording
from ..modeling.introspection import set_count_thresholds
from .threshold_search import LabelledImages, choose_maxn_threshold, search_thresholds


def fit_thresholds(options: ModelOptions, records: Sequence[Record]) -> None:
    """Fit both thresholds on ``records``, and store them in the model file.

    Cover classes have no count, so they keep 0.5, which does not shift their scores.
    """
    assert options.weights is not None
    detector = TorchDetector(options)
    set_count_thresholds(detector.predictor.model, [])  # a resumed run may already have them
    labels, recordings = range(detector.info.object_classes), group_by_recording(records)
    counted_labels = [label if detector.info.is_counted(label) else None for label in labels]
    dataset = LabelledImages(records, counted_labels)
    results = search_thresholds(detector, [dataset], [[label] for label in labels])
    model, info = load_model(options.weights, options.config)
    info = replace(
        info,
        count_thresholds=[result.threshold for result in results],
        maxn_thresholds=[
            choose_maxn_threshold(samples, recordings, threshold)
            for threshold, (samples,) in results
        ],
    )
    save_model(model, info, options.weights)
