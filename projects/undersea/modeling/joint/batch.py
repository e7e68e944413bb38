"""A training batch as padded tensors, so that no loss loops over its images.

Shapes: B images of H×W pixels, M objects per image with padding, P points, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks, Instances
from torch import Tensor

from ...labels.label_maps import IGNORE
from ..padding import NONE, pad_images, pad_objects, upload

MAX_MASKS = 31  # per image and step: the non-negative bits of an int32
LABEL_STRIDE = 4  # pixels between the samples of `unlabelled` and `sem_seg`
_MIN_OBJECT_CAPACITY = 64  # on a GPU, M is this times a power of two, so that shapes recur


@dataclass(frozen=True)
class TrainingBatch:
    """The inputs of ``JointRCNN`` in training. See :func:`collate_inputs`."""

    file_names: list[str]
    images: Tensor  # (B, H, W, 3), RGB
    image_sizes: Tensor  # (B, 2), the height and width without padding
    boxes: Tensor  # (B, M, 4)
    classes: Tensor  # (B, M)
    mask_bits: Tensor  # (B, M), the bit of `mask_planes` with each object's mask, or NONE
    mask_planes: Tensor  # (B, H, W), int32
    unlabelled: Tensor  # (B, C, H/4, W/4), true where an object of the class may have no label
    sem_seg: Tensor  # (B, H/4, W/4)

    def __getitem__(self, index: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def upload_tensors(self, device: torch.device) -> list[Tensor]:
        """Return all fields but ``file_names`` on ``device``."""
        tensors = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        if device.type == "cuda":
            count = self.classes.shape[1]
            padding = max(1 << (count - 1).bit_length(), _MIN_OBJECT_CAPACITY) - count
            tensors["boxes"] = F.pad(self.boxes, (0, 0, 0, padding))
            for name in ("classes", "mask_bits"):
                tensors[name] = F.pad(tensors[name], (0, padding), value=NONE)
        return [upload(tensor, device) for tensor in tensors.values()]

    def is_labelled_at(self, points: Tensor) -> Tensor:
        """Return (B, P, C): whether each class is labelled at ``points`` (B, P, 2), as x and y."""
        _, class_count, height, width = self.unlabelled.shape
        columns, rows = (points / LABEL_STRIDE).long().unbind(-1)
        cells = rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)
        return ~self.unlabelled.flatten(2).gather(2, cells[:, None].expand(-1, class_count, -1)).mT


class BatchCollator:
    """A data loader's ``collate_fn``, so that the workers run :func:`collate_inputs`."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes

    def __call__(self, inputs: Sequence[dict[str, Any]]) -> TrainingBatch:
        return collate_inputs(inputs, self.num_classes)


def collate_inputs(inputs: Sequence[dict[str, Any]], num_classes: int) -> TrainingBatch:
    """Pack Detectron2's training inputs into one batch.

    An input may also have ``"unlabelled"`` (classes, H, W), and its instances ``gt_has_mask``.
    Of an image with more than :data:`MAX_MASKS` masks, a random subset is kept.
    """
    instances = [sample["instances"] for sample in inputs]
    images, sizes = pad_images([sample["image"] for sample in inputs])
    height, width = images.shape[1:3]
    label_shape = height // LABEL_STRIDE, width // LABEL_STRIDE
    mask_planes = torch.zeros(len(inputs), height, width, dtype=torch.int32)
    unlabelled = torch.ones(len(inputs), num_classes, *label_shape, dtype=torch.bool)
    sem_seg = torch.full((len(inputs), *label_shape), IGNORE, dtype=torch.uint8)

    mask_bits = []
    for index, sample in enumerate(inputs):
        rows, columns = sample["image"].shape[1:]
        mask_bits.append(_pack_masks(instances[index], mask_planes[index, :rows, :columns]))
        complete = torch.tensor(False).expand(num_classes, rows, columns)
        _copy_samples(sample.get("unlabelled", complete), unlabelled[index])
        if "sem_seg" in sample:
            _copy_samples(sample["sem_seg"], sem_seg[index])
    return TrainingBatch(
        [str(sample.get("file_name")) for sample in inputs],
        images,
        sizes,
        pad_objects([objects.gt_boxes.tensor for objects in instances], 0),
        pad_objects([objects.gt_classes for objects in instances], NONE),
        pad_objects(mask_bits, NONE),
        mask_planes,
        unlabelled,
        sem_seg,
    )


def _pack_masks(instances: Instances, plane: Tensor) -> Tensor:
    """Write masks into the bits of ``plane`` (H, W), and return the bit of each object."""
    bits = torch.full((len(instances),), NONE)
    if not instances.has("gt_masks"):
        return bits
    has_mask = instances.get_fields().get("gt_has_mask", torch.ones_like(bits))
    candidates = has_mask.nonzero()[:, 0]
    selected = candidates[torch.randperm(len(candidates))[:MAX_MASKS]]
    bits[selected] = torch.arange(len(selected))
    masks = instances.gt_masks
    if not isinstance(masks, BitMasks):
        masks = BitMasks.from_polygon_masks(masks, *plane.shape)
    for bit, index in enumerate(selected.tolist()):
        plane.add_(masks.tensor[index], alpha=1 << bit)
    return bits


def _copy_samples(labels: Tensor, destination: Tensor) -> None:
    """Copy every :data:`LABEL_STRIDE`-th pixel of ``labels`` to the top left of ``destination``."""
    samples = labels[..., 1::LABEL_STRIDE, 1::LABEL_STRIDE]
    destination[..., : samples.shape[-2], : samples.shape[-1]] = samples
