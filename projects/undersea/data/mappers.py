"""Mappers from a data set's record to a model's input, which is RGB."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import cv2
import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, BoxMode, Instances
from pycocotools import mask as rle

from ..errors import InputError
from ..geometry import to_rle
from ..labels.label_maps import paint_points, read_label_map
from ..labels.records import Record
from ..media.images import read_image
from ..media.transforms import ResizeSettings

_POINT_CELL = 4  # pixels a side, which is the finest that a semantic head resolves


class InferenceMapper:
    """Resizes an image for a model. The sizes are those of :class:`ResizeSettings`.

    Args:
        image_format: "BGR" for a model that was trained with Detectron2's default mapper.
    """

    def __init__(
        self,
        min_size: int,
        max_size: int,
        size_multiple: int = 1,
        scales: Sequence[float] = (),
        antialias: bool = False,
        image_format: str = "RGB",
    ) -> None:
        self.image_format = image_format
        if not isinstance(scales, Sequence):
            raise InputError(f"scales must be a list, such as [1,1.5], got {scales!r}")
        try:
            self.sizing = ResizeSettings(min_size, max_size, size_multiple, list(scales), antialias)
        except ValueError as error:
            raise InputError(str(error)) from error

    def __call__(self, record: Record) -> Record:
        inputs = {**_get_metadata(record), **self.prepare(read_record_image(record))}
        if "points" in record:  # at the photo's size, the logits of many classes take gigabytes
            inputs["height"], inputs["width"] = inputs["image"].shape[1:]
        return inputs

    def prepare(self, image: np.ndarray) -> Record:
        """Return the input for a BGR array, with the array's size as the output size."""
        height, width = image.shape[:2]
        if self.image_format == "BGR":  # `to_tensor` swaps the channels back
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        inputs = {"image": to_tensor(self.sizing.apply(image)), "height": height, "width": width}
        if scales := self.sizing.scales:
            inputs["scales"] = [
                (to_tensor(self.sizing.scale(image, scale)), count / len(scales))
                for scale, count in Counter(scales).items()
            ]
        return inputs


class SemanticMapper:
    """Augments an image with the class of each pixel, or of each of its ``points``."""

    def __init__(self, augmentations: Sequence[T.Augmentation]) -> None:
        self.augmentations = T.AugmentationList(list(augmentations))

    def __call__(self, record: Record) -> Record:
        points = record.get("points")
        labels = read_label_map(record) if points is None else None
        transform = self.augmentations(
            sample := T.AugInput(read_record_image(record), sem_seg=labels)
        )
        if points is not None:  # resizing a label map would drop isolated points
            coordinates = np.floor(transform.apply_coords(points[:, 1::-1] + 0.5)[:, ::-1])
            transformed_points = np.c_[coordinates, points[:, 2]].astype(int)
            sample.sem_seg = paint_points(transformed_points, sample.image.shape[:2], _POINT_CELL)
        targets = torch.from_numpy(sample.sem_seg.copy())
        return {**_get_metadata(record), "image": to_tensor(sample.image), "sem_seg": targets}


class InstanceMapper:
    """Augments an image with its instances.

    As in the published code, masks are rasterized at the original size and then transformed,
    boxes are clipped rather than refitted, and crowds and boxes under a pixel are dropped.

    Args:
        refit_boxes: fit each box to its cropped mask instead.
    """

    def __init__(self, augmentations: Sequence[T.Augmentation], refit_boxes: bool = False) -> None:
        self.augmentations = T.AugmentationList(list(augmentations))
        self.refit_boxes = refit_boxes

    def __call__(self, record: Record) -> Record:
        sample = T.AugInput(read_record_image(record))
        transform = self.augmentations(sample)
        size = sample.image.shape[:2]

        objects = [item for item in record["annotations"] if not item.get("iscrowd")]
        corners = np.array([get_corners(item) for item in objects], float).reshape(-1, 4)
        boxes = Boxes(torch.from_numpy(transform.apply_box(corners.copy())))
        boxes.clip(size)
        keep = boxes.nonempty().numpy() & (corners[:, 2:] - corners[:, :2] >= 1).all(1)
        objects = list(compress(objects, keep))

        masks = np.empty((len(objects), *size), bool)
        for mask, item in zip(masks, objects, strict=True):
            bitmap = rle.decode(to_rle(item["segmentation"], record["height"], record["width"]))
            mask[...] = transform.apply_segmentation(bitmap)

        instances = Instances(
            size,
            gt_boxes=boxes[torch.from_numpy(keep)],
            gt_classes=torch.tensor([item["category_id"] for item in objects], dtype=torch.int64),
            gt_masks=BitMasks(masks),
        )
        if self.refit_boxes:
            instances = fit_boxes_to_masks(instances)
        return {**_get_metadata(record), "image": to_tensor(sample.image), "instances": instances}


def fit_boxes_to_masks(instances: Instances) -> Instances:
    """Return the instances with non-empty masks, each with the bounding box of its mask."""
    masks = instances.gt_masks.tensor.numpy()
    rectangles = [cv2.boundingRect(mask.view(np.uint8)) for mask in masks]
    boxes = torch.tensor(rectangles, dtype=torch.float32).view(-1, 4)
    instances.gt_boxes = Boxes(BoxMode.convert(boxes, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS))
    return instances[instances.gt_boxes.nonempty()]


def get_corners(annotation: Record) -> Sequence[float]:
    """Return an annotation's box as (x1, y1, x2, y2)."""
    return BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)


def read_record_image(record: Record) -> np.ndarray:
    """Read a record's image, or its cached ``copy`` if it has one."""
    path = record.get("copy") or record["file_name"]
    return read_image(path, (record["height"], record["width"]))


def _get_metadata(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "annotations"}


def to_tensor(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)
