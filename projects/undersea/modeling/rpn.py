"""The region proposal network, labelling its anchors as the published code does."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor

from .padding import SIZE_MULTIPLE


class AnchorMatcher(Matcher):
    """Makes an object's best anchors positive only if they reach the background threshold."""

    def __init__(self, background_iou: float = 0.3, foreground_iou: float = 0.7) -> None:
        super().__init__(
            [background_iou, foreground_iou], [0, -1, 1], allow_low_quality_matches=True
        )
        self.background_iou = background_iou

    def set_low_quality_matches_(self, labels: Tensor, ious: Tensor) -> None:
        best = ious.amax(dim=1, keepdim=True).clamp(min=self.background_iou)
        labels[(ious == best).any(dim=0)] = 1


class ProposalNetwork(RPN):
    """An RPN that samples no anchor from the padding that a larger image in the batch causes."""

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        boxes = Boxes.cat(anchors)
        centres = boxes.get_centers()
        labels, matches = [], []
        for image in gt_instances:
            inside = is_within_image(centres, image.image_size)
            if self.anchor_boundary_thresh >= 0:  # Detectron2 would drop these only after matching
                inside &= boxes.inside_box(image.image_size, self.anchor_boundary_thresh)
            (label,), (match,) = super().label_and_sample_anchors([boxes[inside]], [image])
            labels.append(label.new_full([len(boxes)], -1).index_put_((inside,), label))
            matches.append(torch.zeros_like(boxes.tensor).index_put_((inside,), match))
        return labels, matches


def is_within_image(centres: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Return which ``centres`` are inside the image, padded only to a multiple of 32."""
    height, width = (side + -side % SIZE_MULTIPLE for side in image_size)
    x, y = centres.round().T
    return (x < width) & (y < height)
