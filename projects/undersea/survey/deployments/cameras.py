"""Decide which of a deployment's recordings follow each other, and which are side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from ...fileio.paths import make_natural_sort_key
from ..store import File
from .clocks import Interval, get_calendar_time, get_elapsed_time, get_interval
from .file_names import count_steps, have_different_views, make_view_sort_key, parse_name
from .recordings import Recording, strip_card_directories

_MAX_PAUSE = 60  # seconds between two recordings, up to which they are evidently of one camera
_MIN_DURATION_RATIO = 0.9  # of the footage of two cameras that were started and stopped together


class AmbiguousCamerasError(ValueError):
    """Neither the clocks nor the names show whether two videos are of the same camera."""

    def __init__(self, first: File, second: File, reason: str) -> None:
        super().__init__(f"{first.name} and {second.name} {reason}")


@dataclass
class ListedRecording:
    """A recording, with what its row of the sheet says about it."""

    files: Recording
    row_number: int
    camera: str | None = None
    chapter: int | None = None
    is_named: bool = False  # the row names one of its files, and not a directory

    @cached_property
    def interval(self) -> Interval | None:
        return get_interval(self.files)


_Run = list[ListedRecording]  # consecutive recordings of one camera


def split_cameras(recordings: Sequence[ListedRecording], has_span: bool) -> list[list[File]]:
    """Return the videos of each camera in order. The camera to analyse is first.

    Args:
        has_span: whether the deployment has a start or an end. Only then does it change the MaxN
            if two cameras are mistaken for one.
    """
    cameras: list[list[_Run]] = []
    for run in _find_runs(recordings):
        # Two cameras may have consecutive counters, as in 007_1.mp4 and 007_2.mp4.
        if has_span and len(run) == 2 and run[0].chapter is None:
            _require_clocks_if_equally_long(*run)
        candidates = [
            camera
            for camera in cameras
            if not any(_are_side_by_side(run, other) for other in camera)
        ]
        if not candidates:
            cameras.append([run])
            continue
        camera = max(candidates, key=lambda runs: _compute_affinity(runs[-1][-1], run[0]))
        _require_sequence(camera[-1], run, has_span)
        camera.append(run)
    ordered = [_sort_by_time([item for run in camera for item in run]) for camera in cameras]
    ordered.sort(key=_make_priority_key)
    return [[file for item in camera for file in item.files] for camera in ordered]


def _find_runs(recordings: Sequence[ListedRecording]) -> list[_Run]:
    """Group the recordings that the sheet numbers, and those that their camera numbered."""
    numbered: dict[str | None, _Run] = defaultdict(list)
    runs: list[_Run] = []
    for item in sorted(recordings, key=lambda item: make_natural_sort_key(item.files[0].name)):
        if item.chapter is not None:
            numbered[item.camera].append(item)
        elif runs and _is_next_recording(runs[-1][-1], item):
            if _are_simultaneous(runs[-1][-1], item):
                reason = "are numbered consecutively, but overlap by their clocks"
                raise AmbiguousCamerasError(runs[-1][-1].files[0], item.files[0], reason)
            runs[-1].append(item)
        else:
            runs.append([item])
    return [*numbered.values(), *runs]


def _is_next_recording(first: ListedRecording, second: ListedRecording) -> bool:
    files = first.files[0], first.files[-1], second.files[0]
    start, end, following = (parse_name(file.name) for file in files)
    if first.camera != second.camera:
        return False
    if end.chapter and following.chapter and following.chapter.position:
        return count_steps(end, following) == 1
    is_same_card = len({strip_card_directories(file.directory_key[1]) for file in files}) == 1
    is_same_card &= first.files[0].directory_id == second.files[0].directory_id
    # Two cameras that name their files by the time start a few seconds apart.
    is_timed = following.timestamp is not None and _are_simultaneous(first, second)
    is_next = 1 in (count_steps(start, following), count_steps(end, following))
    return is_same_card and is_next and not is_timed


def _are_simultaneous(first: ListedRecording, second: ListedRecording) -> bool:
    interval, other = first.interval, second.interval
    return interval is not None and other is not None and interval.is_simultaneous(other)


def _are_side_by_side(first: _Run, second: _Run) -> bool:
    if first[0].camera and second[0].camera and first[0].camera != second[0].camera:
        return True
    names = (parse_name(run[0].files[0].name) for run in (first, second))
    return have_different_views(*names) or any(
        _are_simultaneous(*pair) for pair in product(first, second)
    )


def _compute_affinity(first: ListedRecording, second: ListedRecording) -> tuple[bool, ...]:
    """Return a key that is higher if two recordings are more likely to be of one camera."""
    files = first.files[0], second.files[0]
    name, other = (parse_name(file.name) for file in files)
    return (
        first.camera == second.camera,
        name.views == other.views,
        files[0].directory_key == files[1].directory_key,
        name.template == other.template,
    )


def _require_sequence(first: _Run, second: _Run, has_span: bool) -> None:
    """Raise unless it is evident, or irrelevant, that ``second`` is of the camera of ``first``."""
    previous, current = first[-1], second[0]
    if not (_get_duration(first) and _get_duration(second)):
        return
    is_same_directory = previous.files[0].directory_key == current.files[0].directory_key
    is_listed_in_order = is_same_directory and previous.is_named and current.is_named
    has_similar_duration = _have_similar_durations(first, second)
    if is_listed_in_order and not (has_span and has_similar_duration):
        return
    interval, other = previous.interval, current.interval
    if interval and other:
        if has_similar_duration and interval.compute_overlap(other) < -_MAX_PAUSE:
            reason = "are about equally long, like the footage of two cameras, but differ in time"
            raise AmbiguousCamerasError(previous.files[0], current.files[0], reason)
    elif has_similar_duration or (has_span and previous.row_number == current.row_number):
        reason = "have no clocks, and their names do not show whether they are of one camera"
        raise AmbiguousCamerasError(previous.files[0], current.files[0], reason)


def _require_clocks_if_equally_long(first: ListedRecording, second: ListedRecording) -> None:
    has_clocks = get_elapsed_time(first.files[0], second.files[0]) is not None
    if not has_clocks and _have_similar_durations([first], [second]):
        reason = "are about equally long, like the footage of two cameras, and have no clocks"
        raise AmbiguousCamerasError(first.files[0], second.files[0], reason)


def _get_duration(run: _Run) -> float:
    return sum(file.duration or 0 for item in run for file in item.files)


def _have_similar_durations(first: _Run, second: _Run) -> bool:
    shorter, longer = sorted(map(_get_duration, (first, second)))
    return shorter >= _MIN_DURATION_RATIO * longer > 0


def _sort_by_time(recordings: _Run) -> _Run:
    """Sort a camera's recordings by the sheet's order, then by their clocks, then by name."""
    has_clocks = all(
        get_calendar_time(item.files[0]) is not None and item.chapter is None for item in recordings
    )
    return sorted(
        recordings,
        key=lambda item: (
            item.chapter or 0,
            item.row_number,
            get_calendar_time(item.files[0]) if has_clocks else 0,
            make_natural_sort_key(item.files[0].name),
        ),
    )


def _make_priority_key(camera: _Run) -> tuple[object, ...]:
    """Prefer the camera in the first row, and within a row the left or front one."""
    name = camera[0].files[0].name
    row_number = min(item.row_number for item in camera)
    return row_number, make_view_sort_key(name), make_natural_sort_key(name)
