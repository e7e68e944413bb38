"""The selection of optimizations for a model, for training and for inference."""

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import ROIHeads
from detectron2.modeling.proposal_generator import StandardRPNHead
from timm.layers import Mlp
from torch import nn

from ..modeling import RCNN, CascadeHeads, CoverHead, RoIAlignPooler, UperNetHead
from ..modeling.tensor_detector import find_unsupported_part
from .batched_losses import BatchedRCNN, can_batch_losses
from .cpu_convolution import FastConv2d, FastConvTranspose2d, SparseGradientConv2d
from .cpu_linear import FastLinear, FastMlp
from .folding import fold_layers
from .mask_targets import share_masks
from .masking_pooler import MaskingPooler
from .replayed_module import ReplayedForward, can_capture
from .roi_align import GatherPooler
from .static_inference import StaticInference

_CPU_CLASSES: dict[type, type] = {
    nn.Conv2d: FastConv2d,
    Conv2d: FastConv2d,
    nn.ConvTranspose2d: FastConvTranspose2d,
    nn.Linear: FastLinear,
    Mlp: FastMlp,
    RoIAlignPooler: GatherPooler,
}


def prepare_for_training(model: nn.Module) -> nn.Module:
    """Speed up ``model``, which is on its device, in place. Its parameters stay as they are."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if isinstance(module, ROIHeads | CascadeHeads):
            module.register_forward_pre_hook(share_masks)
    if next(model.parameters()).is_cpu:
        _use_cpu_kernels(model)
    else:
        use_batched_operations(model)
    return model


def prepare_for_inference(
    model: nn.Module, cuda_graphs: bool = True, compile: bool = False
) -> nn.Module:
    """Speed up ``model`` in place. It can no longer be trained or saved.

    Args:
        compile: run ``torch.compile`` on the work of each CUDA graph.
    """
    fold_layers(model.eval().requires_grad_(False))
    prepare_for_training(model)
    if cuda_graphs and next(model.parameters()).is_cuda and can_capture(model):
        use_cuda_graphs(model, compile)
    return model


def use_batched_operations(model: nn.Module) -> None:
    """Replace the steps that synchronize with a GPU by those that pad instead."""
    _swap_classes(model, {RoIAlignPooler: MaskingPooler})
    if can_batch_losses(model):
        model.__class__ = BatchedRCNN


def use_cuda_graphs(model: nn.Module, compile: bool = False) -> None:
    """Replay an R-CNN as a whole, and of any other model the backbone and a convolutional head."""
    if isinstance(model, RCNN) and not find_unsupported_part(model):
        model.fast_path = StaticInference(model, compile)
        return
    for name, child in model.named_children():
        if name == "backbone" or isinstance(child, UperNetHead | CoverHead):
            vars(child)["forward"] = ReplayedForward(child, compile)


def _use_cpu_kernels(model: nn.Module) -> None:
    _swap_classes(model, _CPU_CLASSES)
    for head in model.modules():
        if isinstance(head, StandardRPNHead) and type(head.conv) is FastConv2d:
            head.conv.__class__ = SparseGradientConv2d


def _swap_classes(model: nn.Module, replacements: dict[type, type]) -> None:
    # Classes are swapped, not modules: Detectron2 keeps second references to layers in lists.
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
