"""Parameter groups for ``optimizer.params``. Each run's config.yaml stores the function's name."""

import re
from itertools import groupby
from operator import itemgetter
from typing import Any

from detectron2.solver.build import reduce_param_groups
from torch import nn

from vit_uwa import ViT

from ..checkpoint.key_mapping import PUBLISHED_RULES, translate_key

# The ViT's, and Mask2Former's.
_EMBEDDINGS = re.compile(
    r"\bvit\.(patch_embed|pos_embed|cls_token)|^head\.(query_feat|(query|level|cls|mask)_embed)"
)
_CLASS_LAYERS = re.compile(
    r"(cls_score|bbox_pred|cls_embed|class_logits|predictor|classifier|(classifier|auxiliary)\.2)\.(weight|bias)$"
)


def deit_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Exempt biases, embeddings and keys with "norm" in the published code from weight decay.

    That excludes the batch norms of the detail pyramid and the heads, which are decayed.
    """
    groups = []
    for name, parameter in model.named_parameters():
        exempt = re.search("bias|norm|pos_embed|level_embed", translate_key(name, PUBLISHED_RULES))
        if parameter.requires_grad:
            groups.append({"params": [parameter], **({"weight_decay": 0.0} if exempt else {})})
    return reduce_param_groups(groups)


def layer_decay_groups(model: nn.Module, base_lr: float, decay: float) -> list[dict[str, Any]]:
    """Multiply the learning rate by ``decay`` for each ViT block down. Vectors are not decayed."""
    max_depth = 1 + next(
        len(module.blocks) for module in model.modules() if isinstance(module, ViT)
    )
    groups = []
    for name, parameter in model.named_parameters():
        if block := re.search(r"\bvit\.blocks\.(\d+)", name):
            depth = int(block[1]) + 1
        else:
            depth = 0 if _EMBEDDINGS.search(name) else max_depth
        if parameter.requires_grad:
            group = {"params": [parameter], "lr": base_lr * decay ** (max_depth - depth)}
            groups.append(group | ({"weight_decay": 0.0} if parameter.ndim <= 1 else {}))
    return reduce_param_groups(groups)


def matrix_decay_groups(model: nn.Module, output_lr: float | None = None) -> list[dict[str, Any]]:
    """Exempt vectors from weight decay, and give class layers ``is_output`` and ``output_lr``.

    Matrices come first and keep their order, since checkpoints identify parameters by index.
    """
    entries = [
        (parameter.ndim <= 1, bool(_CLASS_LAYERS.search(name)), parameter)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    entries.sort(key=itemgetter(0))
    return [
        {"params": [parameter for *_, parameter in group], "is_output": is_output}
        | ({"weight_decay": 0.0} if is_vector else {})
        | ({"lr": output_lr} if is_output and output_lr else {})
        for (is_vector, is_output), group in groupby(entries, itemgetter(0, 1))
    ]


def pretrained_vit_groups(model: nn.Module, vit_lr: float, decay: float) -> list[dict[str, Any]]:
    """Return :class:`Muon` groups in which the ViT uses AdamW, ``vit_lr`` and layer ``decay``."""
    vit = next(module for module in model.modules() if isinstance(module, ViT))
    pretrained = set(vit.parameters())
    new_groups = [
        group | {"params": [weight for weight in group["params"] if weight not in pretrained]}
        for group in matrix_decay_groups(model)
    ]
    vit_groups = layer_decay_groups(nn.ModuleDict({"vit": vit}), vit_lr, decay)
    groups = [*new_groups, *(group | {"is_output": True} for group in vit_groups)]
    return [group for group in groups if group["params"]]
