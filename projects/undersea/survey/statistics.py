"""Collect per-frame counts and cover, and compute each deployment's MaxN."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..labels.class_names import DIVER_AND_ROBOT_CLASSES, normalize_class_name
from ..media.exif import CaptureInfo
from .deployments import Deployment, Segment
from .results import Results
from .store import File, Frame


@dataclass
class FileSeries:
    """The F frames of one file. ``counts`` and ``cover`` are (F, classes), indexed by label.

    Attributes:
        frame_indices: fractional for the annotated frames between samples.
        is_named: whether a person has named or confirmed every animal of a frame.
    """

    frame_indices: list[int]
    counts: np.ndarray
    cover: np.ndarray
    is_confirmed: np.ndarray
    is_named: np.ndarray
    capture: CaptureInfo
    saturated_frame_count: int

    @property
    def sample_count(self) -> int:
        return sum(index % 1 == 0 for index in self.frame_indices)


class Timeline:
    """A deployment's frames in time order. Each frame is one row of the arrays."""

    def __init__(self, deployment: Deployment, series_by_file: Mapping[File, FileSeries]) -> None:
        self.deployment, self.name = deployment, deployment.name
        self.frames: list[tuple[Segment, int]] = []  # each with its frame index in the file
        arrays = []
        for segment in deployment.segments:
            series, span = series_by_file[segment.file], segment.span
            indices = series.frame_indices
            rows = slice(bisect_left(indices, span.first), bisect_left(indices, span.end))
            self.frames += [(segment, frame_index) for frame_index in indices[rows]]
            columns = series.counts, series.cover, series.is_confirmed, series.is_named
            arrays.append([column[rows] for column in columns])
        joined = map(np.concatenate, zip(*arrays, strict=True))
        self.counts, self.cover, self.is_confirmed, self.is_named = joined
        # A frame between samples may set a MaxN, but was chosen by a person: means exclude it.
        self.is_sampled = np.array([index % 1 == 0 for _, index in self.frames], bool)

    def set_unsampled_row(self, file: File, frame_index: float, exists: bool) -> None:
        """Insert an empty row for a frame between samples, or remove its row."""
        rows = [
            row
            for row, (segment, index) in enumerate(self.frames)
            if segment.file is file and int(frame_index) <= index <= frame_index
        ]
        if not rows or exists == (self.frames[row := rows[-1]][1] == frame_index):
            return
        for name in ("counts", "cover", "is_confirmed", "is_named", "is_sampled"):
            array = getattr(self, name)
            setattr(
                self, name, np.insert(array, row + 1, 0, 0) if exists else np.delete(array, row, 0)
            )
        if exists:
            self.frames.insert(row + 1, (self.frames[row][0], frame_index))  # type: ignore[arg-type]
        else:
            del self.frames[row]

    def get_seconds(self, row: int, fps: float) -> float | None:
        """Return a frame's time on the deployment's clock, or ``None`` for a photo."""
        segment, frame_index = self.frames[row]
        return round(segment.offset + frame_index / fps, 3) if segment.file.is_video else None


class MaxN(NamedTuple):
    """The largest count of one class in any frame of a deployment.

    Attributes:
        row: the timeline's first confirmed row with that count, or else its first row with it.
        is_confirmed: whether a reviewer has confirmed that frame.
    """

    timeline: Timeline
    label: int
    value: int
    row: int
    is_confirmed: bool

    @property
    def file(self) -> File:
        return self.timeline.frames[self.row][0].file

    @property
    def frame_index(self) -> int:
        return self.timeline.frames[self.row][1]

    @property
    def mean_count(self) -> float:
        """MeanCount, over the sampled frames."""
        return float(self.timeline.counts[self.timeline.is_sampled, self.label].mean())

    @property
    def first_row(self) -> int:
        """The row in which the class first appears."""
        return int((self.timeline.counts[:, self.label] > 0).argmax())


def load_series(results: Results, with_cover: bool = True) -> dict[File, FileSeries]:
    with_masks = with_cover and (results.model.has_mask_cover or results.geometry.has_areas)
    return {file: _load_file_series(results, file, with_masks) for file in results.files}


def build_timelines(results: Results, series_by_file: Mapping[File, FileSeries]) -> list[Timeline]:
    """Return a timeline for each deployment that has at least one processed frame."""
    deployments = (deployment for deployment in results.deployments if deployment.segments)
    timelines = (Timeline(deployment, series_by_file) for deployment in deployments)
    return [timeline for timeline in timelines if timeline.is_sampled.any()]


def compute_maxn(results: Results, timeline: Timeline) -> list[MaxN]:
    """Return the MaxN of each counted class."""
    nonzero = {maxn.label: maxn for maxn in compute_nonzero_maxn(results, timeline)}
    # A zero is confirmed only with all other classes: their detections may be misclassified.
    is_complete = bool(
        timeline.is_confirmed.any()
        and all(maxn.is_confirmed for maxn in nonzero.values())
        and all(label in nonzero for label in _get_disputed_counts(results, timeline))
        and not any(map(results.is_pending, timeline.deployment.files))
    )

    def make_zero(label: int) -> MaxN:
        is_confirmed = is_complete and not _has_candidate(results, timeline, label)
        return MaxN(timeline, label, 0, int(timeline.is_confirmed.argmax()), is_confirmed)

    return [nonzero.get(label) or make_zero(label) for label in results.counted_classes]


def compute_nonzero_maxn(results: Results, timeline: Timeline) -> list[MaxN]:
    maxima, values, is_confirmed = [], timeline.counts.max(0), timeline.is_confirmed
    disputed_counts = _get_disputed_counts(results, timeline)
    for label in (label for label in results.counted_classes if values[label]):
        rows = np.flatnonzero(timeline.counts[:, label] == values[label])
        row = int(rows[is_confirmed[rows].argmax()])  # prefers a confirmed row
        is_settled = bool(is_confirmed[row] and disputed_counts[label] <= values[label])
        maxima.append(MaxN(timeline, label, int(values[label]), row, is_settled))
    return maxima


def _get_disputed_counts(results: Results, timeline: Timeline) -> Counter[int]:
    """Return each label's highest count that was confirmed in a frame that is now reopened."""
    layer, counts = results.annotations, Counter[int]()
    for file, span, _ in timeline.deployment.segments:
        for reopened_file, index in layer.reopened_frames:
            if reopened_file == file and span.first <= index < span.end:
                counts |= Counter(layer.states[file][index].disputed_counts)
    return counts


def _has_candidate(results: Results, timeline: Timeline, label: int) -> bool:
    """Return whether a deployment has an animal without a species that could be of this one."""
    model = results.model
    if label >= len(model.classes):
        parents = results.annotations.get_parent_labels(label) or {
            parent
            for parent, name in enumerate(model.class_names)
            if model.is_counted(parent)
            and normalize_class_name(name) not in DIVER_AND_ROBOT_CLASSES
        }
    else:
        parents = {model.get_parent_label(label)} - {label}
    # The species that the model assigned may be wrong, too.
    species = [item for item in model.species if model.get_parent_label(item) in parents]
    species += [
        new for old, new in results.annotations.classes.model_label_map.items() if old in parents
    ]
    unchecked_counts = timeline.counts[:, species][~timeline.is_named]
    return bool(timeline.counts[:, list(parents)].any() or unchecked_counts.any())


def _load_file_series(results: Results, file: File, with_masks: bool) -> FileSeries:
    states = results.annotations.states[file]
    shape = results.store.count_frames(file) + len(states), results.label_count
    flags = np.zeros((2, shape[0]), bool)
    series = FileSeries(
        [], np.zeros(shape, np.int32), np.zeros(shape), flags[0], flags[1], CaptureInfo(), 0
    )
    for row, frame in enumerate(results.iterate_frames(file, with_masks, with_unsampled=True)):
        series.frame_indices.append(frame.index)
        series.capture = frame.capture
        series.saturated_frame_count += frame.is_saturated and results.model.object_classes > 0
        fill_row(results, file, frame, series, row)
        for label, percent in frame.cover.items():
            series.cover[row, label] = percent
    return series


def fill_row(
    results: Results, file: File, frame: Frame, table: FileSeries | Timeline, row: int
) -> None:
    """Write the counts and the review status of a reported frame to a row of ``table``."""
    labels = [detection.label for detection in frame.detections]
    table.counts[row] = np.bincount(labels, minlength=table.counts.shape[1])
    table.is_confirmed[row] = is_confirmed = results.is_confirmed(file, frame.index)
    state = results.annotations.states[file].get(frame.index)
    table.is_named[row] = is_confirmed or (
        state is not None
        and all(
            animal.named_by or not results.is_counted(animal.detection.label)
            for animal in state.counted_animals
        )
    )
