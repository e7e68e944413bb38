"""Evaluate a model on labelled data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from ..checkpoint import BUNDLED, locate_weights, read_weights
from ..data.mappers import read_record_image
from ..engine import InstanceEvaluator, Predictor, SemanticEvaluator
from ..engine.environment import preserve_random_state
from ..engine.evaluation import run_evaluator
from ..engine.output_directory import RunDirectory, Scores
from ..errors import InputError
from ..fileio.directories import select_output_directory
from ..geometry import Box, LocalMask, Window
from ..inference import Detection, ImageInference, ModelOptions, Prediction
from ..inference.backends.torch_backend import TorchDetector, to_prediction
from ..inference.class_maps import ClassMapBuilder
from ..inference.detector import DEFAULT_THRESHOLD, MIN_STORED_SCORE
from ..inference.tiling import Tile
from ..labels import LabelledData, LabelType, convert_to_semantic, summarize_labels
from ..labels.check_report import require_valid_splits, write_problems
from ..labels.contact_sheets import (
    IMAGES_PER_SHEET,
    draw_label_panel,
    draw_prediction_panel,
    iterate_masks,
    select_samples,
    write_contact_sheet,
)
from ..labels.records import Record, xywh_to_xyxy
from ..labels.training_hashes import exclude_training_images
from ..model_zoo.metadata import ModelInfo
from ..progress import ProgressBar
from ..survey.training_data import read_training_data
from .config_builder import register_split
from .count_metrics import CountMetrics
from .evaluation_report import compute_count_scores, write_instance_tables, write_semantic_tables
from .species_evaluation import evaluate_species
from .validation_split import find_run_settings, restore_validation_split

_MIN_SCORE = 0.05  # for AP, as in training and in the papers


@preserve_random_state()
def evaluate(
    source: str | Path,
    output: str | Path | None = None,
    *,
    split: str | None = None,
    task: str | None = None,
    skip_problems: bool = False,
    threshold: float = DEFAULT_THRESHOLD,
    **model_options: Any,
) -> Scores:
    """Score a model on the labels in ``source``, whose classes are matched to its own by name.

    Args:
        output: a new or empty directory; by default the next unused output/evaluate.
        split: by default val, or else test, or else all images. Unless this is train,
            the images that the model was trained on, and copies of them, are excluded.
        task: see :func:`read_training_data`.
        threshold: at which counts are compared.
        model_options: see :class:`ModelOptions`.
    """
    options = ModelOptions(**model_options)
    output_directory = select_output_directory(output, "output/evaluate")
    if not 0 <= threshold <= 1:
        raise InputError(f"threshold must be from 0 to 1, but is {threshold}")
    info = read_weights(options.weights or BUNDLED).info
    species = info.species_names if info else []
    data = read_training_data(source, task, requires_review=True, prefer_species=bool(species))
    if settings := find_run_settings(locate_weights(options.weights)):
        restore_validation_split(data, settings)
    print(summarize_labels(data))
    selected_split = split or next(
        (name for name in ("val", "test") if name in data.discovered_splits), "train"
    )
    if not skip_problems:
        require_valid_splits(data, [selected_split])
    if selected_split not in data.splits:
        raise InputError(f"{data.source} has no usable image in {selected_split}")
    _filter_training_images(data, selected_split, info, keep=split == "train")
    if data.label_type == LabelType.CROPS:
        scores = evaluate_species(data, selected_split, options, species, output_directory)
    else:
        scores = write_evaluation(data, selected_split, options, output_directory, threshold)
    write_problems(data, output_directory)
    return scores


def _filter_training_images(
    data: LabelledData, split: str, info: ModelInfo | None, keep: bool
) -> None:
    """Remove the model's training images from ``split``, unless ``keep`` or none would remain."""
    records = data.splits[split]
    held_out = exclude_training_images(records, info) if info else records
    if count := len(records) - len(held_out):
        if held_out and not keep:
            data.splits[split] = held_out
        outcome = "its scores will be too high" if keep or not held_out else "those are left out"
        print(
            f"\nThe model was trained on {count} of the {len(records)} images, or on copies of "
            f"them, so {outcome}."
        )
    elif split == "train" and not (info and (info.training_image_hashes or info.perceptual_hashes)):
        print("\nIf the model was trained on these images, its scores will be too high.")


def write_evaluation(
    data: LabelledData,
    split: str,
    options: ModelOptions,
    output_directory: Path,
    threshold: float = DEFAULT_THRESHOLD,
) -> Scores:
    """Print a model's scores, and write them with tables and images to ``output_directory``."""
    detector = TorchDetector(options)
    predictor, info = detector.predictor, detector.info
    predictor.set_score_threshold(min(threshold, _MIN_SCORE))
    if data.is_semantic and not info.has_class_map:
        raise InputError(
            f"{options.weights} predicts instances, but {data.source} labels {data.label_type}"
        )
    if not (data.is_semantic or info.object_classes):
        convert_to_semantic(data)
    dataset, metadata = register_split(data, split), predictor.metadata
    evaluator = (SemanticEvaluator if data.is_semantic else InstanceEvaluator)(dataset)
    evaluator.set_model_classes(
        metadata.stuff_classes if data.is_semantic else metadata.thing_classes
    )
    for label in info.species:  # a species that the data lacks is scored as fish
        if label < len(evaluator.labels) and evaluator.labels[label] is None:
            evaluator.labels[label] = evaluator.labels[info.get_parent_label(label)]
    count_evaluator = _CountEvaluator(data, split, detector, evaluator.labels, threshold)

    loader = build_detection_test_loader(data.splits[split], mapper=predictor.mapper)
    batches = ProgressBar(loader, "Scoring", leave=False, disable=None)
    assigners = [_SpeciesAssigner(predictor)] if info.species and not data.is_semantic else []
    evaluators = DatasetEvaluators([count_evaluator, *assigners, evaluator])
    scores = run_evaluator(predictor.model, batches, evaluators, predictor.precision)
    print(f"\nOn the {len(loader)} images of {split}:\n")
    if isinstance(evaluator, SemanticEvaluator):
        print(write_semantic_tables(data, split, scores, evaluator.confusion, output_directory))
    else:
        if count_evaluator.metrics.samples:
            scores["counting"] = compute_count_scores(data, count_evaluator.metrics)
        print(write_instance_tables(data, split, scores, count_evaluator.metrics, output_directory))
        evaluator.save(evaluator.detections, output_directory / "predictions.json")
    write_contact_sheet(count_evaluator.panels, output_directory / "predictions.jpg")
    RunDirectory(output_directory).save_scores(scores)
    print(f"\nThe scores, the confusion matrix and sample predictions are in {output_directory}")
    return scores


class _SpeciesAssigner(DatasetEvaluator):
    """Assigns species to the fish in a model's outputs, for the subsequent evaluators."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for model_input, output in zip(inputs, outputs, strict=True):
            self.predictor.assign_species(output["instances"], read_record_image(model_input))


class _CachedDetector:
    """Returns a given ``prediction`` for the whole image, and runs ``detector`` on its tiles."""

    def __init__(
        self, detector: TorchDetector, prediction: Prediction, shape: tuple[int, ...]
    ) -> None:
        self.detector, self.prediction, self.shape = detector, prediction, shape
        self.info, self.workers, self.name_species = detector.info, 1, detector.name_species

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        return self.prediction if image.shape[:2] == self.shape else self.detector(image, min_score)


class _CountEvaluator(DatasetEvaluator):
    """Accumulates count metrics with a survey's inference, and draws sample predictions."""

    def __init__(
        self,
        data: LabelledData,
        split: str,
        detector: TorchDetector,
        labels: list[int | None],
        threshold: float,
    ) -> None:
        self.data, self.detector, self.model, self.labels = data, detector, detector.info, labels
        self.records = {record["file_name"]: record for record in data.splits[split]}
        samples = select_samples(data, data.splits[split], IMAGES_PER_SHEET // 2)
        self.sample_paths = {record["file_name"] for record in samples}
        cover_labels = {
            label
            for model_label, label in enumerate(labels)
            if not self.model.is_counted(model_label)
        }
        counted_labels = [label for label in range(len(data.classes)) if label not in cover_labels]
        self.metrics = CountMetrics(len(data.classes), threshold, counted_labels)
        self.panels: list[np.ndarray] = []

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for model_input, output in zip(inputs, outputs, strict=True):
            record = self.records[model_input["file_name"]]
            is_sample = record["file_name"] in self.sample_paths
            if self.data.is_semantic and not is_sample:
                continue
            detections = list(self._iterate_detections(output, record))
            if not self.data.is_semantic:
                self._update_metrics(record, detections)
                detections = [
                    detection
                    for detection in detections
                    if detection.score >= self.metrics.threshold
                ]
            if is_sample:
                image = read_record_image(record)
                self.panels.append(draw_label_panel(image, record, self.data, "labelled"))
                self.panels.append(draw_prediction_panel(image, detections, self.data))

    def _iterate_detections(self, output: dict[str, Any], record: Record) -> Iterator[Detection]:
        """Yield the model's detections, with labels mapped to the classes of the data."""
        prediction, size = to_prediction(output), (record["height"], record["width"])
        window = Window.from_origin(0, 0, size)
        if self.data.is_semantic and prediction.class_logits is not None:
            class_map = ClassMapBuilder(size, scale=1)
            class_map.add_tile(Tile(window, window), prediction.class_logits)
            instances = list(class_map.iterate_regions())
        else:
            detector = _CachedDetector(self.detector, prediction, size)
            threshold = self.metrics.threshold
            inference = ImageInference(detector, min_score=min(threshold, MIN_STORED_SCORE))
            instances = inference(read_record_image(record)).detections
            # Inference on tiles raises the predictor's threshold.
            self.detector.predictor.set_score_threshold(min(threshold, _MIN_SCORE))
        for instance in instances:
            if (label := self.labels[instance.label]) is not None:
                yield instance._replace(label=label)

    def _update_metrics(self, record: Record, detections: list[Detection]) -> None:
        annotations = record["annotations"]
        targets = [
            Detection(label, 1.0, mask.window.box, mask) for label, mask in iterate_masks(record)
        ]
        has_masks = all("segmentation" in annotation for annotation in annotations)
        if not (self.model.has_masks and has_masks):
            targets = [_fill_box(target.label, target.box) for target in targets]
            detections = [
                _fill_box(detection.label, detection.box, detection.score)
                for detection in detections
            ]
        objects: list[Detection] = []
        crowds: list[Detection] = []
        for target, annotation in zip(targets, annotations, strict=True):
            (crowds if annotation["iscrowd"] else objects).append(target)
        crowds += [
            _fill_box(label, box)
            for box in map(xywh_to_xyxy, record.get("ignored", ()))
            for label in range(len(self.data.classes))
        ]
        self.metrics.add_image(objects, crowds, detections)


def _fill_box(label: int, box: Box, score: float = 1.0) -> Detection:
    """Return a detection whose mask is its whole ``box``."""
    return Detection(label, score, box, LocalMask.from_window(Window.from_box(box)))
