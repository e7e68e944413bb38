"""Combine concurrent single-image calls into batches for a GPU."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock
from typing import Any

from ..detector import Prediction

ModelInput = dict[str, Any]  # Detectron2's, with an "image"


class Batcher:
    """Runs the pending inputs of one shape as a batch whenever the model is idle."""

    def __init__(
        self, predict: Callable[[list[ModelInput], float], list[Prediction]], max_size: int
    ) -> None:
        self.predict, self.max_size = predict, max_size
        self._pending: dict[Future[Prediction], tuple[ModelInput, float]] = {}
        self.model_lock = Lock()

    def __call__(self, model_input: ModelInput, min_score: float) -> Prediction:
        request: Future[Prediction] = Future()
        self._pending[request] = model_input, min_score
        with self.model_lock:
            if not request.done():
                same_shape = [
                    future
                    for future, (pending, _) in self._pending.copy().items()
                    if pending["image"].shape == model_input["image"].shape
                    and future is not request
                ]
                batch = [request, *same_shape][: self.max_size]
                inputs, min_scores = zip(*map(self._pending.pop, batch), strict=True)
                try:
                    predictions = self.predict(list(inputs), min(min_scores))
                    for future, prediction in zip(batch, predictions, strict=True):
                        future.set_result(prediction)
                except BaseException as error:
                    for future in batch:
                        future.set_exception(error)
        return request.result()
