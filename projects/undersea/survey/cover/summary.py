"""Compute each deployment's cover: the model's, and corrected by the points."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ...formatting import format_count, format_names
from ..results import Results
from ..statistics import Timeline
from .categories import Categories
from .estimator import PointSample, estimate_cover
from .label_sheet import Role
from .points import PointIndex, PointStatus, iterate_point_frames, list_point_names
from .sampling import MeanEstimate

_MIN_TOTAL_PERCENT = 1  # an image with less of a total is excluded from the mean share of it


class Interval(NamedTuple):
    """An estimate, with its 95% confidence limits if they are known."""

    value: float
    low: float | None = None
    high: float | None = None


class Cover(NamedTuple):
    """One category's cover in one deployment, in percent.

    Attributes:
        image_cover, seabed_cover: the model's. Only seabed categories have a share of the seabed.
        corrected, corrected_seabed: the same, if points correct them.
        point_count: of the deployment's points that were used, with any label.
        area, surveyed_area: in cm², the model's for this category and for all.
    """

    timeline: Timeline
    category: int
    name: str
    image_cover: MeanEstimate
    seabed_cover: MeanEstimate | None
    corrected: Interval | None
    corrected_seabed: Interval | None
    point_count: int
    area: float | None
    surveyed_area: float | None


class CoverAnalysis:
    """Computes cover from ``results``. Call :meth:`update_categories` after adding a point."""

    def __init__(self, results: Results) -> None:
        self.results, self.points = results, PointIndex(results)
        self.update_categories()

    def update_categories(self) -> None:
        self.point_names = list_point_names(self.results)
        self.categories = Categories(self.results, self.point_names)

    def compute_cover(self, timeline: Timeline, with_areas: bool = True) -> list[Cover]:
        categories = self.categories
        if not categories.reported:
            return []
        cover = (
            timeline.cover[timeline.is_sampled] @ categories.membership[: timeline.cover.shape[1]]
        )
        is_video = bool(timeline.deployment.videos)
        is_included, is_seabed = (
            ~categories.select_role(Role.EXCLUDED),
            categories.select_role(Role.SEABED),
        )
        totals = 100 - cover[:, ~is_included].sum(1)
        if self.results.model.has_class_map:
            totals *= cover.any(1)  # an image may have no data in its annotation area
        means = _average_shares(cover, totals, is_video)
        seabed_means: list[MeanEstimate | None] = [None] * len(means)
        is_unknown = categories.select_role(None)
        if (
            self.results.model.has_class_map
            and not is_unknown[: categories.model_category_count].any()
        ):
            seabed_means = [*_average_shares(cover, cover[:, is_seabed].sum(1), is_video)]

        corrected: list[Interval | None] = [None] * len(means)
        corrected_seabed = corrected
        if sample := self._build_sample(timeline, cover / 100):
            corrected = _correct_cover(sample, is_included)
            if is_seabed.any() and not is_unknown[sample.labels].any():
                corrected_seabed = _correct_cover(sample, is_seabed)
        image_areas = self._compute_image_areas(timeline) if with_areas else None
        return [
            Cover(
                timeline,
                index,
                categories.names[index],
                means[index],
                seabed_means[index] if is_seabed[index] else None,
                corrected[index],
                corrected_seabed[index],
                len(sample.labels) if sample else 0,
                None if image_areas is None else float(image_areas @ cover[:, index] / 100),
                None if image_areas is None else float(image_areas @ totals / 100),
            )
            for index in categories.reported
        ]

    def generate_notes(self) -> Iterator[str]:
        categories = self.categories
        frames = iterate_point_frames(self.results)
        statuses = [item.status for frame in frames for item in self.points.get_points(*frame)]
        for status in PointStatus:
            if status != PointStatus.USED and (count := statuses.count(status)):
                yield f"Cover is not corrected by {format_count(count, 'point')}: {status}."
        if statuses and categories.point_indices.isdisjoint(range(categories.model_category_count)):
            yield (
                "The points and the model have no class in common, so corrected cover is that of "
                "the points alone. Put their classes in the same groups with --label-sheet."
            )
        has_roles = any(
            item.role in (Role.SEABED, Role.OTHER) for item in categories.entries.values()
        )
        unknown = np.flatnonzero(categories.select_role(None))
        if has_roles and (names := [categories.names[index] for index in unknown]):
            yield f"Shares of the seabed need a role in the label sheet for {format_names(names)}."

    def _build_sample(self, timeline: Timeline, cover: np.ndarray) -> PointSample | None:
        """Return the usable points of a deployment whose images have ``cover``, if it has any."""
        categories, states = self.categories, self.results.annotations.states
        if not any(states[file] for file in timeline.deployment.files):
            return None
        frames = [(segment.file, index) for segment, index in timeline.frames if index % 1 == 0]
        # The model is more accurate on its training images, so other points cannot correct those.
        is_usable = cover.any(1) | (not self.results.model.has_class_map)
        indices = {name: categories.get_index(name) for name in self.point_names}
        predict_categories = cache(lambda *labels: categories.membership[list(labels)].sum(0))
        rows, labels, predictions, omitted_count = [], [], [], 0
        for row, (file, index) in enumerate(frames):
            points = self.points.get_points(file, index) if index in states[file] else []
            used = [item for item in points if item.status == PointStatus.USED]
            if not used and any(item.status == PointStatus.TRAINED_ON for item in points):
                is_usable[row], omitted_count = False, omitted_count + 1
            rows += [row] * len(used)
            labels += [indices[item.point.name] for item in used]
            predictions += [predict_categories(*item.model_labels) for item in used]
        if not rows:
            return None
        is_usable[rows] = True
        return PointSample(
            (np.cumsum(is_usable) - 1)[rows],
            np.array(labels),
            np.array(predictions),
            cover[is_usable],
            omitted_count,
            bool(timeline.deployment.videos),
        )

    def _compute_image_areas(self, timeline: Timeline) -> np.ndarray | None:
        """Return the cm² that count in each image, or ``None`` if any image has no scale."""
        results, areas = self.results, []
        for file, *_ in timeline.deployment.segments:
            for frame in results.iterate_frame_metadata(file):
                if (pixel_size := results.geometry.get_pixel_size(file, frame)) is None:
                    return None
                if results.geometry.find_partial_window(file, frame):
                    frame = results.get_reported_frame(file, frame.index)
                pixel_count = frame.opaque_pixel_count or frame.height * frame.width
                areas.append(math.prod(pixel_size) * pixel_count)
        return np.array(areas)


def _average_shares(cover: np.ndarray, totals: np.ndarray, is_video: bool) -> list[MeanEstimate]:
    is_used = totals >= _MIN_TOTAL_PERCENT
    shares = 100 * cover[is_used] / totals[is_used, None]
    return [MeanEstimate.from_samples(column, is_video) for column in shares.T]


def _correct_cover(sample: PointSample, in_total: np.ndarray) -> list[Interval | None]:
    rows = (100 * np.transpose(estimate_cover(sample, in_total))).tolist()
    return [
        None
        if math.isnan(value)
        else Interval(value)
        if math.isnan(low)
        else Interval(value, low, high)
        for value, low, high in rows
    ]
