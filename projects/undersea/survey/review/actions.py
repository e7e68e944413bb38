"""Convert a reviewer's actions on the page into annotations."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile
from typing import NamedTuple

from ...errors import InputError
from ...formatting import format_count
from ...geometry import Box, Polygons, compute_box_ious
from ..annotations import (
    Action,
    Animal,
    Annotation,
    ClassRename,
    FrameState,
    Shape,
    sanitize_class_name,
)
from ..annotations.layer import FrameId
from ..corrections.box_to_mask import clip_box_to_frame, estimate_mask, track_box
from ..frame_cache import FrameCache
from ..results import Results
from ..store import File
from .interpolation import interpolate_state

_MAX_PROPOSED_FRAMES = 12  # in each direction from a box that a reviewer drew
_DUPLICATE_IOU = 0.4  # above which a tracked box duplicates a counted detection
_STALE_MESSAGE = "this was changed by another tab or command, so nothing was saved: check it again"


class Target(NamedTuple):
    """An animal on the page. ``name`` is the one that was displayed, if it is to be checked."""

    file: File
    frame_index: float
    id: int
    name: str | None = None


class Draft(NamedTuple):
    """A change that is not stored yet."""

    summary: str
    annotations: Sequence[Annotation]


_Request = tuple[Action, Animal | Shape, Shape | None]  # the arguments of `make_edit`


class ChangeBuilder:
    """Drafts the change for one action of the page. No method modifies the survey."""

    def __init__(self, results: Results, frame_cache: FrameCache) -> None:
        self.results, self.layer, self.frame_cache = results, results.annotations, frame_cache
        self._states: dict[FrameId, FrameState] = {}
        self._requests: dict[FrameId, list[_Request]] = defaultdict(list)

    def delete_animals(self, targets: Sequence[Target], whole_track: bool) -> Draft:
        animals, skipped_count = self._expand_targets(targets, whole_track, skip_confirmed=True)
        for animal, frame in animals.items():
            self._requests[frame].append((Action.DELETE, animal, None))
        summary = f"deleted {format_count(len(animals), 'detection')}"
        if skipped_count:
            summary += f", and left {skipped_count} in frames that are confirmed"
        return self._build_draft(summary)

    def accept_animals(self, targets: Sequence[Target], whole_track: bool) -> Draft:
        animals, _ = self._expand_targets(targets, whole_track, skip_confirmed=True)
        for animal, frame in animals.items():
            self._requests[frame].append((Action.ACCEPT, animal, None))
        return self._build_draft(f"accepted {format_count(len(animals), 'detection')}")

    def name_animals(self, targets_by_name: dict[str, list[Target]], whole_track: bool) -> Draft:
        """Assign class names. This also accepts the targets, but not the rest of their tracks."""
        animal_count, names = 0, list(map(self._validate_class_name, targets_by_name))
        for name, targets in zip(names, targets_by_name.values(), strict=True):
            for target in targets:
                self._requests[target[:2]].append((Action.ACCEPT, self.get_animal(target), None))
            animals, _ = self._expand_targets(targets, whole_track, skip_confirmed=False)
            for animal, frame in animals.items():
                result = Shape(name, animal.detection.box)
                self._requests[frame].append((Action.NAME, animal, result))
            animal_count += len(animals)
        return self._build_draft(
            f"named {format_count(animal_count, 'detection')} {', '.join(names)}"
        )

    def move_animal(self, target: Target, box: Box) -> Draft:
        shape = self.layer.to_shape(animal := self.get_animal(target))
        result = self._make_shape(target[:2], shape.name, box, shape.track)
        self._requests[target[:2]].append((Action.MOVE, animal, result))
        return self._build_draft(f"moved the box of a {shape.name}")

    def add_animal(self, file: File, frame_index: float, box: Box, name: str) -> Draft:
        name, track = self._validate_class_name(name), -1 - secrets.randbits(48)
        shape = self._make_shape((file, frame_index), name, box, track if file.is_video else None)
        self._requests[file, frame_index].append((Action.ADD, shape, None))
        return self._build_draft(f"added {name}")

    def extend_track(self, target: Target, boxes: dict[int, Box]) -> Draft:
        """Add an animal to other frames, by the boxes of :meth:`propose_boxes`."""
        original = self.layer.to_shape(self.get_animal(target))
        for index, box in boxes.items():
            shape = self._make_shape((target.file, index), original.name, box, original.track)
            self._requests[target.file, index].append((Action.ADD, shape, None))
        return self._build_draft(f"added {original.name} to {format_count(len(boxes), 'frame')}")

    def rename_class(self, old_name: str, raw_name: str) -> Draft:
        if self.layer.classes.find_label(old_name) not in self.results.counted_classes:
            raise InputError(_STALE_MESSAGE)
        name = self._validate_class_name(raw_name)
        return Draft(f"renamed {old_name} to {name} everywhere", [ClassRename(old_name, name)])

    def confirm_frame(self, file: File, frame_index: float, displayed: Sequence[Target]) -> Draft:
        """Confirm a frame, if its counted animals are still exactly those ``displayed``."""
        animals = {item for item in self.get_animals(file, frame_index) if item.is_counted}
        if animals != set(map(self.get_animal, displayed)):
            raise InputError(_STALE_MESSAGE)
        hidden = self.results.get_labels_except(
            self.results.settings.get_reported_labels(self.results.model)
        )
        state = self.get_state(file, frame_index)
        stored = self.results.get_stored_frame(file, frame_index)
        window = self.results.geometry.find_partial_window(file, stored)
        confirmation = self.layer.make_confirmation(file, frame_index, state, hidden, window)
        return Draft("confirmed a frame", [confirmation])

    def propose_boxes(self, target: Target) -> dict[int, Box]:
        """Track an animal through the nearby samples, and return its box by frame index."""
        box = self.get_animal(target).detection.box
        pairs = (pair for step in (-1, 1) for pair in self._track_box(*target[:2], box, step))
        return dict(sorted(pairs)) if target.file.is_video else {}

    def get_state(self, file: File, frame_index: float) -> FrameState:
        if (file, frame_index) not in self._states:
            state = self.layer.states[file].get(frame_index)
            if state is None and frame_index % 1:
                state = interpolate_state(self.results, file, frame_index)
            elif state is None:
                state = self.layer.get_state(file, self.results.get_stored_frame(file, frame_index))
            self._states[file, frame_index] = state
        return self._states[file, frame_index]

    def get_animals(self, file: File, frame_index: float) -> list[Animal]:
        """Return a frame's animals of the reported classes, including those with low scores."""
        results, model_class_count = self.results, len(self.results.model.classes)
        animals = self.get_state(file, frame_index).animals
        if results.geometry.has_areas:
            frame = results.get_stored_frame(file, frame_index)
            animals = [item for item in animals if results.is_in_area(file, frame, item.detection)]
        return [
            animal
            for animal in animals
            if (label := animal.detection.label) >= model_class_count
            or (label in results.classes and results.is_counted(label))
        ]

    def get_animal(self, target: Target) -> Animal:
        for animal in self.get_animals(*target[:2]):
            name = self.layer.classes.names[animal.detection.label]
            if animal.detection.id == target.id and target.name in (None, name):
                return animal
        raise InputError(_STALE_MESSAGE)

    def _build_draft(self, summary: str) -> Draft:
        annotations = []
        for (file, index), requests in self._requests.items():
            key, state = self.layer.get_key(file, index), self.get_state(file, index)
            requests.sort(key=lambda request: request[0])  # equal actions are matched together
            if index % 1 and index not in self.layer.states[file]:
                # The interpolated animals exist only on the page until this first edit.
                accepted = {item for action, item, _ in requests if action == Action.ACCEPT}
                others = (item for item in state.counted_animals if item not in accepted)
                requests[:0] = [(Action.ACCEPT, animal, None) for animal in others]
            annotations += [self.layer.make_edit(key, state, *request) for request in requests]
        return Draft(summary, annotations)

    def _expand_targets(
        self, targets: Iterable[Target], whole_track: bool, skip_confirmed: bool
    ) -> tuple[dict[Animal, FrameId], int]:
        """Return the targets' animals or tracks, and the number skipped in confirmed frames."""
        animals: dict[Animal, FrameId] = {}
        skipped = set()
        for target in targets:
            file, detection = target.file, (first := self.get_animal(target)).detection
            animals[first] = target[:2]
            if not whole_track or detection.track is None:
                continue
            for index in self.layer.list_track_frames(file, detection.track):
                for animal in self.get_state(file, index).animals:
                    other = animal.detection
                    if (other.track, other.label) != (detection.track, detection.label):
                        continue
                    if skip_confirmed and self.results.is_confirmed(file, index):
                        skipped.add(animal)
                    else:
                        animals[animal] = file, index
        return animals, len(skipped - animals.keys())

    def _make_shape(self, frame: FrameId, name: str, box: Box, track: int | None) -> Shape:
        if (clipped := clip_box_to_frame(box, self.results.get_stored_frame(*frame))) is None:
            raise InputError("the box must cover at least one pixel of the image")
        if not self.results.model.has_mask_cover:
            return Shape(name, clipped, track=track)
        mask = estimate_mask(self.frame_cache.find_image(*frame), clipped)
        return Shape(name, clipped, Polygons.trace(mask).text, mask.area, track=track)

    def _track_box(
        self, file: File, frame_index: float, box: Box, step: int
    ) -> Iterator[tuple[int, Box]]:
        """Yield frame indices and boxes, until tracking fails or reaches a counted animal."""
        results = self.results
        if (image := self.frame_cache.find_image(file, frame_index)) is None:
            return

        def is_editable(index: int) -> bool:
            exists = results.store.has_frame(file, index) and results.is_in_deployment(file, index)
            return exists and not results.is_confirmed(file, index)

        first_index = int(frame_index) + (0 if step < 0 and frame_index % 1 else step)
        indices = list(
            takewhile(is_editable, islice(count(first_index, step), _MAX_PROPOSED_FRAMES))
        )
        next_images = (self.frame_cache.find_image(file, index) for index in indices)
        for index, tracked_box in zip(indices, track_box(image, box, next_images), strict=False):
            boxes = [item.detection.box for item in self.get_state(file, index).counted_animals]
            if (compute_box_ious(tracked_box, boxes) > _DUPLICATE_IOU).any():
                return
            yield index, tracked_box

    def _validate_class_name(self, raw_name: str) -> str:
        model = self.results.model
        label = self.layer.classes.find_label(name := sanitize_class_name(raw_name))
        selected = self.results.settings.get_reported_labels(model)
        if label in range(len(model.classes)) and not (
            label in selected and model.is_counted(label)
        ):
            raise InputError(f"{name} is not among the classes that this survey counts")
        return name
