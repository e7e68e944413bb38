"""One training set from several sources, each of which labels only some of the classes.

Besides Detectron2's keys, a record of a mixture has:

- ``labelled``: the classes that it labels exhaustively, except within annotations that have
  ``iscrowd``.
- ``sem_seg_classes``, beside a label map: the mixture's class for each of the map's values.
- ``weight``: how often it is sampled in an epoch.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress

import cv2
import numpy as np
import torch
from detectron2.data.samplers import RepeatFactorTrainingSampler
from pycocotools import mask as rle

from ..labels.label_maps import read_label_map
from ..labels.records import Record, convert_instance
from ..media.duplicates import has_near_duplicate
from .catalog import class_names, load_dataset, register_records

logger = logging.getLogger(__name__)

_MIN_COMPONENT_AREA = 30  # pixels. A smaller component of a label map is annotation noise.
_MIN_AREA_RATIO = 0.1  # to the class's largest component. A smaller one may be an occluded limb.


@dataclass(frozen=True)
class Source:
    """A registered data set, and how its labels map to the classes of a mixture.

    Attributes:
        class_mapping: maps the source's class names to the mixture's, where they differ.
            Objects of a class that the mixture lacks are background.
        ambiguous_classes: maps a class of the source to the mixture's class for which its objects
            are neither positives nor background.
        min_solidities: for a label map, the classes whose connected components are objects, each
            with the minimum fraction of its convex hull that a component must fill. A less compact
            one may be several animals, so it is ignored.
        crowd_thresholds: for a class, the object count from which an image is usually not labelled
            exhaustively. The rest of such an image is ignored for that class.
        absent_classes: classes of the mixture that occur in none of the source's images.
        is_independent: it cannot contain copies of held-out images, so the search for them is
            skipped. Frames of mostly open water would be mistaken for copies.
    """

    name: str
    weight: float = 1.0
    class_mapping: Mapping[str, str] = field(default_factory=dict)
    ambiguous_classes: Mapping[str, str] = field(default_factory=dict)
    min_solidities: Mapping[str, float] = field(default_factory=dict)
    crowd_thresholds: Mapping[str, int] = field(default_factory=dict)
    absent_classes: Sequence[str] = ()
    is_independent: bool = False


def register_mixture(
    name: str,
    sources: Sequence[Source],
    classes: Sequence[str],
    other_classes: Sequence[str] = (),
    held_out: Sequence[str] = (),
) -> None:
    """Register the images of ``sources`` as the data set ``name``. They are read on first use.

    Args:
        classes: of the objects.
        other_classes: that only label maps have. They are numbered after ``classes``.
        held_out: data sets to be scored on. Near-duplicates of their images are excluded.
    """

    @cache
    def load_records() -> list[Record]:
        held_out_paths = [
            record["file_name"] for dataset in held_out for record in load_dataset(dataset)
        ]
        mixture = []
        for source in sources:
            records = list(_read_source(source, classes, other_classes))
            if held_out and not source.is_independent:
                paths = [record["file_name"] for record in records]
                is_copy = has_near_duplicate(paths, held_out_paths)
                logger.info("Excluded %d near-duplicates from %s", is_copy.sum(), source.name)
                records = list(compress(records, ~is_copy))
            mixture += records
        return mixture

    register_records(name, load_records, validation=False, thing_classes=list(classes))


def weighted_sampler(dataset: Sequence[Record]) -> RepeatFactorTrainingSampler:
    return RepeatFactorTrainingSampler(torch.tensor([record["weight"] for record in dataset]))


def _read_source(
    source: Source, classes: Sequence[str], other_classes: Sequence[str]
) -> Iterator[Record]:
    all_classes = [*classes, *other_classes]
    names = [source.class_mapping.get(name, name) for name in class_names(source.name)]
    for record in load_dataset(source.name):
        if "annotations" in record:
            annotations = list(_relabel_objects(record, names, source.ambiguous_classes, classes))
            labelled = set(names) & set(classes)
        else:
            record = {**record, "sem_seg_classes": [all_classes.index(name) for name in names]}
            label_map, annotations = read_mixed_label_map(record), []
            for name, solidity in source.min_solidities.items():
                annotations += _extract_objects(
                    label_map, all_classes.index(name), solidity, record
                )
            labelled = set(source.min_solidities)
        counts = Counter(all_classes[annotation["category_id"]] for annotation in annotations)
        labelled -= {
            name for name, count in source.crowd_thresholds.items() if counts[name] >= count
        }
        yield {
            **record,
            "annotations": annotations,
            "labelled": sorted(map(all_classes.index, {*labelled, *source.absent_classes})),
            "weight": source.weight,
        }


def _relabel_objects(
    record: Record, names: Sequence[str], ambiguous: Mapping[str, str], classes: Sequence[str]
) -> Iterator[Record]:
    for annotation in record["annotations"]:
        name = names[annotation["category_id"]]
        if name in ambiguous:
            yield {**annotation, "category_id": classes.index(ambiguous[name]), "iscrowd": 1}
        elif name in classes:
            yield {**annotation, "category_id": classes.index(name)}


def read_mixed_label_map(record: Record) -> np.ndarray:
    """Return a record's label map, in the mixture's classes."""
    table = np.arange(256, dtype=np.uint8)
    table[: len(record["sem_seg_classes"])] = record["sem_seg_classes"]
    return cv2.LUT(read_label_map(record), table)


def _extract_objects(
    label_map: np.ndarray, label: int, min_solidity: float, record: Record
) -> Iterator[Record]:
    """Yield an annotation for each connected component of ``label``."""
    if not (mask := label_map == label).any():
        return
    count, components, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    for index in (index for index in range(1, count) if areas[index] >= _MIN_COMPONENT_AREA):
        x, y, width, height, area = stats[index]
        window = np.s_[y : y + height, x : x + width]
        component = np.zeros(mask.shape, np.uint8, order="F")
        component[window] = pixels = (components[window] == index).view(np.uint8)
        is_compact = area >= min_solidity * cv2.contourArea(cv2.convexHull(cv2.findNonZero(pixels)))
        # Where solidity is uninformative, as for divers, area distinguishes objects from fragments.
        is_object = is_compact if min_solidity else area >= _MIN_AREA_RATIO * areas[1:].max()
        annotation = {"segmentation": rle.encode(component), "iscrowd": not is_object}
        yield convert_instance(label, annotation, record)
