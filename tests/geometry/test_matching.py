"""Greedy matching."""

import numpy as np
import pytest

from undersea.geometry.matching import match_greedily


@pytest.mark.parametrize(
    ("similarities", "expected"),
    [
        ([[0.8, 0.7], [0.9, 0.5]], [(1, 0), (0, 1)]),
        ([[0.9, 0.8], [0.8, 0.4]], [(0, 0)]),  # an optimal assignment would have two pairs
        ([[0.5, 0.5], [0.5, 0.5]], [(0, 0), (1, 1)]),
        (np.zeros((0, 3)), []),
    ],
    ids=["order", "greedy", "ties at the minimum", "empty"],
)
def test_match_greedily_pairs_by_descending_similarity(similarities, expected):
    assert match_greedily(np.array(similarities), 0.5) == expected
