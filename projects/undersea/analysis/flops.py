"""Count a model's parameters and multiply-adds by module, on fake tensors.

As in both papers, one FLOP is one multiply-add, and a two-stage detector has 1,000 proposals and
100 detections. Normalisation, activations, resizing and pooling are not counted.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from omegaconf import DictConfig
from tabulate import tabulate
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vit_uwa.detail import DifferenceConv

from ..errors import InputError
from ..media.transforms import MAX_LONG_SIDE
from ..modeling import DenseProposals, Segmentor
from ..modeling.introspection import get_stages

DETECTION_SIZE = 800, 1280
PROPOSAL_COUNT, DETECTION_COUNT = 1000, 100
_MIN_SHARE = 0.005  # of the parameters or the FLOPs, for a module to be listed


@dataclass(frozen=True)
class ModelCost:
    """The cost of one image. Each count belongs to the innermost module that has it.

    Attributes:
        size: the height and width of the padded input.
        parameters, flops: by module name.
        difference_flops: of the HFDConvs, which are not in ``flops``. ViT-UWA's paper omits them.
    """

    size: tuple[int, int]
    parameters: Counter[str]
    flops: Counter[str]
    difference_flops: int

    def format_table(self, depth: int = 3) -> str:
        """Format the modules to ``depth`` levels as a Markdown table, followed by the totals."""
        parameter_total, flop_total = self.parameters.total(), self.flops.total()
        parameters, flops = (_sum_subtrees(part, depth) for part in (self.parameters, self.flops))
        rows = [
            [name, parameters[name] / 1e6, flops[name] / 1e9]
            for name in parameters
            if parameters[name] >= _MIN_SHARE * parameter_total
            or flops[name] >= _MIN_SHARE * flop_total
        ]
        table = tabulate(rows, ["Module", "Parameters (M)", "GFLOPs"], "pipe", floatfmt=".2f")
        summary = (
            f"Total: {parameter_total / 1e6:.1f} M parameters, {flop_total / 1e9:.1f} GFLOPs "
            f"at {self.size[0]}x{self.size[1]}"
        )
        if self.difference_flops:
            summary += (
                "\nAs in ViT-UWA's paper, this omits the difference convolutions, "
                f"which add {self.difference_flops / 1e9:.1f} G."
            )
        return f"{table}\n\n{summary}"


def build_uninitialized_model(cfg: DictConfig) -> nn.Module:
    """Build the model of ``cfg`` without writing to its weights, which is enough to count them."""
    with torch.device("meta"):
        return instantiate(cfg.model).to_empty(device="cpu").eval()


def count_cost(model: Any, size: tuple[int, int] | None = None) -> ModelCost:
    """Count the cost of a ``model`` in evaluation mode, on the CPU, without computing anything.

    Args:
        size: the image's height and width. By default a segmentor's window, or else 800×1280.
    """
    size = size or ((model.window_size,) * 2 if isinstance(model, Segmentor) else DETECTION_SIZE)
    if not all(0 < side <= MAX_LONG_SIDE for side in size):
        raise InputError(f"each side of size must be from 1 to {MAX_LONG_SIDE}, got {size}")
    multiple = max(model.backbone.size_divisibility, 1)
    height, width = (side + -side % multiple for side in size)

    parameters = Counter({name: 0 for name, _ in model.named_modules()})
    for name, parameter in model.named_parameters():
        parameters[name.rpartition(".")[0]] += parameter.numel()
    with (
        torch.enable_grad(),  # otherwise the counter fails on a view of a parameter
        FakeTensorMode(allow_non_fake_inputs=True),
        sdpa_kernel(SDPBackend.MATH),  # the counter has no formula for the fused CPU kernel
        _replace_poolers(model),
        _count_flops_by_module(model) as flops,
    ):
        try:
            _run_layers(model, torch.empty(1, 3, height, width))
        except ValueError as error:  # such as from a BEiT, which accepts only one size
            raise InputError(f"cannot count the FLOPs at {height}x{width}: {error}") from error
    difference_flops = sum(
        flops.pop(name, 0)
        for name, module in model.named_modules()
        if isinstance(module, DifferenceConv)
    )
    return ModelCost((height, width), parameters, flops, difference_flops)


def _run_layers(model: Any, images: Tensor) -> None:
    """Run every layer of inference, and none of the selection that depends on the values."""
    features = model.backbone(images)
    if isinstance(model, Segmentor):
        model.head(list(features.values()))
    elif isinstance(model, DenseDetector):
        model.head([features[name] for name in model.head_in_features])
    elif isinstance(model, GeneralizedRCNN):
        generator = model.proposal_generator
        if isinstance(generator, DenseProposals):
            generator.predict(features)
        else:
            generator.rpn_head([features[name] for name in generator.in_features])
        for stage in get_stages(model):
            _run_box_heads(stage, features)
        detections = make_full_image_detections(images.shape[2:], DETECTION_COUNT)
        model.roi_heads.forward_with_given_boxes(features, [detections])
        if (cover_head := getattr(model, "cover_head", None)) is not None:
            cover_head(list(features.values()))
    else:
        raise InputError(
            f"the model is a {type(model).__name__}, expected a GeneralizedRCNN, a DenseDetector "
            "or a Segmentor"
        )


def make_full_image_detections(size: Sequence[int], count: int) -> Instances:
    """Return ``count`` detections of class 0, each with the box of an image of ``size``."""
    height, width = size
    return Instances(
        (height, width),
        pred_boxes=Boxes(torch.tensor([[0.0, 0.0, width, height]] * count)),
        pred_classes=torch.zeros(count, dtype=torch.int64),
    )


def _run_box_heads(stage: Any, features: dict[str, Tensor]) -> None:
    levels = [features[name] for name in stage.box_in_features]
    pooled = stage.box_pooler(levels, [Boxes(torch.empty(PROPOSAL_COUNT, 4))])
    is_stock_cascade = isinstance(stage.box_head, nn.ModuleList)
    pairs = [(stage.box_head, stage.box_predictor)]
    for head, predictor in zip(*pairs[0], strict=True) if is_stock_cascade else pairs:
        predictor(head(pooled))


@contextmanager
def _replace_poolers(model: nn.Module) -> Iterator[None]:
    """Make each ``ROIPooler`` return only a shape, since it selects levels by the boxes' values."""

    def make_forward(output_size: Sequence[int]) -> Callable[..., Tensor]:
        return lambda levels, boxes: torch.empty(len(boxes[0]), levels[0].shape[1], *output_size)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, ROIPooler):
                module.forward = make_forward(module.output_size)
                stack.callback(delattr, module, "forward")
        yield


@contextmanager
def _count_flops_by_module(model: nn.Module) -> Iterator[Counter[str]]:
    """Yield a counter that gets the multiply-adds of the innermost running module, by its name."""
    formulas = {torch.ops.vit_uwa.ms_deform_attn: _count_sampling_operations}
    counter, flops = FlopCounterMode(display=False, custom_mapping=formulas), Counter[str]()
    names, running = {module: name for name, module in model.named_modules()}, [""]

    def attribute_flops() -> None:
        # torch counts a multiplication and an addition separately.
        flops[running[-1]] += counter.get_total_flops() // 2 - flops.total()

    def enter_module(module: nn.Module, *_: object) -> None:
        attribute_flops()
        running.append(names[module])

    def exit_module(*_: object) -> None:
        attribute_flops()
        running.pop()

    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter_module))
            stack.enter_context(module.register_forward_hook(exit_module))
        with counter:
            yield flops
        attribute_flops()


def _count_sampling_operations(
    value: Sequence[int], _: object, __: object, weights: Sequence[int], **___: object
) -> int:
    """Count five multiply-adds per sample and channel: four bilinear taps, and the weight."""
    return 2 * 5 * math.prod(weights) * value[3]


def _sum_subtrees(counts: Counter[str], depth: int) -> Counter[str]:
    """Return the sum of ``counts`` below each module name of at most ``depth`` parts."""
    sums = Counter[str]()
    for name, count in counts.items():
        parts = name.split(".")[:depth] if name else []
        for length in range(1, len(parts) + 1):
            sums[".".join(parts[:length])] += count
    return sums
