"""Apply a frame's annotations to the detections of any model, by matching their boxes.

The order is: the edits that the latest confirmation had seen, that confirmation, then all other
edits. The frame is confirmed if the result equals every confirmation that no later one had seen.
So a later edit, the undo of an earlier one, and a colleague's dissent all reopen it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, starmap

import numpy as np

from ...geometry import Box, Window, compute_box_ious, match_greedily
from ...inference import Detection
from .names import ClassTable
from .records import (
    Action,
    Annotation,
    Change,
    Confirmation,
    Edit,
    Shape,
    contains_window,
    is_centre_in_window,
)

MIN_MATCH_IOU = 0.3  # of two boxes of one animal
_MIN_DELETION_IOU = 0.5  # stricter, since a wrong match would hide an animal

Entry = tuple[Change, Annotation]


@dataclass(eq=False, slots=True)
class Animal:
    """A detection or a drawn box, with the annotations applied."""

    detection: Detection
    is_counted: bool
    model_label: int | None = None  # None if the model did not detect it
    is_deleted: bool = False
    is_outlined: bool = False  # a person drew its polygons
    named_by: str | None = None
    added_by: str | None = None


@dataclass
class FrameState:
    """A frame with its annotations applied.

    Attributes:
        animals: those that are not deleted, whether or not they are counted.
        confirmations: the changes that confirm the frame. It is empty unless all of them hold.
        hidden_labels: the classes that no confirmation covers.
        windows: the annotation area of each of ``confirmations``.
        is_reopened: the frame has a confirmation that does not hold.
        disputed_counts: if it is reopened, the highest count that was confirmed, by label.
        unmatched: the edits whose animal the model did not detect.
    """

    animals: list[Animal]
    confirmations: list[Change] = field(default_factory=list)
    hidden_labels: frozenset[int] = frozenset()
    windows: Sequence[Window | None] = ()
    is_reopened: bool = False
    disputed_counts: Mapping[int, int] = field(default_factory=dict)
    unmatched: list[tuple[Change, Edit]] = field(default_factory=list)

    @property
    def counted_animals(self) -> list[Animal]:
        return [animal for animal in self.animals if animal.is_counted]

    def is_window_confirmed(self, window: Window | None) -> bool:
        """Return whether a confirmation holds, and covers all of an annotation area."""
        return any(contains_window(confirmed, window) for confirmed in self.windows)


class FrameReplay:
    """Computes the state of one frame. ``is_individual`` is false for the labels of cover."""

    def __init__(
        self,
        detections: Iterable[Detection],
        threshold: float,
        classes: ClassTable,
        is_individual: Callable[[int], bool],
    ) -> None:
        self.classes, self.is_individual, label_map = (
            classes,
            is_individual,
            classes.model_label_map,
        )
        self.animals = [
            Animal(
                item._replace(label=label_map[item.label]) if item.label in label_map else item,
                item.score >= threshold,
                item.label,
            )
            for item in detections
        ]
        self.unmatched: list[tuple[Change, Edit]] = []

    def run(self, entries: Sequence[Entry]) -> FrameState:
        """Apply ``entries``, which are in the order of their changes and include undone ones."""
        all_edits = [(change, item) for change, item in entries if isinstance(item, Edit)]
        edits = [(change, edit) for change, edit in all_edits if change.is_active]
        undone_ids = {change.id for change, _ in all_edits if not change.is_active}
        active = [
            (change, item)
            for change, item in entries
            if isinstance(item, Confirmation) and change.is_active
        ]
        valid = [(change, item) for change, item in active if undone_ids.isdisjoint(item.basis)]
        if valid:
            seen_ids = {valid[-1][0].id, *valid[-1][1].basis}
            self._apply_edits(entry for entry in edits if entry[0].id in seen_ids)
            self._apply_confirmation(*valid[-1])
            edits = [entry for entry in edits if entry[0].id not in seen_ids]
            self.unmatched = []  # the confirmation supersedes them
        self._apply_edits(edits)

        superseded_ids = {change_id for _, item in valid for change_id in item.basis}
        current = [entry for entry in valid if entry[0].id not in superseded_ids]
        animals = [animal for animal in self.animals if not animal.is_deleted]
        state = FrameState(animals, unmatched=self.unmatched)
        if current and all(self._is_satisfied(*entry) for entry in current):
            state.confirmations = [change for change, _ in current]
            state.windows = [item.window for _, item in current]
            state.hidden_labels = frozenset.intersection(*starmap(self._get_hidden_labels, current))
        elif active:
            counts = Counter[int]()
            for change, item in active:
                if change.id not in superseded_ids:
                    counts |= Counter(self._get_confirmed_labels(change, item))
            state.is_reopened, state.disputed_counts = True, counts
        return state

    def _apply_edits(self, entries: Iterable[tuple[Change, Edit]]) -> None:
        for (change, action), group in groupby(entries, lambda entry: (entry[0], entry[1].action)):
            edits = [edit for _, edit in group]
            neighbours = list(dict.fromkeys(box for edit in edits for box in edit.neighbours))
            matches = self._match_shapes(
                change, [edit.target for edit in edits], neighbours, action
            )
            for edit, animal in zip(edits, matches, strict=True):
                if animal is None and action != Action.ADD:
                    self.unmatched.append((change, edit))
                if animal or action not in (Action.NAME, Action.DELETE):
                    self._apply_edit(change, edit, animal or self._add_animal(change, edit.target))

    def _apply_edit(self, change: Change, edit: Edit, animal: Animal) -> None:
        action, shape = edit.action, edit.outcome
        if action in (Action.NAME, Action.ADD):
            label = self.classes.get_label(shape.name, change.time)
            animal.detection, animal.named_by = (
                animal.detection._replace(label=label),
                change.author,
            )
        if action == Action.ADD and not animal.is_counted:
            animal.detection = animal.detection._replace(track=shape.track)
            animal.added_by = change.author
        if action in (Action.ADD, Action.MOVE):
            _set_geometry(animal, shape)
        if action != Action.NAME:
            animal.is_deleted = action == Action.DELETE
            animal.is_counted = not animal.is_deleted

    def _apply_confirmation(self, change: Change, confirmation: Confirmation) -> None:
        matches = self._match_shapes(change, confirmation.animals)
        for animal in self._select_covered_animals(change, confirmation):
            animal.is_counted = False
        for shape, match in zip(confirmation.animals, matches, strict=True):
            animal = match or self._add_animal(change, shape)
            if animal.detection.box != shape.box:
                _set_geometry(animal, shape)
            label = self.classes.get_label(shape.name, change.time)
            animal.detection = animal.detection._replace(label=label)
            animal.is_counted, animal.is_deleted = True, False

    def _is_satisfied(self, change: Change, confirmation: Confirmation) -> bool:
        animals = self._select_covered_animals(change, confirmation)
        labels = self._get_confirmed_labels(change, confirmation)
        return are_same_animals(
            list(zip(labels, (shape.box for shape in confirmation.animals), strict=True)),
            [(animal.detection.label, animal.detection.box) for animal in animals],
        )

    def _get_confirmed_labels(self, change: Change, confirmation: Confirmation) -> list[int]:
        return [self.classes.get_label(shape.name, change.time) for shape in confirmation.animals]

    def _select_covered_animals(self, change: Change, confirmation: Confirmation) -> list[Animal]:
        """Return the counted animals in the classes and the area of ``confirmation``."""
        hidden = self._get_hidden_labels(change, confirmation)
        return [
            animal
            for animal in self.animals
            if animal.is_counted
            and animal.detection.label not in hidden
            and self.is_individual(animal.detection.label)
            and is_centre_in_window(animal.detection.box, confirmation.window)
        ]

    def _get_hidden_labels(self, change: Change, confirmation: Confirmation) -> frozenset[int]:
        labels = (
            self.classes.find_label(name, change.time) for name in confirmation.hidden_classes
        )
        return frozenset(label for label in labels if label is not None)

    def _add_animal(self, change: Change, shape: Shape) -> Animal:
        detection_id = -(int(change.id[:8], 16) * 2**16 + len(self.animals))
        label = self.classes.get_label(shape.name, change.time)
        detection = shape.to_detection(label, detection_id, shape.track)
        self.animals.append(animal := Animal(detection, False, is_outlined=shape.is_outlined))
        return animal

    def _match_shapes(
        self,
        change: Change,
        shapes: Sequence[Shape],
        neighbours: Sequence[Box] = (),
        action: Action | None = None,
    ) -> list[Animal | None]:
        """Match one to one: first by equal boxes, then by overlap, preferring counted animals."""
        by_box = defaultdict(list)
        for animal in self.animals:
            by_box[animal.detection.box].append(animal)

        def pop_equal(box: Box, label: int | None = None) -> Animal | None:
            by_box[box].sort(key=lambda item: (item.detection.label == label, item.is_counted))
            return by_box[box].pop() if by_box[box] else None

        labels = [self.classes.find_label(shape.name, change.time) for shape in shapes]
        boxes = [shape.box for shape in shapes]
        if action == Action.ADD:  # a new animal is none of its neighbours, even with an equal box
            neighbours = [box for box in neighbours if pop_equal(box) is None]
        matches = list(map(pop_equal, boxes, labels))
        if not (indices := [index for index, match in enumerate(matches) if match is None]):
            return matches
        if action != Action.ADD:
            targets = set(boxes)
            neighbours = [box for box in neighbours if box not in targets and not pop_equal(box)]

        candidates = [animal for animals in by_box.values() for animal in animals]
        rows = [*(boxes[index] for index in indices), *neighbours]
        ious = compute_box_ious(rows, [animal.detection.box for animal in candidates])
        is_individual = [self.is_individual(animal.detection.label) for animal in candidates]
        for row, index in enumerate(indices):
            expected = (label := labels[index]) is None or self.is_individual(label)
            ious[row] *= np.equal(is_individual, expected)
        min_iou = _MIN_DELETION_IOU if action == Action.DELETE else MIN_MATCH_IOU
        priorities = (ious >= min_iou) * (ious + [animal.is_counted for animal in candidates])
        for row, column in match_greedily(priorities, min_iou):
            if row < len(indices):
                matches[indices[row]] = candidates[column]
        return matches


def are_same_animals(
    first: Sequence[tuple[int | None, Box]], second: Sequence[tuple[int | None, Box]]
) -> bool:
    """Return whether two lists of labelled boxes match one to one."""
    if len(first) != len(second):
        return False
    ious = compute_box_ious([box for _, box in first], [box for _, box in second])
    ious *= np.equal.outer(*(np.array([label for label, _ in pairs]) for pairs in (first, second)))
    return set(first) == set(second) or len(match_greedily(ious, MIN_MATCH_IOU)) == len(first)


def _set_geometry(animal: Animal, shape: Shape) -> None:
    old = animal.detection
    animal.detection = shape.to_detection(old.label, old.id, old.track)
    animal.is_outlined = shape.is_outlined
