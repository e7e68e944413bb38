"""Measure the error of corrected cover, and how often its intervals hold the truth.

    python -m benchmarks.accuracy.cover_intervals --suim datasets/SUIM/TEST --points quadrats/

An image is a confusion matrix: the fraction of its area for each true and each predicted class.
A simulated transect draws images, and then random points in them.

Shapes: I images, C classes, T transects.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tabulate import tabulate

from undersea.inference import ImageInference, ModelOptions, load_detector
from undersea.labels import read_labels
from undersea.labels.formats import suim
from undersea.labels.label_maps import read_label_map
from undersea.media.images import read_image
from undersea.survey.cover.estimator import PointSample, estimate_cover

_MIN_COMMON_COVER = 0.02
_HEADERS = ["Data", "Model", "Photos", "With points", "Points each", "Held, above 2%"]
_HEADERS += ["Range over classes", "Held, rarer", "Error / points alone", "Largest bias"]


class Design(NamedTuple):
    image_count: int
    sampled_count: int  # of images with points
    point_count: int  # in each of those


class Simulation(NamedTuple):
    """The results of all transects, each as (T, C)."""

    truth: np.ndarray
    points_alone: np.ndarray
    cover: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def is_held(self) -> np.ndarray:
        return (self.low - 1e-9 <= self.truth) & (self.truth <= self.high + 1e-9)

    @property
    def error_ratio(self) -> float:
        """The root-mean-square error, relative to that of the points alone."""
        errors = np.linalg.norm(
            [self.cover - self.truth, self.points_alone - self.truth], axis=(1, 2)
        )
        return float(errors[0] / errors[1])


def draw_sample(images: np.ndarray, design: Design, random: np.random.Generator) -> PointSample:
    """Return random points in the first ``design.sampled_count`` of ``images`` (I, C, C)."""
    class_count = images.shape[1]
    cumulative = images[: design.sampled_count].reshape(design.sampled_count, 1, -1).cumsum(2)
    draws = random.random((design.sampled_count, design.point_count, 1)) * cumulative[..., -1:]
    labels, predictions = np.divmod((cumulative <= draws).sum(2).ravel(), class_count)
    indices = np.repeat(np.arange(design.sampled_count), design.point_count)
    return PointSample(indices, labels, np.eye(class_count)[predictions], images.sum(1))


def simulate_transects(
    images: np.ndarray,
    design: Design,
    transect_count: int,
    in_total: np.ndarray | None = None,
    seed: int = 0,
) -> Simulation:
    random, rows = np.random.default_rng(seed), []
    selection = np.ones(images.shape[1], bool) if in_total is None else in_total
    for _ in range(transect_count):
        transect = random.choice(images, design.image_count, design.image_count > len(images))
        sample = draw_sample(transect, design, random)
        areas = transect.sum((0, 2)), np.bincount(sample.labels, minlength=len(selection))
        shares = [area / area[selection].sum() for area in areas]
        rows.append([*shares, *estimate_cover(sample, in_total)])
    return Simulation(*np.swapaxes(rows, 0, 1)[..., selection])


def predict_suim(directory: Path, weights: Path | None) -> np.ndarray:
    """Return the confusion matrices of a model on a split of SUIM, as (I, C, C)."""
    detector = load_detector(ModelOptions(weights))
    names, inference = list(suim.UIIS_NAMES.values()), ImageInference(detector, tile=0)
    to_suim_label = np.array([names.index(name) for name in detector.info.classes])
    matrices = []
    for record in suim.read_suim(directory):
        labels, class_map = read_label_map(record), inference(read_image(record["file_name"]))[1]
        assert class_map is not None
        class_map = cv2.resize(class_map, labels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        cells = labels.astype(int) * len(names) + to_suim_label[class_map.astype(int)]
        matrices.append(np.bincount(cells.ravel(), minlength=len(names) ** 2) / cells.size)
    return np.reshape(matrices, (-1, len(names), len(names)))


def simulate_model(cover: np.ndarray, accuracy: float) -> np.ndarray:
    """Return confusion matrices for ``cover`` (I, C). Each image has its own typical mistakes."""
    class_count = cover.shape[1]
    mistakes = np.random.default_rng(0).dirichlet(2 * cover.mean(0) + 0.05, len(cover))[:, None]
    return cover[..., None] * (accuracy * np.eye(class_count) + (1 - accuracy) * mistakes)


def degrade_model(images: np.ndarray) -> np.ndarray:
    """Return a bad model's matrices: it gives 70% of each predicted class to the next class."""
    return 0.3 * images + 0.7 * np.roll(images, 1, axis=2)


def read_point_cover(source: Path) -> np.ndarray:
    """Return each class's share of each image's points, as (I, C)."""
    data = read_labels(source)
    labels = (record["points"][:, 2] for record in data.records)
    return np.array([np.bincount(item, minlength=len(data.classes)) / len(item) for item in labels])


def summarize_simulation(result: Simulation) -> Iterator[str]:
    is_common = result.truth > _MIN_COMMON_COVER
    is_rare = ~is_common & (result.truth > 0)
    columns = np.flatnonzero(is_common.mean(0) > 0.5)
    by_class = [result.is_held[is_common[:, column], column].mean() for column in columns]
    yield f"{result.is_held[is_common].mean():.1%}"
    yield f"{min(by_class):.1%} to {max(by_class):.1%}"
    yield f"{result.is_held[is_rare].mean():.1%}"
    yield f"{result.error_ratio:.2f}"
    yield f"{100 * abs((result.cover - result.truth).mean(0)).max():.2f}"


def compare_with_ppi(images: np.ndarray, trial_count: int = 50) -> str:
    """Compare with ppi-python on 1,000 independent points, with 100,000 pixels as unlabelled."""
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    random, pooled, rows = np.random.default_rng(0), images.mean(0, keepdims=True), []
    counts = (100_000 * pooled.sum(1)[0]).round().astype(int)
    for _ in range(trial_count):
        sample = draw_sample(pooled, Design(1, 1, 1000), random)
        cover, low, high = estimate_cover(sample)
        for label in np.flatnonzero(pooled[0].sum(1) > _MIN_COMMON_COVER):
            pixels = 1.0 * (np.arange(counts.sum()) < counts[label])
            arrays = 1.0 * (sample.labels == label), sample.predictions[:, label], pixels
            power = np.clip(np.polyfit(arrays[1], arrays[0], 1)[0], 0, 1)
            estimates = [ppi_mean_pointestimate(*arrays, lam=lam)[0] for lam in (power, None)]
            width = np.ptp(ppi_mean_ci(*arrays, alpha=0.05))
            rows.append([*(100 * abs(cover[label] - estimates)), (high - low)[label] / width])
    fixed, tuned, width_ratio = np.mean(rows, 0)
    return (
        f"Mean difference from ppi-python: {fixed:.4f} points with the same λ, and {tuned:.2f} "
        f"with its own. Our intervals are {width_ratio:.2f} times as wide."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suim", type=Path, help="a split of SUIM, with images and masks")
    parser.add_argument("--points", type=Path, help="photos with labelled points")
    parser.add_argument("--weights", type=Path, help="the model for SUIM (default: bundled)")
    parser.add_argument("--transects", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the transects and their points")
    parser.add_argument(
        "--design",
        type=int,
        nargs=3,
        action="append",
        metavar=("PHOTOS", "WITH_POINTS", "POINTS_EACH"),
        help="replaces the default designs; may be repeated",
    )
    parser.add_argument("--ppi", action="store_true", help="compare with ppi-python")
    arguments = parser.parse_args()
    cases, custom_designs = [], [Design(*values) for values in arguments.design or ()]
    if arguments.suim:
        designs = [Design(30, 30, 5), Design(100, 100, 5), Design(100, 30, 10)]
        cases.append(("SUIM", predict_suim(arguments.suim, arguments.weights), designs))
    if arguments.points:
        images = simulate_model(read_point_cover(arguments.points), accuracy=0.8)
        cases.append(("Points", images, [Design(3, 3, 50), Design(30, 30, 10)]))
    rows = [
        [name, quality, *design, *summarize_simulation(result)]
        for name, images, designs in cases
        for quality, model in (("good", images), ("bad", degrade_model(images)))
        for design in custom_designs or designs
        for result in [simulate_transects(model, design, arguments.transects, seed=arguments.seed)]
    ]
    print(tabulate(rows, _HEADERS, "github", disable_numparse=True))
    if arguments.ppi and cases:
        print(compare_with_ppi(cases[0][1]))


if __name__ == "__main__":
    main()
