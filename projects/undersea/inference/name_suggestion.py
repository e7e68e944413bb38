"""Suggest the names of animals from the features of named ones, by kernel ridge regression."""

import numpy as np

_MIN_SIMILARITY = 0.6  # cosine to the nearest example, below which an animal gets no name
_KERNEL_SHARPNESS, _RIDGE = 2.0, 0.02  # as in the species head
_MAX_EXAMPLES = 1000  # in the regression, whose time is cubic in this


def suggest_labels(
    examples: np.ndarray, labels: np.ndarray, queries: np.ndarray
) -> list[tuple[int | None, float]]:
    """Return each query's label, or ``None`` if no example is similar, and its best similarity.

    The regression's own score cannot reject a query: with one class, that class always wins.

    Args:
        examples, queries: unit vectors, one a row.
    """
    classes = np.unique(labels)
    quota = max(_MAX_EXAMPLES // len(classes), 1)
    groups = (np.flatnonzero(labels == label) for label in classes)
    rows = np.concatenate([group[:: -(-len(group) // quota)] for group in groups])
    kernel = np.exp(_KERNEL_SHARPNESS * (examples[rows] @ examples[rows].T - 1))
    weights = np.linalg.solve(kernel + _RIDGE * np.eye(len(rows)), labels[rows, None] == classes)
    similarities = queries @ examples[rows].T
    best_labels = classes[(np.exp(_KERNEL_SHARPNESS * (similarities - 1)) @ weights).argmax(1)]
    best = zip(best_labels.tolist(), similarities.max(1).tolist(), strict=True)
    return [(label if value >= _MIN_SIMILARITY else None, value) for label, value in best]
