"""A run's settings, with defaults that depend on the data, the model and the device."""

import json
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..errors import InputError
from ..fileio.atomic_write import write_text_atomically
from ..fileio.private_state import PRIVATE_RECORD_KEY, load_private_record, save_private_record
from ..inference import ModelOptions
from ..labels import LabelledData
from ..serialization import from_stored, stored_as, to_stored
from .initial_model import InitialModel

# Keyword arguments of `fine_tune`, which are also the serialized names of their settings.
SCHEDULE_OPTIONS = ("epochs", "size", "batch_size", "rate")  # not applicable to species
USER_OPTIONS = ("start", "config", "task", "seed", *SCHEDULE_OPTIONS)

_PATH_NAMES = "data", "start", "config"
_MAX_CPU_SIZE = 512  # pixels
_CROP_FRACTION_RANGE = 0.5, 0.8
_MIN_OBJECT_COUNT = 5  # for a class to affect the crop size
_SMALL_OBJECT_LENGTH = 48  # pixels, below which upscaling improves recall


@dataclass(frozen=True)
class RunSettings:
    """The content of ``undersea.json``, from which ``--resume`` restores a run on any machine.

    Attributes:
        initial_weights, config: see :func:`load_initial_model`.
        short_side: of the model's input, in pixels.
        class_names: in label order.
        validation_checksums: by image name.
        has_generated_split: whether the run selected the validation images itself.
        task: if the user specified one: see :func:`read_training_data`.
        classifier_rate_factor: multiplies the learning rate of the class layers, most of which
            are reinitialized.
    """

    data_path: str = stored_as("data")
    initial_weights: str | None = stored_as("start")
    config: str | None = stored_as("config")
    seed: int = stored_as("seed")
    epoch_count: int = stored_as("epochs")
    step_count: int = stored_as("steps")
    short_side: int = stored_as("size")
    batch_size: int = stored_as("batch_size")
    learning_rate: float = stored_as("rate")
    optimizer: str = stored_as("optimizer")
    class_names: list[str] = stored_as("classes")
    validation_checksums: dict[str, str] = stored_as("validation")
    has_generated_split: bool = stored_as("set_aside")
    task: str | None = stored_as("task", default=None)
    classifier_rate_factor: float = stored_as("class_rate", default=1.0)

    @classmethod
    def for_species(cls, data: LabelledData, options: ModelOptions) -> Self:
        """Return the settings of a species run, which has no training schedule."""
        return cls(
            data_path=str(data.source),
            initial_weights=str(options.weights) if options.weights else None,
            config=str(options.config) if options.config else None,
            seed=0,
            epoch_count=0,
            step_count=0,
            short_side=0,
            batch_size=0,
            learning_rate=0,
            optimizer="kernel ridge regression",
            class_names=data.classes,
            validation_checksums=_get_validation_checksums(data),
            has_generated_split=False,
            task="species",
        )

    def save(self, path: Path) -> None:
        """Write the settings. Absolute paths go to a private record, and only their names here."""
        stored = to_stored(self)
        paths = {name: stored[name] for name in _PATH_NAMES if Path(stored[name] or "").anchor}
        stored |= {name: Path(value).name for name, value in paths.items()}
        with write_text_atomically(path) as file:
            json.dump(stored | {PRIVATE_RECORD_KEY: save_private_record(paths)}, file, indent=2)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = dict(json.loads(path.read_bytes()))
            paths = load_private_record(stored.pop(PRIVATE_RECORD_KEY, None))
            return from_stored(cls, stored | paths)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error


def resolve_settings(
    data: LabelledData,
    initial_model: InitialModel,
    device: torch.device,
    options: dict[str, Any],
    has_generated_split: bool,
) -> RunSettings:
    """Return the settings for the user's ``options``, with defaults for the missing ones."""
    batch_size = options.get("batch_size") or _choose_batch_size(data, initial_model, device)
    epoch_count = options.get("epochs") or _choose_epoch_count(data, device)
    return RunSettings(
        data_path=str(data.source),
        initial_weights=options.get("start"),
        config=options.get("config"),
        seed=options.get("seed", 0),
        epoch_count=epoch_count,
        step_count=math.ceil(epoch_count * len(data.splits["train"]) / batch_size),
        short_side=options.get("size") or _choose_short_side(data, initial_model, device),
        batch_size=batch_size,
        learning_rate=options.get("rate") or _choose_learning_rate(initial_model, batch_size),
        optimizer="AdamW" if initial_model.trains_pretrained_backbone else "Muon",
        class_names=data.classes,
        validation_checksums=_get_validation_checksums(data),
        has_generated_split=has_generated_split,
        task=options.get("task"),
        classifier_rate_factor=5.0,
    )


def _get_validation_checksums(data: LabelledData) -> dict[str, str]:
    records = data.splits.get("val", ())
    return {data.get_relative_name(record["file_name"]): record["checksum"] for record in records}


def compute_crop_fraction(data: LabelledData) -> float:
    """Return a crop's side as a fraction of the input size. Small objects need little context."""
    class_lengths = _get_object_lengths(data).values()
    max_length = max(
        (
            np.quantile(lengths, 0.75)
            for lengths in class_lengths
            if len(lengths) >= _MIN_OBJECT_COUNT
        ),
        default=1,
    )
    return float(np.clip(2 * max_length, *_CROP_FRACTION_RANGE))


def _get_object_lengths(data: LabelledData) -> dict[int, list[float]]:
    """Return, by label, each box's long side as a fraction of its image's short side."""
    lengths = defaultdict(list)
    for record in data.splits["train"]:
        side = min(record["height"], record["width"])
        for annotation in record["annotations"]:
            lengths[annotation["category_id"]].append(max(*annotation["bbox"][2:], 1) / side)
    return lengths


def _choose_short_side(
    data: LabelledData, initial_model: InitialModel, device: torch.device
) -> int:
    """Return the model's input size, reduced if it is too slow on a CPU or upscales needlessly."""
    model_size, records = initial_model.cfg.dataloader.test.mapper.min_size, data.splits["train"]
    if initial_model.is_semantic:
        return model_size  # must match the window size
    median_size = statistics.median(min(record["height"], record["width"]) for record in records)
    required_size = _SMALL_OBJECT_LENGTH / np.quantile(
        np.hstack([*_get_object_lengths(data).values()]), 0.25
    )
    useful_size = 32 * math.ceil(max(median_size, required_size) / 32)
    return min(model_size, useful_size, _MAX_CPU_SIZE if device.type == "cpu" else model_size)


def _choose_batch_size(
    data: LabelledData, initial_model: InitialModel, device: torch.device
) -> int:
    if initial_model.trains_pretrained_backbone:
        return 2  # per GPU, as in the published recipes
    if device.type != "cpu":
        return 8
    return 4 if data.is_semantic or len(data.splits["train"]) >= 1000 else 2


def _choose_epoch_count(data: LabelledData, device: torch.device) -> int:
    """Return an epoch count such that the step count grows with the square root of the data."""
    factor = (
        90 if data.is_semantic else 45 / compute_crop_fraction(data)
    )  # small crops need more steps
    return math.ceil((1 if device.type == "cpu" else 8) * factor / len(data.splits["train"]) ** 0.5)


def _choose_learning_rate(initial_model: InitialModel, batch_size: int) -> float:
    scale = math.sqrt(batch_size / 2)
    return 1e-4 * scale if initial_model.trains_pretrained_backbone else min(1e-3 * scale, 2e-3)
