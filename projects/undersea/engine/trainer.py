"""The training step, in mixed precision and with gradient accumulation."""

import time
import traceback
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from fvcore.nn import giou_loss
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from ..modeling import CoverHead, JointRCNN, Segmentor, UperNetHead
from ..modeling.joint.batch import TrainingBatch
from ..modeling.rcnn import Records
from ..speed.batched_losses import BatchedRCNN
from ..speed.cuda_graphs import Replay
from ..speed.replayed_module import can_capture, has_user_hooks
from .environment import autocast

Scalars = dict[str, Tensor]


class _PendingStep(NamedTuple):
    """A step whose results are still on the device."""

    iteration: int
    file_names: list[Any]
    data_time: float
    loss_names: list[str]
    metric_names: list[str]
    values: Tensor  # whether the step is finite, then its losses, and then its metrics


class Trainer(SimpleTrainer):
    """A ``SimpleTrainer`` for any precision and device, with clipping by the global norm.

    Args:
        max_gradient_norm: over all parameters together; Detectron2 clips each separately.
        accumulation_steps: the number of micro-batches in a batch, to save memory.

    Attributes:
        sync_period: with a fused optimizer, results stay on the device for up to this many steps.
            The optimizer then skips every step from the first that is not finite.
    """

    sync_period = 1

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Records],
        optimizer: torch.optim.Optimizer,
        precision: torch.dtype = torch.float32,
        max_gradient_norm: float | None = None,
        accumulation_steps: int = 1,
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        self.completed_steps = 0
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        self.precision = precision
        self.max_gradient_norm = max_gradient_norm
        self.accumulation_steps = accumulation_steps
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == torch.float16)
        self._pending_steps: list[_PendingStep] = []
        self._has_diverged = torch.zeros((), device=self.device)
        self._initialize_momentum()

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        self._update_weights(batch, time.perf_counter() - start)
        self.completed_steps += 1

    def _update_weights(self, batch: Records, data_time: float) -> None:
        self.optimizer.zero_grad()
        try:
            losses, metrics = self._accumulate_gradients(batch)
        except (AssertionError, FloatingPointError) as error:
            if isinstance(error, AssertionError) and not _is_raised_by_giou_loss(error):
                raise
            self._require_finite_steps()
            raise _make_divergence_error(self.completed_steps, _get_file_names(batch)) from error
        compat.run_after_backward_hooks(self)

        self.scaler.unscale_(self.optimizer)
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        total = torch.stack(list(losses.values())).sum()
        # In float16, gradients overflow by design, and the scaler then skips the step.
        is_finite = (total if self.scaler.is_enabled() else total + norm).isfinite()
        values = torch.stack([is_finite.float(), *losses.values(), *metrics.values()])
        step = self.completed_steps, _get_file_names(batch), data_time, [*losses], [*metrics]
        self._pending_steps.append(_PendingStep(*step, values))
        if not self._can_defer_results():
            self._write_pending_steps()
        elif not self.scaler.is_enabled():
            self.optimizer.found_inf = self._has_diverged.masked_fill_(~is_finite, 1)

        if self.max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.max_gradient_norm, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        self._require_finite_steps()
        # Detectron2 increments `iter` once more after the last step.
        return {
            **super().state_dict(),
            "iteration": self.completed_steps - 1,
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Only the optimizer's moments are restored. Its settings are the config's.
        groups = self.optimizer.state_dict()["param_groups"]
        groups = [group | {"initial_lr": group["lr"]} for group in groups]
        super().load_state_dict(
            state | {"optimizer": state["optimizer"] | {"param_groups": groups}}
        )
        self.completed_steps = state["iteration"] + 1
        if state["scaler"]:  # empty unless it was saved in float16
            self.scaler.load_state_dict(state["scaler"])
        self._initialize_momentum()

    def _accumulate_gradients(self, batch: Records) -> tuple[Scalars, Scalars]:
        """Average the gradients of the micro-batches, as DDP would. Return losses and metrics."""
        totals: Scalars = {}
        for index in range(count := self.accumulation_steps):
            skip_sync = index < count - 1 and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if skip_sync else nullcontext():
                with autocast(self.device, self.precision):
                    losses = self.model(batch if count == 1 else batch[index::count])
                if isinstance(losses, Tensor):  # which Detectron2's trainers accept too
                    losses = {"total_loss": losses}
                losses = self._run_backward(losses)
            totals |= {name: totals.get(name, 0) + loss for name, loss in losses.items()}
        return totals, _get_metrics(self.model)

    def _run_backward(self, losses: Scalars) -> Scalars:
        """Divide ``losses`` by ``accumulation_steps``, backpropagate them, and return them."""
        losses = {name: loss.float() / self.accumulation_steps for name, loss in losses.items()}
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _can_defer_results(self) -> bool:
        """Return whether the current step is neither due to be logged, nor the first or last."""
        step = self.completed_steps
        is_due = (step + 1) % self.sync_period == 0 or step in (self.start_iter, self.max_iter - 1)
        return not is_due and all(group.get("fused") for group in self.optimizer.param_groups)

    def _require_finite_steps(self) -> None:
        for step in self._pending_steps:
            if not step.values[0]:
                raise _make_divergence_error(step.iteration, step.file_names)

    def _write_pending_steps(self) -> None:
        """Put each step's results in the event storage, under its own iteration."""
        self._require_finite_steps()
        storage = get_event_storage()
        iteration_offset = storage.iter - self.completed_steps
        for step in self._pending_steps:  # the last is the current step, which restores both
            # Detectron2 0.6 logs under the storage's iteration, and main under the trainer's.
            self.iter = storage.iter = step.iteration + iteration_offset
            values = step.values[1:].cpu()
            self._write_metrics(dict(zip(step.loss_names, values, strict=False)), step.data_time)
            metrics = values[len(step.loss_names) :].tolist()
            storage.put_scalars(**dict(zip(step.metric_names, metrics, strict=True)))
        self._pending_steps.clear()

    def _initialize_momentum(self) -> None:
        """Zero fused SGD's momentum, which stays uninitialized if the scaler skips step 0."""
        if not (self.scaler.is_enabled() and isinstance(self.optimizer, torch.optim.SGD)):
            return
        for group in self.optimizer.param_groups:
            if group["fused"] and group["momentum"]:
                for weight in group["params"]:
                    state = self.optimizer.state[weight]
                    state.setdefault("momentum_buffer", torch.zeros_like(weight))


class ReplayingTrainer(Trainer):
    """A trainer that replays the forward and backward pass as one CUDA graph."""

    def _accumulate_gradients(self, batch: Records) -> tuple[Scalars, Scalars]:
        if (tensors := self.model.collate(batch)) is None:
            return super()._accumulate_gradients(batch)
        losses, metrics, gradients = self.replay(self._compute_gradients, *tensors)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        return losses, metrics

    def _compute_gradients(self, *tensors: Tensor) -> tuple[Scalars, Scalars, list[Tensor | None]]:
        self.optimizer.zero_grad()  # a capture follows an eager call on the same batch
        with autocast(self.device, self.precision):
            losses = self.model.losses(*tensors)
        losses = self._run_backward(losses)
        return losses, _get_metrics(self.model), [parameter.grad for parameter in self.parameters]

    @cached_property
    def replay(self) -> Replay:
        return Replay(copy=False)


def can_replay_steps(train: Mapping[str, Any], model: nn.Module) -> bool:
    """Return whether every step launches the same kernels, and none waits for the device."""
    if type(model) is Segmentor:
        has_static_losses = type(model.head) in (UperNetHead, CoverHead)
    else:
        has_static_losses = type(model) in (BatchedRCNN, JointRCNN)
    return (
        has_static_losses
        and train.get("cuda_graphs", True)
        and not train.get("hooks")  # which may change the model in ways that a graph would miss
        and train.get("accumulation_steps", 1) == comm.get_world_size() == 1
        and not torch.are_deterministic_algorithms_enabled()
        and next(model.parameters()).is_cuda
        and can_capture(model)
        and not any(map(has_user_hooks, model.modules()))
    )


def _get_metrics(model: nn.Module) -> Scalars:
    model = model.module if isinstance(model, DistributedDataParallel) else model
    return model.metrics if isinstance(model, BatchedRCNN) else {}


def _get_file_names(batch: Records | TrainingBatch) -> list[Any]:
    if isinstance(batch, TrainingBatch):
        return batch.file_names
    return [record.get("file_name") for record in batch if isinstance(record, Mapping)]


def _make_divergence_error(iteration: int, file_names: list[Any]) -> FloatingPointError:
    return FloatingPointError(
        f"the loss or its gradient is not finite at step {iteration + 1}, on "
        f"{', '.join(map(str, file_names))}. The step was not saved: check those labels, "
        "or resume with a lower learning rate"
    )


def _is_raised_by_giou_loss(error: BaseException) -> bool:
    """Return whether ``error`` is from fvcore's GIoU loss, whose assertions fail on a NaN box."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is giou_loss.__code__ for frame, _ in frames)
