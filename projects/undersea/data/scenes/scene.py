"""An image with labels of every kind, while it is being augmented."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances

from ...geometry import LocalMask, Window
from ...labels.label_maps import IGNORE
from ...labels.records import Record
from ..mappers import to_tensor


class SceneObject(NamedTuple):
    label: int
    box: np.ndarray  # x1, y1, x2, y2
    mask: LocalMask | None


@dataclass
class Scene:
    image: np.ndarray  # (H, W, 3), BGR
    unlabelled: np.ndarray  # (classes, H, W), true where an object of the class may have no label
    sem_seg: np.ndarray  # (H, W)
    objects: list[SceneObject] = field(default_factory=list)

    @classmethod
    def create_empty(cls, height: int, width: int, num_classes: int) -> Self:
        return cls(
            np.zeros((height, width, 3), np.uint8),
            np.ones((num_classes, height, width), bool),
            np.full((height, width), IGNORE, np.uint8),
        )

    def add(self, item: SceneObject) -> None:
        """Add an object. A second detection of its class inside its box is a false positive."""
        self.objects.append(item)
        self.unlabelled[item.label][Window.from_box(item.box).to_slices()] = False

    def to_input(self) -> Record:
        """Return the input of a ``JointRCNN``."""
        size, objects = self.sem_seg.shape, self.objects
        masks = np.zeros((len(objects), *size), bool)
        for full_mask, (*_, mask) in zip(masks, objects, strict=True):
            if mask is not None:
                full_mask[mask.window.to_slices()] = mask.pixels
        instances = Instances(
            size,
            gt_boxes=Boxes(torch.from_numpy(np.array([item.box for item in objects], np.float32))),
            gt_classes=torch.tensor([item.label for item in objects], dtype=torch.int64),
            gt_masks=BitMasks(masks),
            gt_has_mask=torch.tensor([item.mask is not None for item in objects], dtype=torch.bool),
        )
        sample = {
            "image": to_tensor(self.image),
            "instances": instances,
            "unlabelled": torch.from_numpy(self.unlabelled),
        }
        if (self.sem_seg != IGNORE).any():
            sample["sem_seg"] = torch.from_numpy(self.sem_seg)
        return sample


class EraseUnlabelled:
    """Fills fully unlabelled pixels with the mean colour, for losses that cannot ignore them."""

    def __call__(self, scene: Scene) -> None:
        scene.image[scene.unlabelled.all(0)] = scene.image[::8, ::8].mean((0, 1))
