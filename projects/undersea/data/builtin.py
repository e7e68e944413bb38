"""Register the data sets of the papers and the bundled model, under ``$DETECTRON2_DATASETS``."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..labels.formats import suim, yolo
from ..labels.formats.coco import read_coco
from ..labels.label_maps import IGNORE
from ..labels.records import Record
from .catalog import LazyMetadata, load_coco, update_metadata
from .suim_cache import convert_suim_records


@dataclass(frozen=True)
class PublishedDataset:
    url: str
    directories: tuple[str, ...]  # in order of preference

    def locate(self, labels: str) -> Path:
        """Return the data set's directory, which contains the path ``labels``."""
        root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()
        for directory in self.directories:
            if (root / directory / labels).exists():
                return root / directory
        raise FileNotFoundError(
            f"{root / self.directories[0] / labels} is missing: download the data set from "
            f"{self.url} and unpack it there, or set DETECTRON2_DATASETS (now {root})"
        )


UIIS = PublishedDataset(
    "https://huggingface.co/datasets/LiamLian0727/UIIS", ("UIIS/UDW", "UDW", "UIIS")
)
USIS10K = PublishedDataset("https://huggingface.co/datasets/LiamLian0727/USIS10K", ("USIS10K",))
UIIS10K = PublishedDataset("https://huggingface.co/datasets/LiamLian0727/UIIS10K", ("UIIS10K",))
SUIM = PublishedDataset("https://github.com/xahidbuffon/SUIM", ("SUIM",))
DEEPFISH = PublishedDataset("https://github.com/facingfrost/deepfish-detection", ("DeepFish",))
OZFISH = PublishedDataset("https://github.com/hzope6/cs231n-fish-detection", ("OzFish",))
KELP = PublishedDataset("https://github.com/facingfrost/deepfish-detection", ("Kelp",))
RIVER_HERRING = PublishedDataset(
    "https://github.com/rvincent99/MIT-River-Herring", ("RiverHerring",)
)
AQUARIUM = PublishedDataset("https://public.roboflow.com/object-detection/aquarium", ("Aquarium",))

UIIS_CLASSES = [
    "fish",
    "reefs",
    "aquatic plants",
    "wrecks/ruins",
    "human divers",
    "robots",
    "sea-floor",
]
_USIS10K_CLASSES = [UIIS_CLASSES[label] for label in (3, 0, 1, 2, 4, 5, 6)]

_DEEPFISH_CALIBRATION_HABITATS = "7434", "9870"
_OZFISH_CALIBRATION_PERIOD = 12  # one in 12 deployments
_SUIM_TRIAL_PERIOD = 10

Loader = Callable[[str], list[Record]]  # takes the name under which it stores metadata


def register_published_datasets() -> None:
    for split in ("train", "val"):  # UIIS's val is its test set
        _register_dataset(
            f"uiis_{split}",
            partial(_load_masks, UIIS, f"annotations/{split}.json", split),
            published_classes=UIIS_CLASSES,
        )
    for split in ("train", "val", "test"):
        for prefix, task in (("usis10k", "multi_class"), ("usis10k_foreground", "foreground")):
            labels = f"{task}_annotations/{task}_{split}_annotations.json"
            load = partial(_load_masks, USIS10K, labels, split)
            classes = _USIS10K_CLASSES if task == "multi_class" else ["foreground"]
            _register_dataset(f"{prefix}_{split}", load, split == "val", published_classes=classes)
    for split in ("train", "test"):
        load = partial(_load_masks, UIIS10K, f"annotations/multiclass_{split}.json", "img")
        _register_dataset(f"uiis10k_{split}", load)
    for split, load_suim in (
        ("train", partial(_load_suim, "train_val")),
        ("test", partial(_load_suim, "TEST")),
        # SUIM has no validation split, so recipes are selected on every tenth training image.
        ("trial_train", partial(_load_suim_trial, is_val=False)),
        ("trial_val", partial(_load_suim_trial, is_val=True)),
    ):
        DatasetCatalog.register(f"suim_{split}", load_suim)
        MetadataCatalog.get(f"suim_{split}").set(
            evaluator_type="sem_seg",
            validation=False,
            stuff_classes=suim.CLASSES,
            ignore_label=IGNORE,
        )
    _register_dataset("aquarium_train", partial(_load_aquarium, "train"))
    _register_dataset("aquarium_val", partial(_load_aquarium, "valid"), validation=True)
    _register_dataset("kelp_train", partial(_load_boxes, KELP, "train"))
    _register_dataset("river_herring_train", partial(_load_boxes, RIVER_HERRING, "train"))
    # Scores are calibrated on a subset of the training split, so `val` is used only for reporting.
    for prefix, dataset, is_calibration in (
        ("deepfish", DEEPFISH, _is_deepfish_calibration),
        ("ozfish", OZFISH, _is_ozfish_calibration),
    ):
        _register_dataset(f"{prefix}_val", partial(_load_boxes, dataset, "val"), validation=True)
        _register_dataset(f"{prefix}_train", load_train := partial(_load_boxes, dataset, "train"))
        for split, expected in (("fit", False), ("calibration", True)):
            load = partial(_load_subset, load_train, is_calibration, expected)
            _register_dataset(f"{prefix}_{split}", load)


def _register_dataset(name: str, load: Loader, validation: bool = False, **metadata: Any) -> None:
    DatasetCatalog.register(name, partial(load, name))
    MetadataCatalog[name] = LazyMetadata(
        name=name, evaluator_type="coco", validation=validation, **metadata
    )


def _load_masks(dataset: PublishedDataset, labels: str, images: str, name: str) -> list[Record]:
    directory = dataset.locate(labels)
    return load_coco(name, directory / labels, directory / images)


def _load_boxes(dataset: PublishedDataset, split: str, name: str) -> list[Record]:
    directory = dataset.locate(f"{split}.json")
    records, categories = read_coco(directory / f"{split}.json", directory / split, boxes_only=True)
    update_metadata(name, thing_classes=list(categories.values()))
    return records


def _load_aquarium(split: str, name: str) -> list[Record]:
    records, classes = yolo.read_split_boxes(
        AQUARIUM.locate(f"{split}/labels") / "data.yaml", split
    )
    update_metadata(name, thing_classes=classes)
    return records


def _load_suim(split: str) -> list[Record]:
    return convert_suim_records(suim.read_suim(SUIM.locate(f"{split}/masks") / split))


def _load_suim_trial(is_val: bool) -> list[Record]:
    records = enumerate(_load_suim("train_val"))
    return [record for index, record in records if (index % _SUIM_TRIAL_PERIOD == 0) == is_val]


def _load_subset(
    load: Loader, predicate: Callable[[str], bool], expected: bool, name: str
) -> list[Record]:
    """Return the records for whose file name ``predicate`` returns ``expected``."""
    records = load(name)
    return [record for record in records if predicate(Path(record["file_name"]).name) == expected]


def _is_deepfish_calibration(file_name: str) -> bool:
    return file_name.startswith(_DEEPFISH_CALIBRATION_HABITATS)


def _is_ozfish_calibration(file_name: str) -> bool:
    deployment = file_name.partition("_")[0]
    return zlib.crc32(deployment.encode()) % _OZFISH_CALIBRATION_PERIOD == 0
