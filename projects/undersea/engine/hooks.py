"""The hooks that a run adds to Detectron2's, or derives from them.

Detectron2 stores a hook's state under its class's ``__qualname__``, so hooks with state set it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.engine.hooks import BestCheckpointer, EvalHook, PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from torch import Tensor, nn

from ..errors import InputError
from ..evaluation import Scores
from .signals import StopRequest

_MAIN_METRICS = {"segm": "AP", "bbox": "AP", "sem_seg": "mIoU"}  # by task, in order of preference


class BestScoreHook(HookBase):
    """Tracks the best value of the main metric. It is a hook so that checkpoints store it.

    Args:
        task: whose metric is compared. By default, the first of ``_MAIN_METRICS`` with scores.
    """

    __qualname__ = "BestScore"

    def __init__(self, task: str | None = None) -> None:
        self.tasks = [task] if task else list(_MAIN_METRICS)
        self.value = -math.inf
        self.step: int | None = None
        self.scores: Scores = {}

    def update(self, scores: Scores, step: int) -> bool:
        """Record ``scores`` if they are the best so far, and return whether they are.

        A tie counts as an improvement, as does NaN, which means that there was no ground truth.
        """
        tasks = (task for task in self.tasks if task in scores and task in _MAIN_METRICS)
        value = next((scores[task][_MAIN_METRICS[task]] for task in tasks), None)
        if value is None or value < self.value:
            return False
        self.value, self.step = self.value if math.isnan(value) else float(value), step
        self.scores = {
            task: {name: float(score) for name, score in metrics.items()}
            for task, metrics in scores.items()
            if isinstance(metrics, dict)
        }
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.value, "step": self.step, "scores": self.scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self.step, self.scores = state["best"], state["step"], state["scores"]


class WeightAverageHook(HookBase):
    """Updates an exponential moving average of a model's trainable parameters."""

    __qualname__ = "WeightAverage"

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.parameters = {
            key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.averages = {key: weight.detach().clone() for key, weight in self.parameters.items()}

    @torch.no_grad()
    def after_step(self) -> None:
        # A lower decay in the first steps keeps the initial weights out of the average.
        decay = min(self.decay, (self.trainer.iter + 1) / (self.trainer.iter + 10))
        torch._foreach_lerp_([*self.averages.values()], [*self.parameters.values()], 1 - decay)

    @contextmanager
    def apply_averages(self) -> Iterator[None]:
        """Temporarily replace the model's parameters with their averages."""
        self._swap_parameters()
        try:
            yield
        finally:
            self._swap_parameters()

    def state_dict(self) -> dict[str, Tensor]:
        return self.averages

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, average in self.averages.items():
            average.copy_(state[key])

    def _swap_parameters(self) -> None:
        for key, parameter in self.parameters.items():
            parameter.data, self.averages[key] = self.averages[key], parameter.data


class BestCheckpointerHook(HookBase):
    """Makes the ``BestCheckpointer`` among ``hooks`` save the scored weights, and resume its best.

    Args:
        use_scored_weights: returns a context in which the model has the weights that are scored.
    """

    __qualname__ = "BestCheckpointers"

    def __init__(
        self,
        hooks: Iterable[HookBase],
        use_scored_weights: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.hooks = [hook for hook in hooks if isinstance(hook, BestCheckpointer)]
        self.use_scored_weights = use_scored_weights
        for hook in self.hooks:
            hook._best_checking = partial(self._save_if_best, hook, hook._best_checking)

    def before_train(self) -> None:
        trained_modules = set(self.trainer.model.modules())
        for hook in self.hooks:
            if hook._checkpointer and hook._checkpointer.model not in trained_modules:
                raise InputError(
                    f"the checkpointer of {type(hook).__name__} would save an untrained copy of "
                    "the model. Omit that argument: the trainer supplies it"
                )

    def check_scores(self) -> None:
        """Offer the scores of an evaluation that was repeated outside the hooks' schedule."""
        for hook in self.hooks:
            hook._best_checking()

    def state_dict(self) -> dict[str, Any]:
        return {_get_criterion(hook): [hook.best_metric, hook.best_iter] for hook in self.hooks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for hook in self.hooks:
            hook.best_metric, hook.best_iter = state.get(_get_criterion(hook), (None, None))

    def _save_if_best(self, hook: BestCheckpointer, compare_and_save: Callable[[], None]) -> None:
        if not comm.is_main_process():  # which alone has scores
            return
        storage = self.trainer.storage
        _, scored_step = storage.latest().get(hook._val_metric, (None, storage.iter))
        if scored_step == storage.iter:  # an older score is not that of the current weights
            with self.use_scored_weights():
                compare_and_save()


def _get_criterion(hook: BestCheckpointer) -> str:
    return f"{hook._file_prefix}:{hook._val_metric}"


class ResumableEvalHook(EvalHook):
    """An ``EvalHook`` that repeats an evaluation which the end of a run may have interrupted.

    Args:
        evaluate_initial_model: also evaluate before the first step of a new run.
        after_repeat: is called when the scores of a repeated evaluation are in the storage.
    """

    def __init__(
        self,
        period: int,
        evaluate: Callable[[], Scores],
        evaluate_initial_model: bool,
        after_repeat: Callable[[], None],
    ) -> None:
        super().__init__(period, evaluate)
        self.evaluate_initial_model, self.after_repeat = evaluate_initial_model, after_repeat

    def before_step(self) -> None:
        # Not in `before_train`: if it were interrupted there, later hooks would miss that call.
        step = self.trainer.iter
        if step == 0 and self.evaluate_initial_model:
            self._func()
        elif step and step == self.trainer.start_iter and step % self._period == 0:
            self.trainer.storage.iter = step - 1  # the step that these scores belong to
            self.repeat_evaluation()
            self.trainer.storage.iter = step

    def repeat_evaluation(self) -> None:
        self._do_eval()
        self.after_repeat()

    def after_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:  # the base also runs if the last step raised
            super().after_train()


class MetricWriterHook(PeriodicWriter):
    """A ``PeriodicWriter`` that also writes after each evaluation, so that it misses no score."""

    def __init__(self, writers: list[EventWriter], period: int, eval_period: int) -> None:
        super().__init__(writers, period)
        self.eval_period = eval_period

    def after_step(self) -> None:
        if (self.trainer.iter + 1) % self.eval_period:
            super().after_step()
        else:
            for writer in self._writers:
                writer.write()


class StopHook(HookBase):
    """Saves a checkpoint and stops all processes, after a step in which one received a signal."""

    def __init__(self, request: StopRequest, save_checkpoint: Callable[[], None]) -> None:
        self.request, self.save_checkpoint = request, save_checkpoint

    def after_step(self) -> None:
        if self.request.is_pending():
            self.save_checkpoint()
            self.request.stop()
