import numpy as np
import pytest

from undersea.finetune.count_metrics import CountMetrics
from undersea.geometry import LocalMask, Window
from undersea.inference import Detection


def make_square(label, left, score=1.0, side=10):
    window = Window.from_origin(0, left, (side, side))
    return Detection(label, score, window.box, LocalMask.from_window(window))


def test_confusion_prefers_equal_classes_and_ignores_crowds():
    metrics = CountMetrics(2, 0.5, range(2))
    objects = [make_square(0, 0), make_square(0, 20), make_square(1, 40), make_square(1, 60)]
    detections = [
        make_square(1, 0, 0.9),  # a duplicate of another class, which must not take the object
        make_square(0, 1, 0.6),
        make_square(1, 21, 0.8),
        make_square(1, 45, 0.9),  # IoU 1/3
        make_square(1, 60, 0.4),
        make_square(0, 100, 0.9),  # in the crowd
    ]
    metrics.add_image(objects, [make_square(0, 90, side=40)], detections)
    assert metrics.confusion.tolist() == [[1, 1, 0], [0, 0, 2], [0, 2, 0]]
    assert metrics.compute_errors(0.5)[1] == {0: 0, 1: 1}  # a crowd has no count


@pytest.mark.parametrize("seed", range(5))
def test_count_errors_match_reference(seed):
    rng, metrics, errors = np.random.default_rng(seed), CountMetrics(3, 0.33, range(3)), []
    for _ in range(20):
        labelled, predicted = (rng.integers(3, size=rng.integers(limit)) for limit in (5, 12))
        scores = rng.random(len(predicted))
        detections = [make_square(label, 0, scores[index]) for index, label in enumerate(predicted)]
        metrics.add_image([make_square(label, 0) for label in labelled], [], detections)
        counts = np.bincount(predicted[scores > 0.33], minlength=3)
        errors.append(counts - np.bincount(labelled, minlength=3))
    absolute, signed = metrics.compute_errors(0.33)
    assert list(absolute.values()) == pytest.approx(np.abs(errors).mean(0))
    assert list(signed.values()) == pytest.approx(np.mean(errors, 0))


def test_chosen_threshold_separates_true_from_false_positives():
    metrics = CountMetrics(1, 0.5, [0])
    for _ in range(20):
        metrics.add_image(
            [make_square(0, 0)], [], [make_square(0, 0, 0.9), make_square(0, 50, 0.7)]
        )
    assert 0.7 < metrics.choose_threshold([0]) < 0.9
