"""The review page's API, independent of HTTP. Arguments and results are JSON values."""

import hashlib
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from threading import RLock
from typing import Any

import numpy as np

from ...errors import InputError
from ...formatting import format_count, format_time
from ...media.visualization import get_css_colour
from ..annotations import Animal, AnnotationLayer, Change, ClassRename, Point
from ..frame_cache import FrameCache
from ..inputs import Locations
from ..results import Results
from ..statistics import Timeline
from ..store import File, Store
from ..taxonomy import load_species_list
from .actions import ChangeBuilder, Draft, Target
from .counts import LiveCounts
from .grid import GridQuery, TrackGrid
from .points import PointReview
from .requests import Json, make_image_url, make_thumbnail_url, parse_box, translate_parse_errors

_MAX_REVIEWER_LENGTH = 100
_MAX_HISTORY_LENGTH = 50
_MAX_TIMELINE_POINTS = 600
_TIME_TOLERANCE = 1e-3  # seconds, as in `VideoReader`


class ReviewSession:
    """An open review. It caches every frame's counts, so that no request scans the store.

    A frame is read by its deployment's index and its row in that deployment's timeline. New inputs
    can shift both, so a change identifies its frame by the stable ``key`` of the response.

    Attributes:
        lock: must be held to call any method while another thread uses the session.
    """

    results: Results
    layer: AnnotationLayer
    counts: LiveCounts
    points: PointReview
    _store_version: int
    _input_digest: int

    def __init__(self, store: Store, reviewer: str) -> None:
        self.store, self.reviewer, self.lock = store, reviewer, RLock()
        self.frame_cache = FrameCache(Locations(store), store.settings.fps)
        self.grid = TrackGrid(store, self.lock)
        self._frame_rates: dict[str, float | None] = {}
        self._load_results()
        if not (self.results.counted_classes or self.results.cover_classes):
            raise InputError(f"the survey in {store.directory} has no counts or cover to review")

    def close(self) -> None:
        self.grid.close()
        self.frame_cache.close()

    def refresh(self) -> None:
        """Reload the results if another process has changed more than the exported files."""
        if (version := self.store.get_data_version()) != self._store_version:
            self._store_version = version
            if self.store.get_input_digest() != self._input_digest or not self.layer.is_current:
                self._load_results()

    @property
    def timelines(self) -> list[Timeline]:
        return self.counts.timelines

    @property
    def token(self) -> str:
        """Identifies the survey and its model, and so the meaning of the ids on a page."""
        identity = self.store.directory.resolve(), self.results.model.digest
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    # Reading

    def get_overview(self) -> Json:
        """Return the classes, each deployment's frames to review, and the recent changes."""
        reopened_rows = defaultdict(list)
        for file, index in self.layer.reopened_frames:
            if location := self.counts.locate_frame(file, index):
                reopened_rows[location[0]].append(location[1])
        changes = list(self.layer.changes.values())[-_MAX_HISTORY_LENGTH:]
        return {
            "survey": self.store.directory.resolve().name,
            "token": self.token,
            "reviewer": self.reviewer,
            "has_points": bool(self.results.cover_classes),
            "classes": [
                {"name": name, "colour": get_css_colour(label)}
                for label, name in self.results.counted_classes.items()
            ],
            "deployments": [
                {
                    "name": timeline.name,
                    "frames": len(timeline.frames),
                    "peaks": self._get_peaks(timeline),
                    "reopened": sorted(reopened_rows[index]),
                }
                for index, timeline in enumerate(self.timelines)
            ],
            "history": [self._describe_change(change) for change in reversed(changes)],
        }

    def get_timeline(self, deployment_index: int) -> Json:
        """Return a deployment's counts. Each point is the maximum of ``bin_size`` rows."""
        timeline = self._resolve_row(deployment_index, 0)[0]
        bin_size = math.ceil(len(timeline.frames) / _MAX_TIMELINE_POINTS)
        points = np.maximum.reduceat(timeline.counts, range(0, len(timeline.frames), bin_size))
        labels = (maxn.label for maxn in self.counts.get_nonzero_maxima(timeline))
        names = self.results.classes
        return {
            "bin_size": bin_size,
            "lines": [
                {"name": names[label], "counts": points[:, label].tolist()} for label in labels
            ],
            "confirmed": np.flatnonzero(timeline.is_confirmed).tolist(),
        }

    def get_frame(self, deployment_index: int, row: int) -> Json:
        """Return a frame's metadata and its animals, from left to right."""
        return self._describe_frame(
            deployment_index, row, self._resolve_row(deployment_index, row)[2]
        )

    def get_frame_by_key(self, deployment_index: int, key: Sequence[Any]) -> Json:
        """Return a frame in the given deployment if it has that frame, or else in its first."""
        with translate_parse_errors():
            (file, frame_index), row = self._parse_frame(*key), None
        if 0 <= deployment_index < len(self.timelines):
            row = self.counts.find_row(self.timelines[deployment_index], file, frame_index)
        if row is None:
            deployment_index, row = self.counts.locate_frame(file, frame_index) or (-1, 0)
        return self._describe_frame(deployment_index, row, frame_index)

    def get_frame_at(self, deployment_index: int, seconds: float) -> Json:
        """Return the video frame at a time on a deployment's clock, sampled or not."""
        timeline, fps = self._resolve_row(deployment_index, 0)[0], self.results.settings.fps
        rows = range(len(timeline.frames))
        row = max(
            bisect_right(rows, seconds, key=lambda i: timeline.get_seconds(i, fps) or 0) - 1, 0
        )
        segment, index = timeline.frames[row]
        if rate := self._find_frame_rate(file := segment.file):
            end = min(file.duration or math.inf, segment.span.end / fps, (int(index) + 1) / fps)
            number = math.floor(min(seconds - segment.offset, end - _TIME_TOLERANCE) * rate)
            if row + 1 in rows and timeline.frames[row + 1][0] is segment:
                next_index = timeline.frames[row + 1][1]
                if number == self._to_video_frame(next_index, rate):
                    return self.get_frame(deployment_index, row + 1)
            if number > self._to_video_frame(index, rate):
                position = math.ceil(round(1000 * number / rate, 6))
                return self._describe_frame(
                    deployment_index, row, self.layer.to_frame_index(file, position)
                )
        return self.get_frame(deployment_index, row)

    def get_tracks(self, query: GridQuery = GridQuery()) -> Json:  # noqa: B008 (immutable)
        return self.grid.get_page(self.counts.track_index, query)

    def get_points(self, deployment_index: int) -> Json:
        return self.points.describe_deployment(deployment_index, self.reviewer)

    def get_species_names(self) -> Json:
        """Return the names of the survey's species list, for completion."""
        return {"names": load_species_list(self.store).names}

    def get_proposals(self, key: Sequence[float]) -> Json:
        """Return the boxes that an animal may have in nearby frames. None of them counts yet."""
        (target,) = self._parse_targets([key])
        return {
            "proposals": [
                {
                    "frame": index,
                    "box": box,
                    "time": format_time(self.results.get_seconds(target.file, index) or 0),
                    "thumbnail": make_thumbnail_url(target.file, index, box),
                }
                for index, box in self.create_builder().propose_boxes(target).items()
            ]
        }

    def get_file(self, file_id: int, frame_index: float) -> File:
        """Return a file, or raise ``RequestError`` unless the store has that frame of it."""
        with translate_parse_errors():
            file = self._files_by_id[file_id]
            is_stored = self.store.has_frame(file, math.floor(frame_index))
            position = self.layer.get_key(file, frame_index).position
            if not is_stored or self.layer.to_frame_index(file, position) != frame_index:
                raise IndexError(f"{file.name} has no frame {frame_index}")
        return file

    def create_builder(self) -> ChangeBuilder:
        return ChangeBuilder(self.results, self.frame_cache)

    # Writing

    def apply_action(self, action: str, reviewer: str = "", **request: Any) -> Json:
        """Apply an action of :class:`ChangeBuilder`, and commit its change immediately."""
        summary, annotations = self._draft_change(action, request)
        for item in annotations:
            if item.frame and (rate := self._frame_rates.get(item.frame.content)):
                self.layer.save_frame_rate(item.frame.content, rate)
        reopened = set(self.layer.reopened_frames)
        change = self.layer.add_change(self.resolve_reviewer(reviewer), summary, annotations)
        return self._finish_change(change, reopened)

    def undo_change(self, change_id: str | None = None, reviewer: str = "") -> Json:
        """Undo a change, by default the reviewer's most recent."""
        reviewer = self.resolve_reviewer(reviewer)
        own_ids = [change.id for change in self.layer.active_changes if change.author == reviewer]
        if not (change_id or own_ids):
            raise InputError(f"there is no change by {reviewer} to undo")
        return self._set_active(change_id or own_ids[-1], False, reviewer)

    def redo_change(self, change_id: str, reviewer: str = "") -> Json:
        return self._set_active(change_id, True, self.resolve_reviewer(reviewer))

    def resolve_reviewer(self, raw_name: str) -> str:
        return " ".join(raw_name.split())[:_MAX_REVIEWER_LENGTH] or self.reviewer

    def _set_active(self, change_id: str, is_active: bool, reviewer: str) -> Json:
        with translate_parse_errors():
            change = self.layer.changes[change_id]
        if change.is_active == is_active:
            verb = "redone" if is_active else "undone"
            raise InputError(f"“{change.summary}” has already been {verb}")
        reopened = set(self.layer.reopened_frames)
        self.layer.set_active(change, is_active, reviewer)
        return self._finish_change(change, reopened)

    def _finish_change(self, change: Change, previously_reopened: set[Any]) -> Json:
        self.results.update_classes()
        if not _is_point_change(change):  # it may have changed masks or classes
            self.points = PointReview(self.results)
        if any(isinstance(item, ClassRename) for item in change.annotations):
            self.counts = LiveCounts(self.results)
        else:
            self.counts.update_frames(self.layer.get_affected_frames(change))
        summary = change.summary
        if reopened_count := len(self.layer.reopened_frames - previously_reopened):
            summary += f". This reopened {format_count(reopened_count, 'confirmed frame')}"
        return {
            "change": change.id,
            "summary": summary,
            "frame": self._describe_change(change)["frame"],
        }

    def _draft_change(self, action: str, request: Json) -> Draft:
        builder, whole_track = self.create_builder(), bool(request.get("whole_track"))
        with translate_parse_errors():
            targets = self._parse_targets(request.get("targets", ()))
            match action:
                case "delete":
                    build = partial(builder.delete_animals, targets, whole_track)
                case "accept":
                    build = partial(builder.accept_animals, targets, whole_track)
                case "rename":
                    names = request.get("names") or [request["name"]] * len(targets)
                    groups = defaultdict(list)
                    for name, target in zip(names, targets, strict=True):
                        groups[str(name)].append(target)
                    build = partial(builder.name_animals, groups, whole_track)
                case "move":
                    build = partial(builder.move_animal, targets[0], parse_box(request["box"]))
                case "extend":
                    boxes = {int(index): parse_box(box) for index, box in request["boxes"]}
                    for index in boxes or [-1]:
                        self.get_file(targets[0].file.id, index)
                    build = partial(builder.extend_track, targets[0], boxes)
                case "add":
                    frame, box = self._parse_frame(*request["frame"]), parse_box(request["box"])
                    build = partial(builder.add_animal, *frame, box, str(request["name"]))
                case "confirm":
                    frame = self._parse_frame(*request["frame"])
                    build = partial(builder.confirm_frame, *frame, targets)
                case "label_point":
                    frame = self._parse_frame(*request["frame"])
                    pixel = int(request["row"]), int(request["column"])
                    build = partial(self.points.label_point, *frame, pixel, str(request["name"]))
                case "rename_class":
                    old_name, name = str(request["old_name"]), str(request["name"])
                    build = partial(builder.rename_class, old_name, name)
                case _:
                    raise ValueError(f"unknown action {action!r}")
        if not (draft := build()).annotations:
            raise InputError("select an animal first")
        return draft

    def _parse_frame(self, file_id: int, frame_index: float) -> tuple[File, float]:
        index = float(frame_index) if frame_index % 1 else int(frame_index)
        return self.get_file(int(file_id), index), index

    def _parse_targets(self, keys: Sequence[Sequence[Any]]) -> list[Target]:
        """Parse keys of animals. Each may end with the name that the page displayed."""
        with translate_parse_errors():
            return [Target(*self._parse_frame(*key[:2]), int(key[2]), *key[3:]) for key in keys]

    def _load_results(self) -> None:
        self._store_version = self.store.get_data_version()
        self._input_digest = self.store.get_input_digest()
        self.results = Results(self.store)
        self.layer, self.counts = self.results.annotations, LiveCounts(self.results)
        self.points = PointReview(self.results)
        self.frame_cache.locations = self.results.locations
        self._files_by_id = {file.id: file for file in self.results.files}

    def _resolve_row(self, deployment_index: int, row: int) -> tuple[Timeline, File, int]:
        """Return a deployment's timeline, and the file and the frame index of one of its rows."""
        with translate_parse_errors():
            if min(deployment_index, row) < 0:
                raise IndexError(f"indices must be >= 0, got {deployment_index} and {row}")
            timeline = self.timelines[deployment_index]
            segment, frame_index = timeline.frames[row]
        return timeline, segment.file, frame_index

    def _find_frame_rate(self, file: File) -> float | None:
        """Return a video's native rate, or ``None`` for a photo or an unreadable video."""
        if file.is_video and file.content_key not in self._frame_rates:
            self._frame_rates[file.content_key] = self.frame_cache.read_frame_rate(file)
        return self._frame_rates.get(file.content_key)

    def _to_video_frame(self, frame_index: float, rate: float) -> int:
        return math.floor((frame_index / self.results.settings.fps + _TIME_TOLERANCE) * rate)

    def _describe_frame(self, deployment_index: int, row: int, index: float) -> Json:
        results, builder = self.results, self.create_builder()
        timeline, file, _ = self._resolve_row(deployment_index, row)
        frame, offset = results.get_stored_frame(file, index), timeline.frames[row][0].offset
        seconds, rate, video = results.get_seconds(file, index), self._find_frame_rate(file), None
        if rate:
            number = self._to_video_frame(index, rate)
            # The time is the middle of the frame, so that a step of 1 / rate survives rounding.
            video = {"rate": rate, "frame": number, "seconds": offset + (number + 0.5) / rate}
        animals = sorted(builder.get_animals(file, index), key=lambda item: item.detection.box)
        return {
            "key": [file.id, index],
            "deployment": deployment_index,
            "row": row,
            "file": file.name,
            "time": None if seconds is None else format_time(offset + seconds),
            "video": video,
            "is_sampled": frame.is_sampled,
            "has_row": timeline.frames[row][1] == index,  # else it follows its `row`
            "width": frame.width,
            "height": frame.height,
            "image": make_image_url("image", file, index, fps=results.settings.fps),
            "confirmed": results.get_confirming_authors(file, index) or None,
            "is_reopened": builder.get_state(file, index).is_reopened,
            "animals": [self._describe_animal(file, index, animal) for animal in animals],
        }

    def _describe_animal(self, file: File, frame_index: float, animal: Animal) -> Json:
        detection = animal.detection
        name = self.layer.classes.names[detection.label]
        return {
            "key": [file.id, frame_index, detection.id, name],
            "name": name,
            "score": detection.score,
            "counts": animal.is_counted,
            "track": detection.track,
            "box": detection.box,
            "polygons": [ring for _, ring in detection.polygons.iterate_rings()],
        }

    def _describe_change(self, change: Change) -> Json:
        has_frame = change.annotations and not _is_point_change(change)
        key = change.annotations[0].frame if has_frame else None
        frames = self.layer.find_frames(key) if key else []
        located = [
            [file.id, index] for file, index in frames if self.counts.locate_frame(file, index)
        ]
        return {
            "id": change.id,
            "time": change.time,
            "author": change.author,
            "summary": change.summary,
            "is_active": change.is_active,
            "frame": located[0] if located else None,
        }

    def _get_peaks(self, timeline: Timeline) -> list[Json]:
        """Return the frames to review: one for each nonzero MaxN, and at least one."""
        class_names = self.results.classes
        peaks = [
            {"name": class_names[label], "maxn": value, "row": row, "confirmed": is_confirmed}
            for _, label, value, row, is_confirmed in self.counts.get_nonzero_maxima(timeline)
        ]
        if peaks:
            return peaks
        # A count of zero is also a result. It is reviewed in the frame with the highest score.
        if is_confirmed := bool(timeline.is_confirmed.any()):
            row = int(timeline.is_confirmed.argmax())
        else:
            row = self.counts.find_top_score_row(timeline)
        return [{"name": None, "maxn": 0, "row": row, "confirmed": is_confirmed}]


def _is_point_change(change: Change) -> bool:
    return any(isinstance(annotation, Point) for annotation in change.annotations[:1])
