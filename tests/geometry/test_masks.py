import numpy as np
import pytest
from pycocotools import mask as rle

from undersea.geometry import compute_union_area


@pytest.mark.parametrize("count", [1, 8, 9, 70])
def test_union_area_matches_dense_masks(count):
    masks = np.random.default_rng(count).random((20, 30, count)) < 0.02
    encoded = rle.encode(np.asfortranarray(masks, np.uint8))
    assert compute_union_area(encoded) == masks.any(2).sum()
