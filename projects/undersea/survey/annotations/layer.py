"""A survey's annotations in memory, applied to its frames."""

import hashlib
import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ...geometry import Box, Window, compute_box_ious
from ..store import ChangeRow, File, Frame, Store
from .names import ClassTable
from .records import (
    Action,
    Annotation,
    Change,
    ClassRename,
    Confirmation,
    Edit,
    FrameKey,
    Shape,
    is_centre_in_window,
)
from .replay import MIN_MATCH_IOU, Animal, Entry, FrameReplay, FrameState
from .track_linking import link_tracks

FrameId = tuple[File, float]  # with the index of a frame, which is fractional between samples


class AnnotationLayer:
    """Reads and writes the changes of a store, and caches the state of each annotated frame.

    Attributes:
        changes: by id, including those that are undone.
        states: by file and frame index, for the stored frames that have annotations.
    """

    def __init__(self, store: Store, files: Sequence[File], threshold: float) -> None:
        self.store, self.threshold = store, threshold
        self.model, self.fps = store.model, store.settings.fps
        self.classes = ClassTable(self.model.classes)
        self.changes: dict[str, Change] = {}
        self.states: dict[File, dict[float, FrameState]] = defaultdict(dict)
        self.reopened_frames: set[FrameId] = set()
        self._row_ids: list[str] = []  # of all changes and undos, in the order of their arrival
        self._entries: dict[FrameKey, list[Entry]] = defaultdict(list)
        self._unsampled_indices: dict[File, set[float]] = defaultdict(set)  # ever annotated
        self._label_uses = Counter[tuple[int, int | None]]()  # by label and the model's label
        self._frame_rates = store.get_frame_rates()
        # Files with the same pixels share their annotations.
        self._aliases = store.get_pixel_digests()
        self._files_by_content: dict[str, list[File]] = defaultdict(list)
        for file in files:
            content = self._aliases[file.fallback_key] = self._resolve_content(file.content_key)
            self._files_by_content[content].append(file)

        rows = store.get_changes()
        self._row_ids = [row.id for row in rows]
        rows.sort(key=lambda row: (row.time, row.id))
        for row in rows:
            if row.target is None:
                self._index_change(Change.from_row(row))
        for row in rows:
            if row.target is not None:
                self.changes[row.target].is_active = not row.is_undo
        self._load_classes()
        self._update_states(list(self._entries))

    # Frames

    def get_key(self, file: File, frame_index: float) -> FrameKey:
        position = 1000 * frame_index / self.fps if file.is_video else frame_index
        return FrameKey(file.content_key, round(position))

    def find_frames(self, key: FrameKey) -> list[FrameId]:
        """Return the frame for ``key`` in each of the survey's files that has its content."""
        files = self._files_by_content.get(self._resolve_content(key.content), ())
        return [(file, self.to_frame_index(file, key.position)) for file in files]

    def to_frame_index(self, file: File, position: int) -> float:
        """Invert :meth:`get_key`. The result is an ``int`` unless it lies between samples."""
        if not file.is_video:
            return position
        index = position * self.fps / 1000
        is_sample = self.get_key(file, round(index)).position == position
        return round(index) if is_sample else round(index, 6)

    def find_stored_frame(self, file: File, frame_index: float) -> Frame | None:
        """Return a frame as the model left it. One between samples has no detections."""
        sample_index = math.floor(frame_index)
        frame = next(self.store.iterate_frames(file, first=sample_index, last=sample_index), None)
        if frame is None or sample_index == frame_index:
            return frame
        rate = self._frame_rates.get(file.content_key)
        milliseconds = self.get_key(file, frame_index).position + 1  # as in `VideoReader.read`
        index_in_video = rate and math.floor(milliseconds * rate / 1000)
        return Frame(frame_index, frame.height, frame.width, index_in_video)  # type: ignore[arg-type]

    def save_frame_rate(self, content: str, rate: float) -> None:
        """Record a video's native rate, which numbers the frames between its samples."""
        if content not in self._frame_rates:
            self._frame_rates[content] = rate
            self.store.add_frame_rates({content: rate})

    def get_entries(self, file: File, frame_index: float) -> list[Entry]:
        """Return a frame's annotations in order, each with its change, which may be undone."""
        return self._entries.get(self._resolve_key(self.get_key(file, frame_index)), [])

    def get_state(self, file: File, frame: Frame) -> FrameState:
        state = self.states[file].get(frame.index)
        return state or self.replay_frame(frame, self.get_entries(file, frame.index))

    def replay_frame(
        self, frame: Frame, entries: Sequence[Entry], threshold: float | None = None
    ) -> FrameState:
        threshold = self.threshold if threshold is None else threshold
        replay = FrameReplay(frame.detections, threshold, self.classes, self.is_individual)
        return replay.run(entries)

    def list_track_frames(self, file: File, track: int) -> list[float]:
        """Return the indices of the stored or annotated frames that may contain ``track``."""
        if track < 0:  # a person drew it
            return list(self.states[file])
        samples = self.store.get_track_indices(file, track)
        adjacent = {index + step for index in samples for step in (-1, 0)}
        unsampled = (index for index in self._unsampled_indices[file] if int(index) in adjacent)
        return [*samples, *sorted(index for index in unsampled if index in self.states[file])]

    def iterate_states(self) -> Iterator[tuple[File, float, FrameState]]:
        for file, states in list(self.states.items()):
            yield from ((file, index, states[index]) for index in sorted(states))

    # Classes

    def is_individual(self, label: int) -> bool:
        return label >= len(self.model.classes) or self.model.is_counted(label)

    def get_used_labels(self) -> set[int]:
        """Return the labels of the counted animals in annotated frames, and of renamed classes."""
        return {label for label, _ in +self._label_uses} | {*self.classes.model_label_map.values()}

    def get_parent_labels(self, label: int) -> set[int]:
        """Return the model's classes whose detections reviewers have given ``label``."""
        return {
            self.model.get_parent_label(model_label)
            for used_label, model_label in +self._label_uses
            if used_label == label and model_label is not None
        }

    # Building annotations

    def to_shape(self, animal: Animal, with_mask: bool = True) -> Shape:
        item = animal.detection
        shape = Shape(self.classes.names[item.label], item.box)
        if not with_mask:
            return shape
        track = item.track if (item.track or 0) < 0 else None
        return Shape(
            *shape[:2], item.polygons.text, item.area, item.score, track, animal.is_outlined
        )

    def make_edit(
        self,
        key: FrameKey,
        state: FrameState,
        action: Action,
        target: Animal | Shape,
        result: Shape | None = None,
    ) -> Edit:
        """Return an edit of ``target``, which is an animal of ``state`` or a shape to add."""
        boxes = [item.detection.box for item in state.counted_animals if item is not target]
        if isinstance(target, Animal):
            target = self.to_shape(target, with_mask=action == Action.ACCEPT)
        return Edit(key, action, target, select_neighbours(target.box, boxes), result)

    def make_confirmation(
        self,
        file: File,
        frame_index: float,
        state: FrameState,
        hidden_labels: Collection[int],
        window: Window | None,
    ) -> Confirmation:
        """Return a confirmation of ``state`` in ``window``. Confirmed classes stay confirmed."""
        hidden = set(hidden_labels)
        if state.is_window_confirmed(window):
            hidden &= state.hidden_labels
        shapes = [
            self.to_shape(animal)
            for animal in state.counted_animals
            if self.is_individual(label := animal.detection.label)
            and label not in hidden
            and is_centre_in_window(animal.detection.box, window)
        ]
        basis = {change.id for change, _ in self.get_entries(file, frame_index) if change.is_active}
        names = [self.classes.names[label] for label in sorted(hidden)]
        return Confirmation(self.get_key(file, frame_index), shapes, names, sorted(basis), window)

    # Changes

    def add_change(self, author: str, summary: str, annotations: Sequence[Annotation]) -> Change:
        """Commit a change, and apply it."""
        rows = [annotation.to_row() for annotation in annotations]
        row = self._commit_row(ChangeRow("", "", author, summary, rows))
        self._index_change(change := Change(row.id, row.time, author, summary, list(annotations)))
        self.classes.register_names(change)
        self._apply_change(change)
        return change

    def set_active(self, change: Change, is_active: bool, author: str) -> None:
        """Commit the undo or the redo of ``change``, and apply it."""
        summary = "redo" if is_active else "undo"
        self._commit_row(ChangeRow("", "", author, summary, [], change.id, not is_active))
        change.is_active = is_active
        self._load_classes()
        self._apply_change(change)

    def get_affected_frames(self, change: Change) -> list[FrameId]:
        keys = dict.fromkeys(item.frame for item in change.annotations if item.frame)
        return [frame for key in keys for frame in self.find_frames(key)]

    @property
    def active_changes(self) -> list[Change]:
        changes = (change for change in self.changes.values() if change.is_active)
        return sorted(changes, key=lambda change: change.sort_key)

    @property
    def is_current(self) -> bool:
        """Whether no other process has added a change since this layer was loaded."""
        return self.store.count_changes() == len(self._row_ids)

    @property
    def revision(self) -> str | None:
        """Identifies the changes so far in an exported file, or is ``None`` without any."""
        return self._list_revisions()[-1] if self.active_changes else None

    def get_changes_at(self, revision: str | None) -> dict[str, Change]:
        """Return the changes as they were at ``revision``, or none if this survey never had it."""
        revisions, changes = self._list_revisions(), dict[str, Change]()
        row_count = revisions.index(revision) if revision in revisions else 0
        rows = self.store.get_changes(with_annotations=False)[:row_count]
        changes |= {
            row.id: replace(self.changes[row.id], is_active=True) for row in rows if not row.target
        }
        for row in sorted(rows, key=lambda row: (row.time, row.id)):
            if row.target is not None:
                changes[row.target].is_active = not row.is_undo
        return changes

    def _list_revisions(self) -> list[str]:
        """Return a hash of each prefix of the log, from the empty one."""

        def extend_hash(digest: str, row_id: str) -> str:
            return hashlib.sha256((digest + row_id).encode()).hexdigest()[:16]

        return list(accumulate(self._row_ids, extend_hash, initial=""))

    def _commit_row(self, row: ChangeRow) -> ChangeRow:
        row = self.store.commit_change(row)
        self._row_ids.append(row.id)
        return row

    def _index_change(self, change: Change) -> None:
        self.changes[change.id] = change
        for annotation in change.annotations:
            if annotation.frame is not None:
                entries = self._entries[self._resolve_key(annotation.frame)]
                insort(entries, (change, annotation), key=lambda entry: entry[0].sort_key)

    def _load_classes(self) -> None:
        self.classes.load_renames(changes := self.active_changes)
        for change in changes:
            self.classes.register_names(change)

    def _apply_change(self, change: Change) -> None:
        if any(isinstance(annotation, ClassRename) for annotation in change.annotations):
            self._load_classes()
            self._update_states(list(self._entries))
        else:
            self._update_states({item.frame for item in change.annotations if item.frame})

    def _update_states(self, keys: Iterable[FrameKey]) -> None:
        for file, index in (frame for key in keys for frame in self.find_frames(key)):
            if (previous := self.states[file].pop(index, None)) is not None:
                self._label_uses.subtract(_list_label_uses(previous))
            self.reopened_frames.discard((file, index))
            entries = self.get_entries(file, index)
            is_annotated = any(change.is_active for change, _ in entries)
            if is_annotated and (frame := self.find_stored_frame(file, index)):
                state = self.states[file][index] = self.replay_frame(frame, entries)
                self._label_uses.update(_list_label_uses(state))
                if state.is_reopened:
                    self.reopened_frames.add((file, index))
                if not frame.is_sampled:
                    state.unmatched = []  # the model has not seen this frame
                    self._unsampled_indices[file].add(index)
                    first = math.floor(index)
                    samples = self.store.iterate_frames(
                        file, with_masks=False, first=first, last=first + 1
                    )
                    link_tracks(state.animals, list(samples), index)

    def _resolve_content(self, content: str) -> str:
        return self._aliases.get(content, content)

    def _resolve_key(self, key: FrameKey) -> FrameKey:
        return FrameKey(self._resolve_content(key.content), key.position)


def select_neighbours(box: Box, other_boxes: Sequence[Box]) -> list[Box]:
    """Return those of ``other_boxes`` that a matcher could confuse with ``box``."""
    ious = compute_box_ious(box, other_boxes)[0].tolist()
    return [other for other, iou in zip(other_boxes, ious, strict=True) if iou >= MIN_MATCH_IOU / 2]


def _list_label_uses(state: FrameState) -> list[tuple[int, int | None]]:
    return [(animal.detection.label, animal.model_label) for animal in state.counted_animals]
