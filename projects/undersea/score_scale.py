"""Shift scores, as NumPy arrays or tensors, so that a class's threshold maps to 0.5."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def shift_scores(scores: Any, thresholds: Any) -> Any:
    """Subtract the logit of ``thresholds`` from that of ``scores``. ``1 - thresholds`` inverts."""
    weighted = scores * (1 - thresholds)
    return weighted / (weighted + (1 - scores) * thresholds)


def shift_thresholds(
    count_thresholds: Sequence[float], maxn_thresholds: Sequence[float]
) -> dict[str, list[float]]:
    """Return a model file's thresholds on the scale of scores shifted by ``count_thresholds``.

    The returned ``maxn_thresholds`` are empty if they equal the count thresholds.
    """
    counts = np.array(count_thresholds or [0.5] * len(maxn_thresholds))
    # A file with only `count_thresholds` counts video at 0.5 of its unshifted scores.
    maxn = np.array(maxn_thresholds or [0.5] * len(counts))
    return {
        "count_thresholds": [0.5] * len(counts),
        "maxn_thresholds": shift_scores(maxn, counts).tolist() if (maxn != counts).any() else [],
    }
