"""Patches that give an untrained proposal network the proposals of a trained one.

Untrained proposals are all small, and differ between models. The network still runs in full.
"""

from functools import cache
from typing import Any

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Instances
from torch import Tensor, nn


def fix_proposals(model: nn.Module) -> nn.Module:
    """Make every model propose the same random anchors, equally many from each level."""
    if isinstance(rpn := getattr(model, "proposal_generator", None), RPN):
        vars(rpn.rpn_head)["forward"] = _FixedForward(rpn.rpn_head)  # a hook would disable graphs
    return model


def move_proposals_onto_targets(model: nn.Module, count: int) -> None:
    """Make ``count`` proposals of each training image overlap its objects."""

    def move_proposals(_: nn.Module, inputs: Any, outputs: tuple[list[Instances], Any]) -> None:
        for targets, proposals in zip(inputs[2] or (), outputs[0], strict=False):
            if len(targets):
                destination = proposals.proposal_boxes.tensor[:count]
                boxes = targets.gt_boxes.tensor[torch.arange(len(destination)) % len(targets)]
                sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
                destination.copy_(boxes + 0.04 * sides * torch.randn_like(boxes))

    if isinstance(rpn := getattr(model, "proposal_generator", None), RPN):
        rpn.register_forward_hook(move_proposals)


class _FixedForward:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __call__(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = type(self.head).forward(self.head, maps)
        logits = [_draw_logits(level.shape[1:], level.device) + 0 * level for level in logits]
        return logits, [0 * level for level in deltas]


@cache
def _draw_logits(shape: torch.Size, device: torch.device) -> Tensor:
    """Return random ranks as logits, so that every level has the same highest values."""
    ranks = torch.randperm(shape.numel(), generator=torch.Generator().manual_seed(0))
    return (-ranks / 1000).view(shape).to(device)
