"""Oversampling rare classes, by repeating their images and by pasting their objects."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.structures import Instances

from ..labels.records import Record
from .mappers import InstanceMapper, fit_boxes_to_masks


def repeat_factor_sampler(
    dataset: Sequence[Record], threshold: float
) -> RepeatFactorTrainingSampler:
    """Return LVIS's sampler, which repeats classes whose image frequency is below ``threshold``."""
    records = [
        {"annotations": [{"category_id": label} for label in record["pixels"]]}
        if "pixels" in record
        else record
        for record in dataset
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(records, threshold)
    return RepeatFactorTrainingSampler(factors)


class CopyPaste:
    """With ``probability``, pastes an object from another image, favouring rare classes.

    Args:
        mapper: for the image.
        source_mapper: for the image that the object comes from.
        dataset: where the objects come from.
    """

    def __init__(
        self,
        mapper: InstanceMapper,
        source_mapper: InstanceMapper,
        dataset: Sequence[Record],
        probability: float,
    ) -> None:
        self.mapper = mapper
        self.source_mapper = source_mapper
        self.probability = probability
        by_class = defaultdict(list)
        for record in dataset:
            for annotation in record["annotations"]:
                by_class[annotation["category_id"]].append({**record, "annotations": [annotation]})
        self.sources = list(by_class.values())
        weights = np.array([len(sources) for sources in self.sources]) ** -0.5
        self.class_probabilities = weights / weights.sum()

    def __call__(self, record: Record) -> Record:
        sample = self.mapper(record)
        if np.random.rand() < self.probability:
            sources = self.sources[np.random.choice(len(self.sources), p=self.class_probabilities)]
            source = self.source_mapper(sources[np.random.randint(len(sources))])
            if len(source["instances"]):
                _paste_object(source, sample)
        return sample


def _paste_object(source: Record, sample: Record) -> None:
    """Paste the only object of ``source`` at a random position in ``sample``, as the foreground."""
    image, existing, pasted = sample["image"], sample["instances"], source["instances"]
    x1, y1, x2, y2 = pasted.gt_boxes.tensor[0].int().tolist()
    height, width = min(y2 - y1, image.shape[1]), min(x2 - x1, image.shape[2])
    top, left = np.random.randint([image.shape[1] - height + 1, image.shape[2] - width + 1])
    source_area = ..., slice(y1, y1 + height), slice(x1, x1 + width)
    target_area = ..., slice(top, top + height), slice(left, left + width)

    mask = torch.zeros(1, *image.shape[1:], dtype=torch.bool)
    mask[target_area] = pasted.gt_masks.tensor[source_area]
    source_pixels = source["image"][source_area]
    image[target_area] = torch.where(mask[target_area], source_pixels, image[target_area])

    full_masks = existing.gt_masks.tensor
    visible_masks = full_masks & ~mask
    keep = visible_masks.count_nonzero((1, 2)) > 0.2 * full_masks.count_nonzero((1, 2))
    instances = Instances(
        existing.image_size,
        gt_classes=torch.cat([existing.gt_classes[keep], pasted.gt_classes]),
        gt_masks=type(existing.gt_masks)(torch.cat([visible_masks[keep], mask])),
    )
    sample["instances"] = fit_boxes_to_masks(instances)
