"""The statistics of cover, against textbook formulas, SciPy and simulations."""

import numpy as np
import pytest
from scipy import signal, stats

from benchmarks.accuracy.cover_intervals import (
    Design,
    degrade_model,
    simulate_model,
    simulate_transects,
)
from undersea.survey.cover.estimator import PointSample, estimate_cover
from undersea.survey.cover.groups import compute_difference, compute_group_mean
from undersea.survey.cover.sampling import MeanEstimate, compute_t_quantile
from undersea.survey.cover.summary import Interval

COVER = np.random.default_rng(0).dirichlet([4, 3, 2, 1, 0.1], 60)


@pytest.mark.parametrize("degrees", [1, 1.5, 2, 7, 30, 1000])
def test_t_quantile_matches_scipy(degrees):
    assert compute_t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-4)


def test_estimate_weights_the_models_classes_by_their_areas():
    """With 0 or 1 as predictions, the power-tuned estimate is the post-stratified mean."""
    labels, predictions = [0] * 8 + [1] * 2 + [0] * 3 + [1] * 27, [0] * 10 + [1] * 30
    sample = PointSample(
        np.zeros(40, int), np.array(labels), np.eye(2)[predictions], np.array([[0.4, 0.6]])
    )
    assert estimate_cover(sample).cover[0] == pytest.approx(0.4 * 0.8 + 0.6 * 0.1)


@pytest.mark.parametrize("is_degraded", [False, True])
@pytest.mark.parametrize("in_total", [None, np.array([False, True, True, True, True])])
def test_intervals_hold_the_truth_with_any_model(is_degraded, in_total):
    images = simulate_model(COVER, accuracy=0.85)
    images = degrade_model(images) if is_degraded else images
    result = simulate_transects(images, Design(30, 30, 8), 250, in_total)
    assert 0.925 < result.is_held[:, :-1].mean() < 0.975
    assert result.is_held[:, -1].mean() > 0.925  # the rare class
    assert abs((result.cover - result.truth).mean(0)).max() < 0.005
    assert result.error_ratio < (1.05 if is_degraded else 0.65)


def test_interval_has_width_without_any_disagreement_and_is_unknown_from_one_of_many_images():
    labels = np.zeros(50, int)
    sample = PointSample(labels, labels, np.eye(2)[labels], np.array([[1.0, 0.0]]))
    cover, low, high = estimate_cover(sample)
    assert (cover[1], low[1]) == (0, 0)
    assert 0.03 < high[1] < 0.08
    assert np.isnan(estimate_cover(sample._replace(image_cover=np.eye(2)[[0, 0]])).high).all()


def test_points_repeated_in_neighbouring_frames_add_little_information():
    scenes = np.random.default_rng(0).integers(2, size=(10, 5))
    labels, indices = scenes.repeat(20, axis=0).ravel(), np.arange(200).repeat(5)
    sample = PointSample(indices, labels, np.zeros((1000, 2)), np.zeros((200, 2)))
    photos, video = (estimate_cover(sample._replace(is_video=flag)) for flag in (False, True))
    assert np.ptp(video[1:], axis=0)[0] > 2.5 * np.ptp(photos[1:], axis=0)[0]


def test_standard_error_of_video_is_honest_or_absent():
    noise = np.random.default_rng(0).normal(size=(200, 3000))
    series = signal.lfilter([1], [1, -0.92], noise)[:, 200:]
    errors = [MeanEstimate.from_samples(row, is_series=True).standard_error for row in series]
    assert np.mean(errors) == pytest.approx(series.mean(1).std(), rel=0.15)
    assert MeanEstimate.from_samples(np.linspace(0, 9, 500), True).standard_error is None


def test_group_intervals_match_scipy():
    first, second = [12, 15, 19, 11], [22, 35, 27]
    means = [compute_group_mean(list(map(Interval, values)), 100) for values in (first, second)]
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert means[0].interval[1:] == pytest.approx(tuple(expected), rel=1e-3)
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert compute_difference(*means)[1:] == pytest.approx(tuple(expected), abs=0.02)


def test_group_interval_is_no_narrower_than_the_error_of_its_deployments():
    assert compute_group_mean([Interval(0, 0, 8)] * 4, 100).interval == (0, 0, 4)
    assert compute_group_mean([Interval(2)] * 4, 100).interval == (2, None, None)
