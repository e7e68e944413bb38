"""Estimate cover from a model's class maps and the labels of random points.

The estimate is that of prediction-powered inference with power tuning (Angelopoulos, Duchi and
Zrnic, 2023, "PPI++"): λ times the model's cover, plus the mean of label − λ × prediction at the
points. It estimates the cover of the images, which are the first stage of a two-stage sample.

Shapes: P points, I images, C classes. All covers are fractions.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .sampling import compute_autocorrelation_time, compute_t_quantile

# The prior of the design effect: how much the errors within one image are correlated, and how many
# observed errors that assumption is worth.
_PRIOR_CORRELATION, _PRIOR_ERROR_COUNT = 0.15, 4
_EPSILON = 1e-12


class PointSample(NamedTuple):
    """The labelled points of one deployment.

    Attributes:
        image_indices: (P,), into ``image_cover``.
        labels: (P,), the class that a person gave to each point.
        predictions: (P, C), 1 where the model has that class at the point.
        image_cover: (I, C), the model's cover of each image, with or without points.
        omitted_image_count: the number of further images, whose predictions cannot be used.
        is_video: whether neighbouring images are dependent.
    """

    image_indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    image_cover: np.ndarray
    omitted_image_count: int = 0
    is_video: bool = False


class CoverEstimate(NamedTuple):
    """Each class's cover and its 95% confidence interval, as (C,). NaN means unknown."""

    cover: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate_cover(sample: PointSample, in_total: np.ndarray | None = None) -> CoverEstimate:
    """Return each class's share of the area of the classes that ``in_total`` (C,) selects."""
    class_count = sample.predictions.shape[1]
    in_total = np.ones(class_count, bool) if in_total is None else in_total
    design = _Design(sample)
    observed = np.eye(class_count)[sample.labels]
    columns = observed, sample.predictions, sample.image_cover
    # The share of class A is A / (A + B), where B is the rest of the total.
    part = _CorrectedMean(design, *columns)
    rest = _CorrectedMean(
        design, *(1 - array[:, ~in_total].sum(1, keepdims=True) - array for array in columns)
    )
    total = part.mean + rest.mean
    total = np.where(in_total & (total > _EPSILON) & in_total[sample.labels].any(), total, np.nan)
    share = part.mean / total

    # The margins of A and B are combined by Zou and Donner's method (MOVER).
    covariance = design.weights @ (part.residuals * rest.residuals)
    deviations = np.sqrt(part.residual_variance * rest.residual_variance)
    correlation = np.where(deviations > _EPSILON, covariance / deviations.clip(_EPSILON), -1)
    part_margins, rest_margins = (1 - share) * part.margins, share * rest.margins[::-1]
    squares = part_margins**2 + rest_margins**2 - 2 * correlation * part_margins * rest_margins
    lower, upper = np.sqrt(squares.clip(0)) / total
    return CoverEstimate(share, (share - lower).clip(0, 1), (share + upper).clip(0, 1))


class _Design:
    """A two-stage sample: some images, and some points in each. All images have equal weight."""

    def __init__(self, sample: PointSample) -> None:
        self.sample = sample
        _, self.groups, self.counts = np.unique(
            sample.image_indices, return_inverse=True, return_counts=True
        )
        self.weights = 1 / (len(self.counts) * self.counts[self.groups])
        self.image_count = len(sample.image_cover) + sample.omitted_image_count

    def compute_variance(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance of the mean of ``residuals`` (P, C), and its degrees of freedom."""
        counts, sampled_count = self.counts[:, None], len(self.counts)
        means = self._sum_by_image(residuals) / counts
        squares = self._sum_by_image((residuals - means[self.groups]) ** 2)
        spread = means.var(0, ddof=1) if sampled_count > 1 else np.zeros(means.shape[1])
        # The spread among images is an upper bound on the error of an image with one point.
        errors = np.where(counts > 1, squares / (counts * (counts - 1)).clip(1), 0)
        fraction = sampled_count / self.image_count
        between = (1 - fraction + fraction * (counts == 1).mean()) * spread / sampled_count
        within = fraction * errors.mean(0) / sampled_count
        variance = between + within
        uncertainty = between**2 / max(sampled_count - 1, 1)  # by Satterthwaite's approximation
        degrees = (variance**2 + _EPSILON**2) / (uncertainty + _EPSILON**3)
        if self.sample.is_video and sampled_count > 1:
            variance *= compute_autocorrelation_time(means)
        if sampled_count == 1 < self.image_count:  # nothing is known of the other images
            variance = variance + np.nan
        return variance, degrees

    def _sum_by_image(self, values: np.ndarray) -> np.ndarray:
        order = np.argsort(self.groups, kind="stable")
        return np.add.reduceat(values[order], np.cumsum(self.counts) - self.counts)


class _CorrectedMean:
    """The prediction-powered mean of each column of ``observed`` (P, C), which is 0 or 1."""

    def __init__(
        self, design: _Design, observed: np.ndarray, predicted: np.ndarray, image_cover: np.ndarray
    ) -> None:
        self.design, self.observed, self.predicted = design, observed, predicted
        self.image_cover, weights = image_cover, design.weights
        observed_mean, predicted_mean = weights @ observed, weights @ predicted
        centred = predicted - predicted_mean
        slope = weights @ (observed * centred) / (weights @ centred**2).clip(_EPSILON)
        self.power = np.where(np.ptp(predicted, axis=0) > 0, slope.clip(0, 1), 0)  # λ
        correction = self.power * (image_cover.mean(0) - predicted_mean)
        self.mean = (observed_mean + correction).clip(0, 1)
        self.residuals = observed - observed_mean - self.power * centred
        self.residual_variance = weights @ self.residuals**2

    @cached_property
    def margins(self) -> np.ndarray:
        """The distances from ``mean`` to the lower and the upper confidence limit, as (2, C).

        A normal interval would have no width if no point contradicts the model. So the areas that
        the model does and does not assign to the class each get a binomial interval.
        """
        weights, cover = self.design.weights, self.image_cover.mean(0).clip(0, 1)
        effective_count, quantiles = self._compute_effective_count()
        inside = self.predicted.clip(0, 1)
        squares = np.zeros((2, len(cover)))
        for area, members in ((cover, inside), (1 - cover, 1 - inside)):
            fraction = weights @ members
            rate = weights @ (members * self.observed) / fraction.clip(_EPSILON)
            rate = np.where(fraction > _EPSILON, rate, self.mean).clip(0, 1)
            squares += (area * _compute_margins(rate, fraction * effective_count, quantiles)) ** 2
        return np.sqrt(squares)

    def _compute_effective_count(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the equivalent number of independent points, and the quantile of its t."""
        design, known_count = self.design, len(self.image_cover)
        variance, degrees = design.compute_variance(self.residuals)
        if design.image_count > known_count > 1:
            spread = self.power**2 * self.image_cover.var(0, ddof=1)
            variance = variance + spread * (1 / known_count - 1 / design.image_count)
        count = 1 / (design.weights**2).sum()
        # The design effect is unreliable if few points contradict the model.
        unsampled_fraction = 1 - len(design.counts) / design.image_count
        prior = 1 + _PRIOR_CORRELATION * unsampled_fraction * (count / len(design.counts) - 1)
        weight = _PRIOR_ERROR_COUNT * prior
        effect = (count**2 * variance + weight * prior) / (count * self.residual_variance + weight)
        return count / effect, np.array(
            list(map(compute_t_quantile, degrees.clip(1, 1000).round()))
        )


def _compute_margins(rate: np.ndarray, count: np.ndarray, quantile: np.ndarray) -> np.ndarray:
    """Return the distances from a binomial ``rate`` to its confidence limits, as (2, C).

    This is an arcsine interval. Its pseudo-counts give a rate of 0 an upper limit of about
    2.2 / ``count``.
    """
    angle = np.arcsin(np.sqrt((rate * count + 0.25) / (count + 0.5)))
    radius = quantile / (2 * np.sqrt(count + 1.5))
    low, high = np.sin(np.clip([angle - radius, angle + radius], 0, np.pi / 2)) ** 2
    return np.clip([rate - low, high - rate], 0, None)
