"""Write per-class scores as CSV files and plots, and format them for the terminal."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from ..engine.output_directory import Scores
from ..evaluation.instance_evaluator import compute_mask_fraction
from ..fileio.atomic_write import write_atomically
from ..fileio.csv_tables import write_spreadsheet
from ..labels import LabelledData, LabelType
from .count_metrics import CountMetrics

CURVES = {
    "segm/AP": "mask AP",
    "segm/AP50": "mask AP50",
    "bbox/AP": "box AP",
    "sem_seg/mIoU": "mIoU",
}
SPECIES_FALLBACK_NAMES = "(unnamed)", "(another species)"
_MAX_PLOTTED_CLASSES = 40


def compute_count_scores(data: LabelledData, metrics: CountMetrics) -> dict[str, float]:
    """Return the mean count error per image, for each counted class and summed over them."""
    best_threshold = metrics.choose_threshold(metrics.samples)
    errors, _ = metrics.compute_errors(metrics.threshold)
    return {
        "threshold": metrics.threshold,
        "error": sum(errors.values()),
        "best_threshold": best_threshold,
        "error_at_best": sum(metrics.compute_errors(best_threshold)[0].values()),
        **{f"error-{data.classes[label]}": error for label, error in errors.items()},
    }


def write_instance_tables(
    data: LabelledData, split: str, scores: Scores, metrics: CountMetrics, output_directory: Path
) -> str:
    """Write the class table and confusion matrix of instance labels, and return a summary."""
    has_masks = "segm" in scores and compute_mask_fraction(data.splits[split]) > 0.5
    task, region_type = ("segm", "mask") if has_masks else ("bbox", "box")
    ap, labels = scores[task], range(len(data.classes))
    instance_counts = metrics.confusion.sum(1)
    errors, biases = metrics.compute_errors(metrics.threshold)
    columns = {
        "instances": instance_counts[:-1].tolist(),
        f"{region_type}_AP": [ap[f"AP-{name}"] for name in data.classes],
        f"{region_type}_AP50": [ap[f"AP50-{name}"] for name in data.classes],
        "count_error": [errors.get(label, math.nan) for label in labels],
        "count_bias": [biases.get(label, math.nan) for label in labels],
        "best_threshold": [
            metrics.choose_threshold([label])
            if label in errors and instance_counts[label]
            else math.nan
            for label in labels
        ],
    }
    table = _write_class_table(
        data, split, columns, (instance_counts + metrics.confusion.sum(0))[:-1], output_directory
    )
    title = f"Instances, above a score of {metrics.threshold:g}"
    _write_confusion_matrix(
        metrics.confusion, [*data.classes, "(nothing)"], title, output_directory
    )
    values = ", ".join(f"{name} {ap[name]:.1f}" for name in ("AP", "AP50", "AP75"))
    summary = f"{region_type.capitalize()} {values}."
    if counting := scores.get("counting"):
        summary += (
            f"\nThe total count error per image is {counting['error']:.2f} at the threshold "
            f"{metrics.threshold:g}. The best for counts and F1 together is --threshold "
            f"{counting['best_threshold']:g}, with {counting['error_at_best']:.2f}."
        )
    summary += _format_unpredicted_classes(
        data, split, instance_counts[:-1], metrics.confusion.sum(0)[:-1]
    )
    return f"{table}\n\n{summary}"


def write_semantic_tables(
    data: LabelledData, split: str, scores: Scores, confusion: np.ndarray, output_directory: Path
) -> str:
    """Write the class table and confusion matrix of semantic labels, and return a summary."""
    iou, unit = scores["sem_seg"], "points" if data.label_type == LabelType.POINTS else "pixels"
    image_counts = Counter(
        label for record in data.splits[split] for label in data.get_labels(record)
    )
    labelled, predicted = confusion.sum(1), confusion.sum(0)[:-1]
    columns = {
        "images": [image_counts[label] for label in range(len(data.classes))],
        **({"points": labelled.tolist()} if unit == "points" else {}),
        "IoU": [iou[f"IoU-{name}"] for name in data.classes],
        "cover_labelled": 100 * labelled / confusion.sum(),
        "cover_predicted": 100 * predicted / confusion.sum(),
        "cover_error": [iou[f"cover_error-{name}"] for name in data.classes],
    }
    table = _write_class_table(data, split, columns, labelled + predicted, output_directory)
    square = np.pad(confusion, ((0, 1), (0, 0)))
    _write_confusion_matrix(
        square, [*data.classes, "(another class)"], unit.capitalize(), output_directory
    )
    return (
        f"{table}\n\nmIoU {iou['mIoU']:.1f}, with {iou['pACC']:.1f}% of the {unit} right.\n"
        f"An image's cover of a class is off by {iou['cover_error']:.1f} percentage points."
        + _format_unpredicted_classes(data, split, labelled, predicted)
    )


def write_species_tables(
    data: LabelledData, split: str, scores: Scores, confusion: np.ndarray, output_directory: Path
) -> str:
    """Write the class table and confusion matrix of species labels, and return a summary."""
    metrics, crop_counts = scores["classification"], confusion.sum(1)
    columns = {
        "crops": crop_counts.tolist(),
        "accuracy": [metrics[f"accuracy-{name}"] for name in data.classes],
        "unnamed": confusion[:, -2].tolist(),
    }
    lines = [_write_class_table(data, split, columns, crop_counts, output_directory), ""]
    names = [*data.classes, *SPECIES_FALLBACK_NAMES]
    _write_confusion_matrix(np.pad(confusion, ((0, 2), (0, 0))), names, "Crops", output_directory)
    if not math.isnan(accuracy := metrics["accuracy"]):
        lines += [f"Accuracy {accuracy:.1f}%. {metrics['unnamed']:.1f}% keep the label fish."]
    if not math.isnan(rejection_rate := metrics["strangers_unnamed"]):
        lines += [
            f"Of a species without examples, {rejection_rate:.0f}% keep the label fish. "
            "The rest are misclassified."
        ]
    return "\n".join(lines)


def _format_unpredicted_classes(
    data: LabelledData, split: str, labelled: np.ndarray, predicted: np.ndarray
) -> str:
    """Return lines that list the classes that were never predicted."""
    conditions = {
        "Never predicted, and in need of more labels or epochs": labelled > 0,
        f"Neither in {split} nor predicted, and so not scored": labelled == 0,
    }
    return "".join(
        f"\n{message}: {', '.join(names)}."
        for message, condition in conditions.items()
        if (names := list(compress(data.classes, condition & (predicted == 0))))
    )


def _write_class_table(
    data: LabelledData,
    split: str,
    columns: dict[str, Any],
    occurrences: np.ndarray,
    output_directory: Path,
) -> str:
    """Write classes.csv, and return a text table of the classes with nonzero ``occurrences``."""

    def round_cell(cell: float) -> float | None:
        return None if math.isnan(cell) else round(cell, 2)

    header = ["id", "class", *columns]
    rounded_columns = ([round_cell(cell) for cell in column] for column in columns.values())
    rows = list(zip(data.get_class_ids(split), data.classes, *rounded_columns, strict=True))
    write_spreadsheet(output_directory / "classes.csv", header, rows)
    visible_rows = [row for row, count in zip(rows, occurrences, strict=True) if count]
    return tabulate(
        visible_rows, header, floatfmt=".2f", disable_numparse=[1] if visible_rows else False
    )


def _write_confusion_matrix(
    counts: np.ndarray, names: Sequence[str], title: str, output_directory: Path
) -> None:
    rows = ([name, *row] for name, row in zip(names, counts.tolist(), strict=True))
    write_spreadsheet(output_directory / "confusion.csv", ["labelled \\ predicted", *names], rows)
    _plot_confusion_matrix(counts, names, title, output_directory / "confusion.png")


def write_curves(output_directory: Path) -> None:
    """Plot the losses and scores in a run's metrics.json."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in (output_directory / "metrics.json").read_text("utf-8").splitlines():
        with suppress(ValueError):  # a killed run may have left a truncated line
            values = json.loads(line)
            # Iterations count from 0, but the final scores are logged alone, at `max_iter`.
            step = values["iteration"] + ("total_loss" in values)
            for name, value in values.items():
                series[name][step] = value

    losses = {name: name.removeprefix("loss_") for name in series if name.startswith("loss_")}
    with _write_figure(output_directory / "curves.png", 10, 4) as figure:
        panels = ("Training loss", losses, ""), ("Validation", CURVES, "o")
        for axes, (title, names, marker) in zip(figure.subplots(1, 2), panels, strict=True):
            for key in (key for key in names if key in series):
                axes.plot(
                    *zip(*sorted(series[key].items()), strict=True), marker=marker, label=names[key]
                )
            axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()


def _plot_confusion_matrix(
    counts: np.ndarray, names: Sequence[str], title: str, path: Path
) -> None:
    """Plot a confusion matrix of the most frequent classes, coloured by row-normalized counts."""
    totals = counts.sum(0) + counts.sum(1)
    plotted_labels = np.sort(
        [label for label in np.argsort(-totals)[:_MAX_PLOTTED_CLASSES] if totals[label]] or [0]
    )
    fractions = (counts / counts.sum(1, keepdims=True).clip(1))[
        np.ix_(plotted_labels, plotted_labels)
    ]
    counts, names = (
        counts[np.ix_(plotted_labels, plotted_labels)],
        [names[label][:30] for label in plotted_labels],
    )
    side = 3.5 + 0.4 * len(plotted_labels)
    with _write_figure(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(title=title, xlabel="predicted", ylabel="labelled")
        for row, column in zip(*counts.nonzero(), strict=True):
            fraction = fractions[row, column]
            text = f"{fraction:.0%}" if counts.max() >= 10**5 else str(counts[row, column])
            colour = "white" if fraction > 0.5 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=8)


@contextmanager
def _write_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context({"text.parse_math": False}):  # class names may contain $
        yield (figure := Figure((width, height), layout="constrained"))
        with write_atomically(path) as file:
            figure.savefig(file, format="png")
