"""Inference of a module as CUDA graphs, for as long as nothing that they captured has changed."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from detectron2.modeling import FPN, ResNet
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vit_uwa import BEiT, ViTUWA
from vit_uwa.deformable import DeformableAttention
from vit_uwa.ops.loader import get_kernels

from .cuda_graphs import Replay
from .mask_targets import share_masks

# A layer from elsewhere may synchronize, or have side effects that a graph would not repeat.
_KNOWN_PACKAGES = {"detectron2", "timm", "torch", "undersea", "vit_uwa", "watermask"}
_AUTOCAST_LAYERS = nn.Linear, nn.Conv2d, nn.ConvTranspose2d
# During a capture, a module holds the cast weights, which another thread would take for a change.
_WEIGHTS_LOCK = threading.RLock()


def can_capture(model: nn.Module) -> bool:
    """Return whether the backbone of ``model`` never synchronizes, and all its layers are known."""
    if not has_only_known_layers(model):
        return False
    backbone: Any = getattr(model, "backbone", None)
    backbone = backbone.bottom_up if isinstance(backbone, FPN) else backbone
    if type(backbone) is not ViTUWA:
        return type(backbone) is ResNet
    # BEiT reads a cached table, which may be freed. Checkpointing reads the generator's state.
    if isinstance(backbone.vit, BEiT) or (backbone.checkpointing and backbone.training):
        return False
    needs_kernels = any(isinstance(layer, DeformableAttention) for layer in backbone.modules())
    return not needs_kernels or get_kernels(next(model.parameters()).device.index) is not None


def has_only_known_layers(module: nn.Module) -> bool:
    packages = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    return packages <= _KNOWN_PACKAGES


def has_user_hooks(layer: nn.Module) -> bool:
    pre_hooks = layer._forward_pre_hooks.values()
    return bool(layer._forward_hooks) or any(hook is not share_masks for hook in pre_hooks)


class ReplayedModule:
    """Replays ``module`` in inference. Under autocast, its weights are cast once, not per call.

    Args:
        compile: fuse the kernels with ``torch.compile`` before each capture.
    """

    def __init__(self, module: nn.Module, compile: bool = False) -> None:
        self.module = module
        if compile:
            module.compile(dynamic=False)
        self.replay = Replay()
        self._layers: list[nn.Module] = []
        self._has_known_layers = False
        self._fingerprint: list[int] | None = None
        self._cast_weights: dict[torch.dtype, dict[str, Tensor]] = {}

    def __call__(self, *inputs: Any) -> Any:
        """Return the module's output, or ``None`` if the caller must run the layers itself."""
        if torch.is_grad_enabled() or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        with _WEIGHTS_LOCK:
            if self._fingerprint != self._compute_fingerprint():
                self._layers = list(self.module.modules())
                self._fingerprint = self._compute_fingerprint()
                self._has_known_layers = has_only_known_layers(self.module)
                self.release_graphs()
            needs_eager_mode = (layer.training or has_user_hooks(layer) for layer in self._layers)
            if not self._has_known_layers or any(needs_eager_mode):
                return None
            return self.replay.try_replay(self.run_eagerly, *inputs)

    def release_graphs(self) -> None:
        with _WEIGHTS_LOCK:
            self.replay, self._cast_weights = Replay(), {}

    def run_eagerly(self, *inputs: Any) -> Any:
        """Run what a graph captures."""
        device_type, weights = tree_leaves(inputs)[0].device.type, {}
        if torch.is_autocast_enabled(device_type):
            if (dtype := torch.get_autocast_dtype(device_type)) not in self._cast_weights:
                with _cast_autocast_weights(self.module, device_type) as weights:
                    self.module.forward(*inputs)
                self._cast_weights[dtype] = weights
            weights = self._cast_weights[dtype]
        return torch.func.functional_call(self.module, weights, inputs, tie_weights=False)

    def _compute_fingerprint(self) -> list[int]:
        """Return values that change if a layer or a tensor is replaced, or a weight is modified."""
        values = [id(self.module)]
        for layer in self._layers:
            values += map(id, layer._modules.values())
            for tensor in (*layer._parameters.values(), *layer._buffers.values()):
                if tensor is not None:
                    values += tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
        return values


class ReplayedForward:
    """Replaces the ``forward`` of a module, in a model that has no static path as a whole."""

    def __init__(self, module: nn.Module, compile: bool = False) -> None:
        # The copy shares its layers with `module`, and keeps the original `forward`.
        self.replayed = ReplayedModule(copy.copy(module), compile)

    def __call__(self, inputs: Any) -> Any:
        outputs = self.replayed(inputs)
        return self.replayed.module.forward(inputs) if outputs is None else outputs


@contextmanager
def _cast_autocast_weights(module: nn.Module, device_type: str) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives cast copies of the weights of the layers that run in autocast."""
    weights: dict[str, Tensor] = {}

    def cast_weights(prefix: str, layer: nn.Module, _: Any) -> None:
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            for name, weight in layer.named_parameters(prefix, recurse=False):
                weights[name] = weight.detach().to(dtype)

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if isinstance(layer, _AUTOCAST_LAYERS):
                hooks.enter_context(layer.register_forward_pre_hook(partial(cast_weights, name)))
        yield weights
