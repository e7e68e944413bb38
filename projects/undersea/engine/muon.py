"""Muon (Jordan et al., 2024), which steps along the orthogonal part of each layer's momentum.

torch's and timm's optimizers always work in bfloat16, which many CPUs only emulate.
"""

from functools import cached_property
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from ..speed.cuda_graphs import Replay
from .environment import choose_precision

_MOMENTUM = 0.95
_COEFFICIENTS = [(3.4445, -4.775, 2.0315)]
_MIN_CHANNELS = 16  # a layer with fewer inputs or outputs is depthwise, or a bottleneck


class Muon(torch.optim.AdamW):
    """Muon for the weights of hidden layers, and AdamW with the same settings for the others.

    A group with ``is_output`` always uses AdamW, however many outputs its layers have.
    """

    cuda_graphs = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A GradScaler must skip an overflowed step itself, or the momenta would stay NaN.
        self._step_supports_amp_scaling = False
        for group in self.param_groups:  # fused AdamW can skip a step on the device
            group["fused"] = group["fused"] or all(weight.is_cuda for weight in group["params"])

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        groups_by_weight = {
            weight: group
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None and self._is_hidden_layer(weight, group)
        }
        if groups_by_weight:
            self._step_hidden_layers(list(groups_by_weight), list(groups_by_weight.values()))
        return super().step()

    def _step_hidden_layers(self, weights: list[Any], groups: list[Any]) -> None:
        """Update all layers together: a kernel launch costs more than a layer's arithmetic."""
        gradients = [weight.grad for weight in weights]
        momenta = [self._get_momentum(weight) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = list(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
        if self.cuda_graphs:
            updates = self._replay(_orthogonalize_updates, updates)
        else:
            updates = _orthogonalize_updates(updates)
        decays = torch._foreach_mul(weights, [group["weight_decay"] for group in groups])
        torch._foreach_add_(updates, decays)
        torch._foreach_mul_(updates, [group["lr"] for group in groups])
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            torch._foreach_mul_(updates, 1 - found_inf)
        torch._foreach_sub_(weights, updates)
        for weight in weights:
            weight.grad = None  # so that AdamW skips it

    @cached_property
    def _replay(self) -> Replay:
        return Replay(copy=False)

    def _is_hidden_layer(self, weight: Tensor, group: dict[str, Any]) -> bool:
        if state := self.state.get(weight):  # a resumed run keeps each parameter's algorithm
            return "momentum" in state
        is_matrix = weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _MIN_CHANNELS
        return is_matrix and not group.get("is_output")

    def _get_momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:  # AdamW requires a step in every state that it loads
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        return state["momentum"]


def _orthogonalize_updates(updates: list[Tensor]) -> list[Tensor]:
    """Set each update's singular values near 1, in place, by five Newton-Schulz iterations."""
    is_fast = choose_precision("auto", updates[0].device) == torch.bfloat16
    dtype = torch.bfloat16 if is_fast else torch.float32
    for shape in dict.fromkeys(update.shape for update in updates):
        batch = [update for update in updates if update.shape == shape]
        matrices = torch.stack(batch).flatten(2)
        directions = zeropower_via_newtonschulz(matrices, 5, _COEFFICIENTS, 1e-12, dtype=dtype)
        # Scale to the magnitude of a typical AdamW step (Liu et al., 2025).
        directions = directions.nan_to_num().to(matrices) * (0.2 * max(matrices.shape[1:]) ** 0.5)
        torch._foreach_copy_(batch, directions.unflatten(2, shape[1:]).unbind())
    return updates
