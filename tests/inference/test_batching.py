import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from undersea.inference import Prediction
from undersea.inference.backends.batching import Batcher


def test_batcher_groups_by_shape_and_routes_results_to_callers():
    batches = []

    def predict(inputs, min_score):
        images = [request["image"] for request in inputs]
        assert min_score == min(image.min() for image in images)
        batches.append(np.stack(images))
        time.sleep(0.01)
        return [Prediction(scores=image[0, 0]) for image in images]

    inputs = [{"image": np.full((4 + index % 2, 4, 3), index)} for index in range(40)]
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(Batcher(predict, 4), inputs, range(40)))
    assert [result.scores[0] for result in results] == list(range(40))
    assert sum(map(len, batches)) == 40
    assert 1 < max(map(len, batches)) <= 4


def test_batcher_raises_error_in_all_threads_of_batch():
    def predict(images, min_score):
        time.sleep(0.01)
        raise MemoryError

    batcher = Batcher(predict, 4)
    with ThreadPoolExecutor(6) as pool:
        for future in [pool.submit(batcher, {"image": np.zeros((2, 2, 3))}, 0.5) for _ in range(6)]:
            with pytest.raises(MemoryError):
                future.result(timeout=10)
