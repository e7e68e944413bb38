"""Convert the edits in a copy of a survey's annotation file into annotations.

The copy is compared with what was exported: the model's output, with the changes of the revision
that the file declares. Annotation tools drop that declaration, so a difference is an edit only if
no change in the survey accounts for it. An import therefore reverts nothing, and can be repeated.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...formatting import format_count
from ...geometry import Box, Polygons, Window, compute_box_ious, get_box_length, match_greedily
from ...inference import Detection
from ..annotations import (
    Action,
    Animal,
    Confirmation,
    Edit,
    FrameState,
    Shape,
    contains_window,
    is_centre_in_window,
    to_name_key,
)
from ..annotations.layer import select_neighbours
from ..annotations.replay import MIN_MATCH_IOU, are_same_animals
from ..results import Results
from ..store import File, Frame
from .annotation_readers import EditedAnnotation, EditedFile, read_edited_file
from .box_to_mask import clip_box_to_frame
from .export_settings import ExportSettings, list_export_settings
from .lost_detections import MAX_UNCHECKED_DELETIONS, ExportedDetection, find_loss_cause

_MIN_UNCHANGED_IOU = 0.75  # of boxes or masks. DIVE rounds both to integer pixels.
_MAX_SAMPLED_FRAMES = 300  # compared to identify the settings of the export
_MAX_DELETED_FRACTION = 0.5


@dataclass
class _FrameDiff:
    state: FrameState  # as exported
    window: Window | None  # the annotation area of the export
    matched: list[tuple[EditedAnnotation, Animal]]
    deleted: list[Animal]
    added: list[EditedAnnotation]


def import_edited_file(path: Path, results: Results, author: str, force: bool) -> list[str]:
    """Commit the edits in a COCO or VIAME file as one change, and return notes for the user.

    Args:
        force: import a file even if it appears to be incomplete, or of other footage.
    """
    importer = _Importer(read_edited_file(path, results), results)
    annotations = list(importer.generate_annotations())
    counts = Counter(item.action if isinstance(item, Edit) else "confirm" for item in annotations)
    if not force:
        importer.require_plausible(path, counts[Action.DELETE])
    importer.require_no_class_map_edit(path, annotations)
    notes = list(importer.generate_notes(path))
    if not annotations:
        return [*notes, f"{path} has no edit that the survey lacks, so nothing was changed."]
    results.annotations.add_change(author, f"imported {path.name}", annotations)
    summary = (
        f"{path} changed {format_count(len({item.frame for item in annotations}), 'image')}: "
        f"{counts[Action.DELETE]} detections were deleted, {counts[Action.NAME]} renamed and "
        f"{counts[Action.ADD]} added. It confirmed {format_count(counts['confirm'], 'image')}."
    )
    return [*notes, summary]


class _Importer:
    def __init__(self, edited: EditedFile, results: Results) -> None:
        self.edited, self.results, self.layer = edited, results, results.annotations
        self.seen_changes = self.layer.get_changes_at(edited.revision)
        self.is_other_model = edited.model_digest not in (None, results.model.digest)
        self.has_smaller_area = False  # than the survey has now, in any frame
        self.exported_count = self.kept_count = self.foreign_count = 0
        self.exported: list[ExportedDetection] = []  # without those that the survey has deleted
        history = list_export_settings(results, edited.threshold)
        self.settings = history[0]
        # Few frames may have an animal between two areas, so a sample could miss them all.
        is_ambiguous = not edited.windows and any(
            item.areas != history[0].areas for item in history
        )
        self.sample_step = 1 if is_ambiguous else len(edited.frames) // _MAX_SAMPLED_FRAMES + 1
        if len(history) > 1:  # ties go to the newest
            self.settings = min(history, key=lambda item: self._count_differences(edited, item))

    def generate_annotations(self) -> Iterator[Edit | Confirmation]:
        for (file, index), annotations in self.edited.frames.items():
            frame = self.results.get_stored_frame(file, index)
            diff = self._diff_frame(file, frame, annotations, self.settings)
            window = self.results.geometry.find_partial_window(file, frame)
            self.has_smaller_area |= not contains_window(diff.window, window)
            self.exported_count += len(diff.matched) + len(diff.deleted)
            edits = self._select_new_edits(file, frame, self._generate_edits(file, frame, diff))
            self.exported += _list_exported_detections(file, diff, edits)
            added_boxes = {edit.target.box for edit in edits if edit.action == Action.ADD}
            self.foreign_count += sum(
                item.box in added_boxes and not item.is_drawn for item in diff.added
            )
            yield from edits
            if (file, index) in self.edited.confirmed:
                yield from self._generate_confirmation(file, frame, diff)
            elif state := self.layer.states[file].get(index):
                boxes = [item.detection.box for item in state.counted_animals if item.added_by]
                known = [item.box for item in annotations] + [item.target.box for item in edits]
                self.kept_count += int(
                    (compute_box_ious(boxes, known) < MIN_MATCH_IOU).all(1).sum()
                )

    def require_plausible(self, path: Path, deleted_count: int) -> None:
        """Raise if the file has lost detections, or mostly has a model's other output."""
        is_empty = not any(self.edited.frames.values())
        limit = max(_MAX_DELETED_FRACTION * self.exported_count, MAX_UNCHECKED_DELETIONS)
        cause = find_loss_cause(self.exported)
        if deleted_count > (0 if is_empty else limit):
            cause = "It may be incomplete, filtered by score, or of other footage"
        if cause is None:
            box_count = sum(map(len, self.edited.frames.values()))
            if self.foreign_count > max(_MAX_DELETED_FRACTION * box_count, MAX_UNCHECKED_DELETIONS):
                raise InputError(
                    f"{path} has {box_count} detections, of which {self.foreign_count} come from a "
                    "model but not from this survey, so nothing was changed. It may be of other "
                    "footage. To import it as it is, add --force"
                )
            return
        if is_empty:
            cause = "It contains no detection"
        elif (other := self.edited.at_survey_rate) and self._count_differences(
            other, self.settings
        ) < self._count_differences(self.edited, self.settings):
            fps = self.results.settings.fps
            cause = (
                f"Its frame numbers fit {fps:g} fps, not the rate that it declares: correct that"
            )
        raise InputError(
            f"{path} would delete {deleted_count} of the {self.exported_count} detections in its "
            f"images, so nothing was changed. {cause}. To import it as it is, add --force"
        )

    def require_no_class_map_edit(self, path: Path, items: Sequence[Edit | Confirmation]) -> None:
        model = self.results.model
        names = (item.outcome.name for item in items if isinstance(item, Edit))
        for name in names if model.has_class_map else ():
            label = self.layer.classes.find_label(name)
            if not (model.object_classes if label is None else self.results.is_counted(label)):
                raise InputError(
                    f"{path} changes a region of {name}, whose cover comes from the model's class "
                    "map, which an edited file cannot correct. Nothing was changed"
                )

    def generate_notes(self, path: Path) -> Iterator[str]:
        if self.is_other_model:
            yield (
                f"{path} comes from another model, so only its confirmed images and drawn boxes "
                "were read. To merge a whole review, pass its survey directory."
            )
        elif self.settings.threshold != self.results.threshold:
            yield f"{path} was compared with the export at threshold {self.settings.threshold:g}."
        if self.has_smaller_area:
            yield (
                f"{path} matches an export with another annotation area, so the animals outside "
                "that area were kept."
            )
        if self.kept_count:
            yield (
                f"{path} lacks {format_count(self.kept_count, 'animal')} that a reviewer added. "
                "The file may be older, so they were kept."
            )

    def _count_differences(self, edited: EditedFile, settings: ExportSettings) -> int:
        items, total = list(edited.frames.items()), 0
        for (file, index), annotations in items[:: self.sample_step]:
            frame = self.results.get_stored_frame(file, index)
            diff = self._diff_frame(file, frame, annotations, settings)
            total += len(
                self._select_new_edits(file, frame, self._generate_edits(file, frame, diff))
            )
        return total

    def _diff_frame(
        self,
        file: File,
        frame: Frame,
        annotations: list[EditedAnnotation],
        settings: ExportSettings,
    ) -> _FrameDiff:
        entries = [
            (self.seen_changes[change.id], annotation)
            for change, annotation in self.layer.get_entries(file, frame.index)
            if change.id in self.seen_changes
        ]
        state = self.layer.replay_frame(frame, entries, settings.threshold)
        animals = [
            item for item in state.counted_animals if settings.contains(file, frame.index, item)
        ]
        detections, boxes = [item.detection for item in animals], [item.box for item in annotations]
        # Some annotation tools fit each box to its polygons.
        ious = np.maximum(
            compute_box_ious(boxes, [detection.box for detection in detections]),
            compute_box_ious(boxes, list(map(_get_polygon_bounds, detections))),
        )
        # Equal boxes of different classes are paired by name.
        names = [to_name_key(self.layer.classes.names[item.label]) for item in detections]
        ious += 1e-3 * np.equal.outer(
            np.array([to_name_key(item.name) for item in annotations], str), np.array(names, str)
        )
        matches = {
            row: column
            for row, column in match_greedily(ious, _MIN_UNCHANGED_IOU)
            if not _is_mask_edited(annotations[row], detections[column], frame)
        }
        window = self.edited.windows.get(
            (file, frame.index), settings.get_window(file, frame.index)
        )
        if window == Window(0, 0, frame.height, frame.width):
            window = None
        # An animal outside the annotation area was not exported, so it is not deleted.
        matched_columns = set(matches.values()) | {
            column
            for column, detection in enumerate(detections)
            if self.results.is_counted(detection.label)
            and not is_centre_in_window(detection.box, window)
        }
        return _FrameDiff(
            state,
            window,
            matched=[(annotations[row], animals[column]) for row, column in matches.items()],
            deleted=[item for column, item in enumerate(animals) if column not in matched_columns],
            added=[
                annotation._replace(box=box)
                for row, annotation in enumerate(annotations)
                if row not in matches and (box := clip_box_to_frame(annotation.box, frame))
            ],
        )

    def _generate_edits(self, file: File, frame: Frame, diff: _FrameDiff) -> Iterator[Edit]:
        layer, key = self.layer, self.layer.get_key(file, frame.index)
        if not self.is_other_model:
            yield from (
                layer.make_edit(key, diff.state, Action.DELETE, item) for item in diff.deleted
            )
            for annotation, animal in diff.matched:
                # A name from before a class was renamed is no edit either.
                labels = (layer.classes.find_label(annotation.name, time) for time in (None, ""))
                if animal.detection.label not in labels:
                    result = Shape(annotation.name, animal.detection.box)
                    yield layer.make_edit(key, diff.state, Action.NAME, animal, result)
        boxes = [animal.detection.box for _, animal in diff.matched]
        for annotation in diff.added:
            if annotation.is_drawn or not self.is_other_model:
                shape = self._to_shape(annotation, frame)
                yield Edit(key, Action.ADD, shape, select_neighbours(shape.box, boxes))

    def _select_new_edits(self, file: File, frame: Frame, edits: Iterator[Edit]) -> list[Edit]:
        """Omit the edits that a change after the file's revision has made, even an undone one."""
        removed: list[Shape] = []
        present: list[Shape] = []
        confirmations = []
        for change, item in self.layer.get_entries(file, frame.index):
            if change.id in self.seen_changes:
                continue
            if isinstance(item, Confirmation):
                confirmations.append((item.window, [shape.box for shape in item.animals]))
                present += item.animals
            elif isinstance(item, Edit):
                removed += [item.target] if item.action in (Action.DELETE, Action.MOVE) else []
                present += [] if item.action == Action.DELETE else [item.outcome]

        def has_box(boxes: Sequence[Box], box: Box) -> bool:
            return bool((compute_box_ious(box, boxes) >= _MIN_UNCHANGED_IOU).any())

        def is_known(edit: Edit) -> bool:
            box, name_key = edit.target.box, to_name_key(edit.outcome.name)
            if edit.action == Action.DELETE:
                is_excluded = any(
                    is_centre_in_window(box, window) and not has_box(boxes, box)
                    for window, boxes in confirmations
                )
                return is_excluded or has_box([shape.box for shape in removed], box)
            return has_box(
                [item.box for item in present if to_name_key(item.name) == name_key], box
            )

        return [edit for edit in edits if not is_known(edit)]

    def _generate_confirmation(
        self, file: File, frame: Frame, diff: _FrameDiff
    ) -> Iterator[Confirmation]:
        """Yield the confirmation of the file's content, unless the survey has had an equal one."""
        layer, classes = self.layer, self.layer.classes
        shapes = [layer.to_shape(animal)._replace(name=item.name) for item, animal in diff.matched]
        shapes += [self._to_shape(annotation, frame) for annotation in diff.added]
        shapes = [
            shape
            for shape in shapes
            if ((label := classes.find_label(shape.name)) is None or layer.is_individual(label))
            and is_centre_in_window(shape.box, diff.window)
        ]
        entries = layer.get_entries(file, frame.index)
        for change, item in entries:
            if isinstance(item, Confirmation) and contains_window(item.window, diff.window):
                old = [
                    (classes.find_label(old.name, change.time), old.box)
                    for old in item.animals
                    if is_centre_in_window(old.box, diff.window)
                ]
                old = [pair for pair in old if pair[0] not in self.settings.hidden_labels]
                for time in (None, change.time):  # a class may have been renamed since the export
                    if are_same_animals(
                        old, [(classes.find_label(new.name, time), new.box) for new in shapes]
                    ):
                        return
        seen = (self.seen_changes.get(change.id) for change, _ in entries)
        basis = sorted({change.id for change in seen if change and change.is_active})
        hidden = [classes.names[label] for label in self.settings.hidden_labels]
        yield Confirmation(layer.get_key(file, frame.index), shapes, hidden, basis, diff.window)

    def _to_shape(self, annotation: EditedAnnotation, frame: Frame) -> Shape:
        shape = Shape(annotation.name, annotation.box, track=annotation.track)
        if (mask := annotation.decode_mask(frame)) is None:
            return shape
        is_outlined = annotation.is_drawn or not self.is_other_model
        polygons = Polygons.trace(mask).text
        return shape._replace(polygons=polygons, area=mask.area, is_outlined=is_outlined)


def _list_exported_detections(
    file: File, diff: _FrameDiff, edits: Sequence[Edit]
) -> list[ExportedDetection]:
    """Return the detections that a file has kept or redrawn, and those that ``edits`` delete."""
    deleted_boxes = {edit.target.box for edit in edits if edit.action == Action.DELETE}
    added_boxes = [annotation.box for annotation in diff.added]
    pairs = [(animal.detection, False) for _, animal in diff.matched]
    pairs += [
        (item, bool((compute_box_ious(item.box, added_boxes) < MIN_MATCH_IOU).all()))
        for item in (animal.detection for animal in diff.deleted)
        if item.box in deleted_boxes
    ]
    pairs.sort(key=lambda pair: (pair[0].label, -pair[0].score, pair[0].id))  # as exported
    return [
        ExportedDetection((file.id, item.track, item.track is None and item.id), item.score, flag)
        for item, flag in pairs
    ]


def _get_polygon_bounds(detection: Detection) -> Box:
    if not detection.polygons:
        return detection.box
    points = np.concatenate(detection.polygons.to_arrays())
    return (*points.min(0), *points.max(0))


def _is_mask_edited(annotation: EditedAnnotation, detection: Detection, frame: Frame) -> bool:
    rings = [ring.ravel().tolist() for ring in detection.polygons.to_arrays()]
    if not rings or annotation.segmentation == rings:
        return False
    if (new_mask := annotation.decode_mask(frame)) is None:
        return False
    originals: list[object] = [detection.to_rle(frame.height, frame.width)]
    if isinstance(annotation.segmentation, list):
        # Polygons cannot represent holes, and DIVE keeps only one part of a mask.
        originals = [rings, *([ring] for ring in rings if len(rings) > 1)]
    max_rounding_area = 4 * get_box_length(detection.box)
    for segmentation in originals:
        if (old_mask := annotation._replace(segmentation=segmentation).decode_mask(frame)) is None:
            return False
        changed_area = new_mask.area + old_mask.area - 2 * new_mask.count_intersection(old_mask)
        if (
            new_mask.compute_iou(old_mask) >= _MIN_UNCHANGED_IOU
            or changed_area <= max_rounding_area
        ):
            return False
    return True
