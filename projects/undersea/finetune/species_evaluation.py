"""Evaluate species classification: the accuracy on crops, and the rate of rejection."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..engine import Predictor
from ..engine.output_directory import RunDirectory, Scores
from ..errors import InputError
from ..geometry import Box, get_box_length
from ..inference import ModelOptions
from ..labels import LabelledData
from ..labels.class_names import match_classes
from ..labels.contact_sheets import CROPS_PER_SHEET, write_crop_sheet
from ..labels.records import Record
from ..media.images import read_image
from ..media.transforms import CROP_MARGIN, crop_square
from ..progress import ProgressBar
from .evaluation_report import SPECIES_FALLBACK_NAMES, write_species_tables

_DETECTION_SIZE = 160  # short side in pixels at which the fish in an example is detected
_MIN_SCORE = 0.1
_MIN_RELATIVE_LENGTH = 0.2  # of the image's long side. A shorter fish is not its subject.


class SpeciesPrediction(NamedTuple):
    """The predicted species of one crop.

    Attributes:
        label: in the data's N classes; N if rejected, and N + 1 for a species that the data lacks.
    """

    record: Record
    crop: np.ndarray
    label: int


def evaluate_species(
    data: LabelledData,
    split: str,
    options: ModelOptions,
    species: Sequence[str],
    output_directory: Path,
) -> Scores:
    """Evaluate a model that classifies ``species``. It should reject crops of any others."""
    known_labels = {label for label in match_classes(species, data.classes) if label is not None}
    if not species:
        raise InputError(
            f"{options.weights or 'the bundled model'} names no species, but {data.source} labels "
            "crops of them: make such a model with `undersea train`"
        )
    return write_species_scores(
        data, split, predict_species(data, split, options), known_labels, output_directory
    )


def predict_species(
    data: LabelledData, split: str, options: ModelOptions
) -> list[SpeciesPrediction]:
    predictor, records, rejected_label = (
        load_crop_predictor(options),
        data.splits[split],
        len(data.classes),
    )
    labels = [
        rejected_label
        if label == predictor.fish_label
        else rejected_label + 1
        if data_label is None
        else data_label
        for label, data_label in enumerate(
            match_classes(predictor.metadata.thing_classes, data.classes)
        )
    ]
    crops = list(iterate_fish_crops(predictor, records))
    predicted_labels = (labels[label] for label in predictor.classify_crops(crops))
    return list(map(SpeciesPrediction, records, crops, predicted_labels))


def write_species_scores(
    data: LabelledData,
    split: str,
    predictions: Sequence[SpeciesPrediction],
    known_labels: Collection[int],
    output_directory: Path,
    unknown_rejection_rate: float = math.nan,
) -> Scores:
    """Print and save the scores. Rejecting a crop of one of ``known_labels`` is an error."""
    class_count, (fish_label,) = len(data.classes), match_classes(["fish"], data.classes)
    predictions = [
        prediction._replace(label=class_count) if prediction.label == fish_label else prediction
        for prediction in predictions
    ]
    confusion = np.zeros((class_count, class_count + 2), np.int64)
    for record, _, label in predictions:
        confusion[record["label"], label] += 1
    is_known = np.isin(range(class_count), [label for label in known_labels if label != fish_label])
    totals, rejected = confusion.sum(1), confusion[:, class_count]
    correct = np.where(is_known, confusion.diagonal(), rejected)
    with np.errstate(invalid="ignore"):
        fractions = {
            "accuracy": correct[is_known].sum() / totals[is_known].sum(),
            "unnamed": rejected[is_known].sum() / totals[is_known].sum(),
            "strangers_unnamed": rejected[~is_known].sum() / totals[~is_known].sum(),
            **{
                f"accuracy-{name}": value
                for name, value in zip(data.classes, correct / totals, strict=True)
            },
        }
    if math.isnan(fractions["strangers_unnamed"]):
        fractions["strangers_unnamed"] = unknown_rejection_rate
    scores = {
        "classification": {name: 100 * float(fraction) for name, fraction in fractions.items()}
    }

    print(f"\nOn {len(predictions)} crops of {split}:\n")
    print(write_species_tables(data, split, scores, confusion, output_directory))
    names = [*data.classes, *SPECIES_FALLBACK_NAMES]
    samples = [
        predictions[index] for index in np.random.default_rng(0).permutation(len(predictions))
    ]
    samples.sort(key=lambda sample: sample.label == sample.record["label"])  # errors first
    captioned_crops = [
        (crop, [names[record["label"]], f"named {names[label]}"])
        for record, crop, label in samples[:CROPS_PER_SHEET]
    ]
    write_crop_sheet(captioned_crops, output_directory / "predictions.jpg")
    RunDirectory(output_directory).save_scores(scores)
    print(f"\nThe scores, the confusion matrix and sample predictions are in {output_directory}")
    return scores


def load_crop_predictor(options: ModelOptions) -> Predictor:
    """Load a predictor that locates the fish in an example image."""
    predictor = Predictor(
        options.weights,
        options.config,
        min_size=_DETECTION_SIZE,
        max_size=3 * _DETECTION_SIZE,
        score_threshold=_MIN_SCORE,
        device=options.device,
        precision=options.precision,
    )
    if hasattr(predictor.model, "roi_heads"):
        predictor.model.roi_heads.mask_on = False  # type: ignore[union-attr]
    return predictor


def iterate_fish_crops(predictor: Predictor, records: Sequence[Record]) -> Iterator[np.ndarray]:
    """Yield a square crop around the fish in each record.

    Users crop with varying margins, which would otherwise become a feature of the species.
    """
    for record in ProgressBar(records, "Examining crops", leave=False, disable=None):
        image = read_image(record["file_name"])
        yield (
            image
            if record.get("is_framed")
            else crop_square(image, _find_subject_box(predictor, image))
        )


def _find_subject_box(predictor: Predictor, image: np.ndarray) -> Box:
    """Return the box of the most prominent fish, or else one whose crop is the whole image."""
    instances = predictor.predict_compact([image])[0]["instances"]
    instances = instances[instances.pred_classes == predictor.fish_label]
    candidates = [
        (score * get_box_length(box), box)
        for score, box in zip(
            instances.scores.tolist(), instances.pred_boxes.tensor.tolist(), strict=True
        )
        if get_box_length(box) >= _MIN_RELATIVE_LENGTH * max(image.shape)
    ]
    x, y = np.divide(image.shape[1::-1], 2)
    image_box = x - x / CROP_MARGIN, y - y / CROP_MARGIN, x + x / CROP_MARGIN, y + y / CROP_MARGIN
    return max(candidates)[1] if candidates else image_box
