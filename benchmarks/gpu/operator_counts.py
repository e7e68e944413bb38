"""Count operator calls and synchronizations on a CPU: `python -m benchmarks.gpu.operator_counts`.

Views are not counted, since they launch no kernel.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.config import instantiate
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from tabulate import tabulate
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from undersea import load_config
from undersea.modeling.introspection import limit_detections
from undersea.modeling.padding import pad_images
from undersea.modeling.rcnn import Records
from undersea.speed.folding import fold_layers
from undersea.speed.prepare import use_batched_operations
from undersea.speed.static_inference import StaticRCNN

from ..speed.benchmark_config import damp_residual_blocks

_CONFIGS = "uiis/watermask_r50_1x", "uiis/mask_rcnn_vit_uwa_t_3x", "bundled/joint"
_SYNCHRONIZING = {
    "_local_scalar_dense",
    "nonzero",
    "nms",
    "masked_select",
    "_unique2",
    "lift_fresh",
}


class OperatorCounter(TorchDispatchMode):
    """Counts calls, and those that on a GPU would read a value or copy a constant to it."""

    def __init__(self) -> None:
        super().__init__()
        self.call_count = self.sync_count = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        indices = tree_leaves(args[1]) if name == "index" else ()
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.call_count += not func.is_view and func.namespace != "prim"
        self.sync_count += name in _SYNCHRONIZING or has_mask
        return func(*args, **kwargs or {})


def count_operators(work: Callable[[], object]) -> OperatorCounter:
    with EventStorage(), OperatorCounter() as counter:
        work()
    return counter


@contextmanager
def use_fake_tensors(*values: Any) -> Iterator[list[Any]]:
    """Yield fake copies of tensors and modules, which take a GPU's branches and have no values.

    An operation whose result or shape depends on a value raises on them.
    """
    mode = FakeTensorMode()

    def convert(value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return tree_map_only(Tensor, mode.from_tensor, value)
        tensors = [*value.parameters(), *value.buffers()]
        return copy.deepcopy(value, {id(tensor): mode.from_tensor(tensor) for tensor in tensors})

    fakes = list(map(convert, values))
    with mode, mock.patch.object(FakeTensor, "is_cpu", False, create=True):
        yield fakes


def make_training_inputs(sizes: list[tuple[int, int]], object_counts: list[int]) -> Records:
    """Return random images, with objects whose masks are noise that fills most of their boxes."""
    inputs = []
    for size, count in zip(sizes, object_counts, strict=True):
        corners = torch.rand(count, 2) * torch.tensor(size[::-1]) / 2
        boxes = torch.cat([corners, corners + 12 + 16 * torch.rand(count, 2)], dim=1)
        instances = Instances(size, gt_boxes=Boxes(boxes), gt_classes=torch.randint(7, [count]))
        instances.gt_masks = BitMasks(torch.rand(count, *size) < 0.7)
        image = torch.randint(256, (3, *size), dtype=torch.uint8)
        inputs.append({"image": image, "instances": instances})
    return inputs


def count_model_operators(model: Any) -> Iterator[tuple[str, OperatorCounter, OperatorCounter]]:
    """Yield the counts of the dynamic and of the static path, for a batch of two images."""
    inputs = make_training_inputs([(96, 128)] * 2, [3, 2])
    use_batched_operations(batched := copy.deepcopy(model))
    dynamic = count_operators(lambda: _run_backward(model(inputs)))
    with use_fake_tensors(batched, list(batched.collate(inputs))) as (fake, tensors):
        static = count_operators(lambda: _run_backward(fake.losses(*tensors)))
    yield "training", dynamic, static

    for module in (model, batched):
        fold_layers(module.eval().requires_grad_(False))
        limit_detections(module, 0.0, 10)
    images, sizes = pad_images([sample["image"] for sample in inputs])
    dynamic = count_operators(lambda: model.predict_compact(inputs))
    with use_fake_tensors(batched, [images, torch.stack([sizes] * 2, dim=1)]) as (fake, tensors):
        static = count_operators(lambda: StaticRCNN(fake)(*tensors))
    yield "inference", dynamic, static


def _run_backward(losses: dict[str, Tensor]) -> None:
    torch.stack(list(losses.values())).sum().backward()


if __name__ == "__main__":
    rows = [
        [name, work, dynamic.call_count, static.call_count, dynamic.sync_count, static.sync_count]
        for name in _CONFIGS
        for work, dynamic, static in count_model_operators(
            damp_residual_blocks(instantiate(load_config(name).model))
        )
    ]
    print(tabulate(rows, ["config", "work", "calls", "static", "synchronizations", "static"]))
