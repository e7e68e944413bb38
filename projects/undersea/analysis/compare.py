"""Compare models on labelled data: predictions side by side, and AP against the IoU threshold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from detectron2.data import DatasetCatalog
from detectron2.structures import Instances
from matplotlib.figure import Figure

from .. import compat
from ..data import class_names, load_dataset
from ..data.catalog import register_records
from ..data.mappers import get_corners, read_record_image
from ..engine import Predictor
from ..errors import InputError
from ..evaluation import InstanceEvaluator, SemanticEvaluator
from ..geometry import LocalMask, Polygons, to_rle
from ..labels import LabelledData, LabelType
from ..labels.check_report import require_valid_splits
from ..labels.contact_sheets import iterate_masks
from ..labels.label_maps import read_label_map
from ..labels.records import Record
from ..labels.training_hashes import compute_image_hashes, exclude_training_images
from ..media.visualization import ClassMap, OverlayShape, draw_overlay
from ..modeling.masks import iterate_local_masks
from ..progress import ProgressBar
from ..survey.training_data import read_training_data
from .figures import (
    PANEL_SIDE,
    make_grid,
    make_plot,
    require_row_count,
    show_image,
    use_figure_style,
)

_DATASET_NAME = "the data"  # it appears in the messages of the evaluators
_MIN_SCORE = 0.05  # for AP, as in the papers
_UNMATCHED = 255  # in a class map, a class of the model that the data lacks
_OVERLAY_SIDE = 3 * PANEL_SIDE // 4  # captions have a fixed height in pixels


class Dataset(NamedTuple):
    records: list[Record]
    classes: list[str]
    labelled_data: LabelledData | None = None  # deletes its extracted frames when it is collected

    @property
    def is_semantic(self) -> bool:
        return "annotations" not in self.records[0]

    def sample_records(self, count: int) -> list[Record]:
        """Return at most ``count`` records. The same ones are chosen on every call."""
        indices = np.random.default_rng(0).permutation(len(self.records))[:count]
        return [self.records[index] for index in indices]

    def find_record(self, name: str) -> Record:
        """Return the record whose file's path is ``name``, or ends with it."""
        matches = [
            record
            for record in self.records
            if Path(record["file_name"]).parts[-len(Path(name).parts) :] == Path(name).parts
            or Path(record["file_name"]).resolve() == Path(name).resolve()
        ]
        if len(matches) != 1:
            example = (matches or self.records)[0]["file_name"]
            raise InputError(
                f"{name} matches {len(matches)} images of the data, expected one, such as {example}"
            )
        return matches[0]


class ScoreCurves(NamedTuple):
    """For each model, its AP at each IoU threshold, or else its IoU for each class."""

    metric: str
    columns: list[str]
    names: list[str]
    values: np.ndarray  # (models, columns), in percent


@compat.disable_telemetry()
def load_labelled_data(source: str, split: str | None = None) -> Dataset:
    """Load a registered data set, or a ``split`` of labels: by default val, test or else train."""
    if source in DatasetCatalog or not Path(source).exists():
        if split and source in DatasetCatalog:
            raise InputError(f"--split is for a path, but {source} is the name of a data set")
        return Dataset(load_dataset(source), class_names(source))
    data = read_training_data(source, requires_review=True, prefer_species=False)
    if data.label_type == LabelType.CROPS:
        raise InputError(f"{source} labels {data.label_type}: score them with `undersea evaluate`")
    split = split or next((name for name in ("val", "test") if name in data.splits), "train")
    require_valid_splits(data, [split])
    if split not in data.splits:
        raise InputError(f"{source} has no usable image in {split}")
    return Dataset(data.splits[split], data.classes, data)


class Comparison:
    """Runs named predictors on a data set, whose classes are matched to theirs by name."""

    def __init__(self, predictors: Sequence[tuple[str, Predictor]], dataset: Dataset) -> None:
        self.predictors, self.dataset = predictors, dataset
        for name, predictor in predictors:
            info = predictor.info
            if not (info.has_class_map if dataset.is_semantic else info.object_classes):
                output = "a class for every pixel" if dataset.is_semantic else "instances"
                raise InputError(f"the data labels {output}, which {name} does not predict")

    def find_held_out_records(self) -> list[Record]:
        """Return the records that match no hash of a training image in any model's file."""
        infos = [predictor.info for _, predictor in self.predictors]
        records = self.dataset.records
        if not any(info.training_image_hashes or info.perceptual_hashes for info in infos):
            return records
        records = [
            record
            if "signature" in record
            else record | compute_image_hashes(read_record_image(record))
            for record in ProgressBar(records, "Hashing images", leave=False, disable=None)
        ]
        for info in infos:
            records = exclude_training_images(records, info)
        return records

    @use_figure_style()
    def draw_predictions(self, records: Sequence[Record], threshold: float = 0.5) -> Figure:
        """Draw a row for each record: its image, its labels, and each model's predictions."""
        require_row_count(len(records))
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, got {threshold}")
        aspect = max(record["height"] / record["width"] for record in records)
        figure, grid = make_grid(len(records), 2 + len(self.predictors), aspect)
        for row, record in zip(grid, records, strict=True):
            image = read_record_image(record)
            show_image(row[0], image, Path(record["file_name"]).name)
            show_image(row[1], self._draw_labels(image, record), "ground truth")
        for column, (name, predictor) in zip(grid.T[2:], self.predictors, strict=True):
            labels = self._make_evaluator(predictor, records).labels
            predictor.set_score_threshold(threshold)
            for axes, record in zip(column, records, strict=True):
                show_image(axes, self._draw_output(predictor, labels, record), name)
        return figure

    def score_models(self, records: Sequence[Record]) -> ScoreCurves:
        """Score each model on ``records``. AP is of masks if the data and all models have them."""
        evaluators = [self._run_evaluator(*predictor, records) for predictor in self.predictors]
        names = [name for name, _ in self.predictors]
        if self.dataset.is_semantic:
            scores = [evaluator.evaluate()["sem_seg"] for evaluator in evaluators]
            ious = [[row[f"IoU-{name}"] for name in self.dataset.classes] for row in scores]
            return ScoreCurves("IoU", self.dataset.classes, names, np.array(ious))
        has_masks = all(predictor.info.has_masks for _, predictor in self.predictors) and any(
            "segmentation" in item for record in records for item in record["annotations"]
        )
        task, metric = ("segm", "mask AP") if has_masks else ("bbox", "box AP")
        curves = [evaluator.compute_ap_by_iou(task) for evaluator in evaluators]
        thresholds = [f"{threshold:.2f}" for threshold in curves[0]]
        values = np.array([list(curve.values()) for curve in curves])
        return ScoreCurves(metric, thresholds, names, values)

    def _make_evaluator(self, predictor: Predictor, records: Sequence[Record]) -> Any:
        is_semantic, metadata = self.dataset.is_semantic, predictor.metadata
        register_records(
            _DATASET_NAME,
            lambda: list(records),
            validation=False,
            thing_classes=self.dataset.classes,
        )
        evaluator = (SemanticEvaluator if is_semantic else InstanceEvaluator)(_DATASET_NAME)
        evaluator.set_model_classes(
            metadata.stuff_classes if is_semantic else metadata.thing_classes
        )
        for label in () if is_semantic else predictor.info.species:
            if evaluator.labels[label] is None:  # a species that the data lacks is scored as fish
                evaluator.labels[label] = evaluator.labels[predictor.info.get_parent_label(label)]
        return evaluator

    def _run_evaluator(self, name: str, predictor: Predictor, records: Sequence[Record]) -> Any:
        evaluator = self._make_evaluator(predictor, records)
        predictor.set_score_threshold(_MIN_SCORE)
        for record in ProgressBar(records, f"Scoring {name}", leave=False, disable=None):
            image = read_record_image(record)
            (output,) = predictor.predict_compact([image])
            if predictor.info.species and not self.dataset.is_semantic:
                predictor.assign_species(output["instances"], image)
            evaluator.process([record], [output])
        return evaluator

    def _draw_labels(self, image: np.ndarray, record: Record) -> np.ndarray:
        if "points" in record:
            shapes = [
                OverlayShape(label, mask.window.box, Polygons.trace(mask), "")
                for label, mask in iterate_masks(record)
            ]
        elif self.dataset.is_semantic:
            return self._draw_class_map(image, read_label_map(record))
        else:
            shapes = [self._convert_annotation(item, record) for item in record["annotations"]]
        return self._draw_shapes(image, shapes)

    def _draw_output(
        self, predictor: Predictor, labels: list[int | None], record: Record
    ) -> np.ndarray:
        image = read_record_image(record)
        if not self.dataset.is_semantic:
            shapes = self._convert_instances(predictor(image)["instances"], labels)
            return self._draw_shapes(image, shapes)
        logits = predictor.predict_compact([image])[0]["sem_seg"].float()
        scale = max(_OVERLAY_SIDE / max(logits.shape[1:]), 1.0)
        logits = F.interpolate(logits[None], scale_factor=scale, mode="bilinear")[0]
        lookup = np.array([_UNMATCHED if label is None else label for label in labels], np.uint8)
        return self._draw_class_map(image, lookup[logits.argmax(0).cpu().numpy()])

    def _draw_shapes(self, image: np.ndarray, shapes: list[OverlayShape]) -> np.ndarray:
        """Draw ``shapes`` with one caption for each class, since more would hide small masks."""
        first_indices = {shape.label: index for index, shape in reversed([*enumerate(shapes)])}
        for label, index in first_indices.items():
            shapes[index] = shapes[index]._replace(caption=self.dataset.classes[label])
        return draw_overlay(image, shapes, max_side=_OVERLAY_SIDE)

    def _draw_class_map(self, image: np.ndarray, labels: np.ndarray) -> np.ndarray:
        class_map = ClassMap(labels.astype(np.uint8), dict(enumerate(self.dataset.classes)))
        return draw_overlay(image, [], class_map, _OVERLAY_SIDE)

    def _convert_annotation(self, annotation: Record, record: Record) -> OverlayShape:
        polygons, label = Polygons(), annotation["category_id"]
        if "segmentation" in annotation:
            encoded = to_rle(annotation["segmentation"], record["height"], record["width"])
            polygons = Polygons.trace(LocalMask.decode(encoded))
        x1, y1, x2, y2 = get_corners(annotation)
        return OverlayShape(label, (x1, y1, x2, y2), polygons, "")

    def _convert_instances(
        self, instances: Instances, labels: list[int | None]
    ) -> list[OverlayShape]:
        outlines = [Polygons()] * len(instances)
        if instances.has("pred_masks"):
            outlines = [Polygons.trace(mask) for mask in iterate_local_masks(instances)]
        data_labels = [labels[label] for label in instances.pred_classes.tolist()]
        boxes = instances.pred_boxes.tensor.tolist()
        return [
            OverlayShape(label, box, polygons, "")
            for label, box, polygons in zip(data_labels, boxes, outlines, strict=True)
            if label is not None
        ]


@use_figure_style()
def draw_score_curves(curves: ScoreCurves) -> Figure:
    """Draw AP against the IoU threshold as lines, or the IoU of each class as bars."""
    is_semantic, positions = curves.metric == "IoU", np.arange(len(curves.columns))
    figure, axes = make_plot(max(5, 0.4 * len(positions)))
    bar_width = 0.8 / len(curves.names)
    handles: list[Any] = []
    for index, values in enumerate(curves.values):
        if is_semantic:
            handles.append(axes.bar(positions - 0.4 + (index + 0.5) * bar_width, values, bar_width))
        else:
            handles += axes.plot(positions, values, marker="osD^v"[index % 5], markersize=4)
    means = np.ma.masked_invalid(curves.values).mean(1).filled(np.nan)
    legend = [f"{name} ({mean:.1f})" for name, mean in zip(curves.names, means, strict=True)]
    figure.legend(handles, legend, loc="outside upper center", ncols=2, frameon=False)
    axes.set_xticks(positions, curves.columns, rotation=45 if is_semantic else 0)
    axes.set(xlabel="class" if is_semantic else "IoU threshold", ylabel=f"{curves.metric} (%)")
    axes.set_ylim(bottom=0)
    return figure
