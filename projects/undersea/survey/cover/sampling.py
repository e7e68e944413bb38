"""The error of a mean, for independent samples and for the frames of a video."""

import math
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

CONFIDENCE = 0.95
_MIN_EFFECTIVE_COUNT = 20  # with fewer independent frames, their autocorrelation is underestimated
_MAX_DEGREES_OF_FREEDOM = 2000
_ANGLES = np.linspace(0, math.pi / 2, 4096)


class MeanEstimate(NamedTuple):
    mean: float | None
    standard_error: float | None
    sample_count: int

    @classmethod
    def from_samples(cls, samples: np.ndarray, is_series: bool = False) -> Self:
        """Return the mean of ``samples``. In a series, neighbouring samples are dependent."""
        count = len(samples)
        # A class that was never found, or a still video, says nothing about the error.
        if count < 2 or not (np.ptp(samples) if is_series else samples.any()):
            return cls(float(samples.mean()) if count else None, None, count)
        effective_count = float(count)
        if is_series:
            effective_count /= compute_autocorrelation_time(samples[:, None])[0]
            if effective_count < _MIN_EFFECTIVE_COUNT:
                return cls(float(samples.mean()), None, count)
        return cls(float(samples.mean()), float(samples.std(ddof=1) / effective_count**0.5), count)


@lru_cache(4096)
def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the half-width of a confidence interval in standard errors, by Student's t.

    For t = sqrt(v) tan(a) with v degrees of freedom, the density of a is cos(a) ** (v - 1).
    """
    degrees = min(max(degrees_of_freedom, 1), _MAX_DEGREES_OF_FREEDOM)
    density = np.cos((_ANGLES[1:] + _ANGLES[:-1]) / 2) ** (degrees - 1)
    cumulative = np.cumsum(density)
    angle = np.interp(CONFIDENCE * cumulative[-1], cumulative, _ANGLES[1:])
    return math.sqrt(degrees) * math.tan(angle)


def compute_autocorrelation_time(series: np.ndarray) -> np.ndarray:
    """Return, for each column, how many consecutive rows are worth one independent sample.

    This is Geyer's initial positive sequence estimator, with a minimum of 1.
    """
    length = len(series)
    spectrum = np.fft.rfft(series - series.mean(0), 2 * length, axis=0)
    covariances = np.fft.irfft(abs(spectrum) ** 2, axis=0)[: length - length % 2]
    pair_sums = covariances[::2] + covariances[1::2]
    total = (pair_sums * np.cumprod(pair_sums > 0, axis=0)).sum(0)
    return np.maximum(2 * total / covariances[0].clip(1e-12) - 1, 1)
