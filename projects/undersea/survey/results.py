"""A view of a survey's store, with its threshold, class selection and annotations applied."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..geometry import Window
from ..inference import Detection
from .annotations import AnnotationLayer, is_centre_in_window
from .deployments import Deployment, Span, build_deployments
from .deployments.assignment import describe_unmatched_paths
from .deployments.completeness import find_missing_footage
from .frame_classes import FrameClasses
from .frame_records import compute_mask_cover
from .image_geometry import ImageGeometry
from .inputs import Locations, get_named_files
from .store import File, FileState, FileType, Frame, Store


class Results:
    """The files, deployments, classes and frames that a survey reports.

    Attributes:
        files: the photos and videos of the deployments, in order.
        ignored_files: the other input files, each with the reason as its ``problem``.
        classes: the reported names by label, including those that reviewers introduced.
        spans: for each file, the frame ranges that belong to any deployment.
    """

    def __init__(self, store: Store, locations: Locations | None = None) -> None:
        self.store, self.directory, self.locations = (
            store,
            store.directory,
            locations or Locations(store),
        )
        self.settings, self.model = store.settings, store.model
        self.sheet = store.get_property("sheet") or {"columns": [], "entries": [], "unmatched": []}
        files = get_named_files(store)
        footage = [file for file in files if file.kind != FileType.OTHER]
        self.deployments = build_deployments(store, footage, self.settings)
        used_files = {file for deployment in self.deployments for file in deployment.files}
        reasons = dict(pair for item in self.deployments for pair in item.iterate_unused_files())
        self.files = [file for file in files if file in used_files]
        self.ignored_files = [
            replace(file, problem=reasons.get(file, file.problem))
            for file in files
            if file not in used_files
        ]
        self.spans: dict[File, list[Span]] = defaultdict(list)
        for deployment in self.deployments:
            for segment in deployment.segments:
                self.spans[segment.file].append(segment.span)
        self.geometry = ImageGeometry(self.deployments, self.settings, self.model)
        self._window_covers: dict[tuple[File, float], tuple[dict[int, float], int]] = {}
        self._selected_labels = set(self.settings.get_reported_labels(self.model))
        # The regions of a class map are not objects, and have no threshold.
        self.threshold = self.settings.threshold if self.model.object_classes else 0.0
        self.annotations = AnnotationLayer(store, self.files, self.threshold)
        self.update_classes()

    def update_classes(self) -> None:
        """Recompute ``classes``, which is necessary after a change to the annotations."""
        table, model_class_count = self.annotations.classes, len(self.model.classes)
        used_labels = self.annotations.get_used_labels()
        labels = {label for label in used_labels if label >= model_class_count}
        labels |= self._selected_labels - (table.model_label_map.keys() - used_labels)
        self.classes = {label: table.names[label] for label in sorted(labels)}

    @property
    def object_classes(self) -> dict[int, str]:
        return {
            label: name
            for label, name in self.classes.items()
            if label < self.model.object_classes or self.is_counted(label)
        }

    @property
    def counted_classes(self) -> dict[int, str]:
        """The classes of individuals, which have a MaxN."""
        return {label: name for label, name in self.classes.items() if self.is_counted(label)}

    @property
    def cover_classes(self) -> dict[int, str]:
        if self.model.has_class_map:  # a class map has no species and no reviewers' classes
            base_labels = set(map(self.model.get_parent_label, range(len(self.model.classes))))
            return {label: name for label, name in self.classes.items() if label in base_labels}
        return self.classes if self.model.has_mask_cover else {}

    @property
    def label_count(self) -> int:
        """The number of labels, including those that are not reported."""
        return len(self.annotations.classes.names)

    @property
    def category_ids(self) -> list[int]:
        """COCO ids by label: the model's, offset if they start at 0, which CVAT reserves."""
        ids = list(self.model.class_ids)
        if not all(isinstance(class_id, int) for class_id in ids):
            ids = list(range(1, len(ids) + 1))
        offset, added_count = max(1 - min(ids), 0), self.label_count - len(ids)
        ids += range(max(ids) + 1, max(ids) + 1 + added_count)
        return [class_id + offset for class_id in ids]

    @cached_property
    def sequences(self) -> dict[str, list[File]]:
        """The files of each sequence, which is one video or one directory of photos."""
        sequences: dict[str, list[File]] = {}
        for file in self.files:
            sequences.setdefault(file.sequence_name, []).append(file)
        return sequences

    @cached_property
    def problems(self) -> dict[str, str]:
        """The reason why each incomplete file was not fully read, by file name."""
        pairs = [(file.name, text) for file in self.files if (text := self._find_problem(file))]
        for deployment in self.deployments:
            pairs += [(file.name, text) for file, text in find_missing_footage(deployment)]
        problems: dict[str, list[str]] = defaultdict(list)
        for name, text in dict.fromkeys([*pairs, *describe_unmatched_paths(self.store)]):
            problems[name].append(text)
        return {name: ", and ".join(texts) for name, texts in sorted(problems.items())}

    @property
    def unlisted_deployments(self) -> list[Deployment]:
        """The deployments that no row of the sheet lists, if there is a sheet."""
        has_sheet = bool(self.sheet["entries"])
        return [item for item in self.deployments if has_sheet and item.values is None]

    def is_counted(self, label: int) -> bool:
        return self.annotations.is_individual(label)

    def is_confirmed(self, file: File, frame_index: float) -> bool:
        """Return whether a frame's confirmation holds for the whole area and every class."""
        state = self.annotations.states[file].get(frame_index)
        if state is None or not state.confirmations:
            return False
        if None not in state.windows:  # the area may have grown since
            frame = next(
                self.store.iterate_frames(
                    file, math.inf, first=int(frame_index), last=int(frame_index)
                )
            )
            if not state.is_window_confirmed(self.geometry.find_partial_window(file, frame)):
                return False
        return not any(map(self.is_counted, state.hidden_labels & self._selected_labels))

    def get_confirming_authors(self, file: File, frame_index: float) -> str:
        """Return the names of those who confirmed a frame, or "" if it is not confirmed."""
        if not self.is_confirmed(file, frame_index):
            return ""
        changes = self.annotations.states[file][frame_index].confirmations
        return "; ".join(sorted({change.author for change in changes}))

    def is_pending(self, file: File) -> bool:
        """Return whether a deployment includes frames of ``file`` that are not yet processed."""
        processed_spans = file.completed_spans if file.state == FileState.DONE else []
        return not all(
            any(first <= span.first and span.end <= end for first, end in processed_spans)
            for span in self.spans[file]
        )

    def is_read_in_full(self, deployment: Deployment) -> bool:
        """Return whether the whole requested span of ``deployment`` has been analysed."""
        return not (
            any(entry["deployment"] == deployment.name for entry in self.sheet["unmatched"])
            or any(find_missing_footage(deployment))
            or any(self._find_problem(segment.file) for segment in deployment.segments)
        )

    def is_in_deployment(self, file: File, frame_index: float) -> bool:
        return any(span.first <= frame_index < span.end for span in self.spans[file])

    def get_labels_except(self, labels: Collection[int]) -> list[int]:
        """Return the model's labels that are not in ``labels``."""
        return [label for label in range(len(self.model.classes)) if label not in labels]

    def iterate_frames(
        self, file: File, with_masks: bool = True, with_unsampled: bool = False
    ) -> Iterator[Frame]:
        """Yield the frames of ``file`` that are in a deployment, with their reported detections.

        Args:
            with_masks: ``False`` is faster, but omits the polygons and the cover of masks.
            with_unsampled: include the annotated frames that lie between samples.
        """
        frames: Iterable[Frame] = self.store.iterate_frames(file, self.threshold, with_masks)
        if with_unsampled:
            indices = sorted(index for index in self.annotations.states[file] if index % 1)
            unsampled = [self.get_stored_frame(file, index) for index in indices]
            frames = heapq.merge(frames, unsampled, key=lambda frame: frame.index)
        for frame in frames:
            if self.is_in_deployment(file, frame.index):
                yield self.to_reported_frame(file, frame, with_masks)

    def iterate_frame_metadata(self, file: File) -> Iterator[Frame]:
        """Yield the frames of :meth:`iterate_frames` without their detections."""
        frames = self.store.iterate_frames(file, math.inf)
        return (frame for frame in frames if self.is_in_deployment(file, frame.index))

    def get_stored_frame(self, file: File, frame_index: float) -> Frame:
        if (frame := self.annotations.find_stored_frame(file, frame_index)) is None:
            raise IndexError(f"{file.name} has no frame {frame_index}")
        return frame

    def get_reported_frame(self, file: File, frame_index: float) -> Frame:
        return self.to_reported_frame(file, self.get_stored_frame(file, frame_index))

    def to_reported_frame(
        self, file: File, frame: Frame, with_masks: bool = True, class_map: bytes | None = None
    ) -> Frame:
        """Return a copy of a stored frame with only its reported detections, and their cover.

        Args:
            class_map: that of a frame that is not stored yet.
        """
        detections = self._select_detections(file, frame)
        reported_frame = replace(frame, detections=detections)
        if window := self.geometry.find_partial_window(file, frame):
            is_in_area = partial(self.is_in_area, file, frame)
            reported_frame.detections = list(filter(is_in_area, detections))
            if with_masks and self.model.has_cover and frame.is_sampled:
                cover = self._compute_window_cover(file, frame, window, class_map)
                reported_frame.cover, reported_frame.opaque_pixel_count = cover
        elif with_masks and self.model.has_mask_cover:
            # The stored cover is that of all stored masks, and is more exact than their polygons.
            has_all_masks = self.threshold == self.settings.min_stored_score
            if not (frame.cover and has_all_masks and not self._is_corrected(file, frame)):
                reported_frame.cover = compute_mask_cover(detections, frame)
        return reported_frame

    def is_in_area(self, file: File, frame: Frame, detection: Detection) -> bool:
        """Return whether a detection is in the annotation area: an animal's centre must be."""
        window = self.geometry.find_partial_window(file, frame)
        return is_centre_in_window(detection.box, window) or not self.is_counted(detection.label)

    def load_frame_classes(
        self, file: File, frame: Frame, class_map: bytes | None = None
    ) -> FrameClasses:
        """Return the classes of a stored frame's pixels, from which its cover is computed."""
        if not self.model.has_class_map:
            masks = self._select_detections(file, frame) if self.model.has_mask_cover else []
            return FrameClasses(replace(frame, detections=masks), None, is_exhaustive=False)
        if self.model.object_classes and class_map is None:
            class_map = self.store.get_class_map(file, frame.index)
        return FrameClasses(frame, class_map, is_exhaustive=True)

    def _is_corrected(self, file: File, frame: Frame) -> bool:
        layer = self.annotations
        return frame.index in layer.states[file] or bool(layer.classes.model_label_map)

    def _select_detections(self, file: File, frame: Frame) -> list[Detection]:
        if self._is_corrected(file, frame):
            animals = self.annotations.get_state(file, frame).counted_animals
            detections = [item.detection for item in animals]
        else:
            detections = [item for item in frame.detections if item.score >= self.threshold]
        detections = [detection for detection in detections if detection.label in self.classes]
        return sorted(detections, key=lambda detection: (detection.label, -detection.score))

    def _compute_window_cover(
        self, file: File, frame: Frame, window: Window, class_map: bytes | None
    ) -> tuple[dict[int, float], int]:
        key = file, frame.index
        if (result := self._window_covers.get(key)) is None:
            result = self.load_frame_classes(file, frame, class_map).compute_cover(window)
            if self.model.has_class_map and class_map is None:  # no annotation changes a class map
                self._window_covers[key] = result
        return result

    def get_seconds(self, file: File, frame_index: float) -> float | None:
        """Return a frame's time in its video, or ``None`` for a photo."""
        return round(frame_index / self.settings.fps, 6) if file.is_video else None

    def _find_problem(self, file: File) -> str | None:
        causes = [file.problem] if file.problem else []
        indices = [
            index
            for index in self.store.get_corrupt_indices(file)
            if self.is_in_deployment(file, index)
        ]
        if indices:
            gaps = np.split(np.array(indices), np.flatnonzero(np.diff(indices) > 1) + 1)
            fps = self.settings.fps
            spans = [f"from {gap[0] / fps:g} to {(gap[-1] + 1) / fps:g} s" for gap in gaps[:3]]
            suffix = f" and in {len(gaps) - 3} other places" if len(gaps) > 3 else ""
            causes.insert(0, f"is damaged {', '.join(spans)}{suffix}, where no frame was sampled")
        if self.is_pending(file) and not file.problem:
            causes.append("has not been read to its end: run `undersea predict` on it again")
        return ", and ".join(causes) or None
