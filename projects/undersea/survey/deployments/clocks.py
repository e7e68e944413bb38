"""Compare videos by their cameras' clocks, and position them on a timeline."""

from collections.abc import Sequence
from typing import NamedTuple

from ..store import File
from .file_names import count_steps, parse_name

TOLERANCE = 2.5  # seconds between consecutive chapters, since camera clocks are coarse
_MIN_CALENDAR_TIME = 10**6  # below it, a clock is the counter of a transport stream


class Interval(NamedTuple):
    start: float
    end: float

    def compute_overlap(self, other: "Interval") -> float:
        """Return the duration that both cover. It is negative if there is a gap between them."""
        return min(self.end, other.end) - max(self.start, other.start)

    def is_simultaneous(self, other: "Interval") -> bool:
        shorter_duration = min(self.end - self.start, other.end - other.start)
        return self.compute_overlap(other) > min(TOLERANCE, shorter_duration / 2)


class Gap(NamedTuple):
    """Time without footage before ``file``. If its length is unknown, ``end`` equals ``start``."""

    file: File
    start: float
    end: float
    lacks_file: bool  # the names skip a number


class Layout(NamedTuple):
    """The positions of one camera's videos on a timeline that starts with the first, in seconds."""

    offsets: list[float]
    gaps: list[Gap]
    duration: float


def get_calendar_time(file: File) -> float | None:
    """Return the time of the camera's clock from a video's metadata, or else from its name."""
    if file.clock_start is not None and file.clock_start > _MIN_CALENDAR_TIME:
        return file.clock_start
    return parse_name(file.name).timestamp


def get_elapsed_time(first: File, second: File) -> float | None:
    """Return the time between the clocks of two videos, if both have one."""
    start, end = get_calendar_time(first), get_calendar_time(second)
    if start is None and end is None:
        start, end = first.clock_start, second.clock_start
    return None if start is None or end is None else end - start


def has_static_clock(first: File, second: File) -> bool:
    """Return whether both have the same time, as all chapters of a recent GoPro do."""
    return (elapsed := get_elapsed_time(first, second)) is not None and abs(elapsed) < 0.5


def is_contiguous(first: File, second: File, allows_end_times: bool = True) -> bool:
    """Return whether ``second`` starts when ``first`` ends. Some cameras store the end time."""
    if (elapsed := get_elapsed_time(first, second)) is None:
        return False
    durations = [first.duration, second.duration] if allows_end_times else [first.duration]
    return any(abs(elapsed - item) < min(TOLERANCE, item / 2) for item in durations if item)


def get_interval(recording: Sequence[File]) -> Interval | None:
    """Return the calendar times between which ``recording`` was filmed, if they are known."""
    if (start := get_calendar_time(recording[0])) is None:
        return None
    return Interval(start, start + compute_layout(recording).duration)


def compute_layout(videos: Sequence[File], uses_clocks: bool = True) -> Layout:
    """Position ``videos`` in sequence, with a gap wherever their clocks or names show one."""
    offsets: list[float] = []
    gaps, end = [], 0.0
    anchor_index = 0  # of the first of the preceding videos that share a clock value
    for index, file in enumerate(videos):
        if index:
            previous, start = videos[index - 1], end
            if not has_static_clock(previous, file):
                anchor = videos[anchor_index]
                elapsed = get_elapsed_time(anchor, file)
                is_reliable = get_calendar_time(file) is not None or _is_series(anchor, file)
                if uses_clocks and is_reliable and elapsed and not is_contiguous(previous, file):
                    clock_time = offsets[anchor_index] + elapsed
                    start = clock_time if clock_time > end + TOLERANCE else end
                anchor_index = index
            lacks_file = _skips_number(previous, file, has_clock_gap=start > end)
            if start > end or lacks_file:
                gaps.append(Gap(file, end, start, lacks_file))
            end = start
        offsets.append(end)
        end += file.duration or 0
    return Layout(offsets, gaps, end)


def _is_series(first: File, second: File) -> bool:
    steps = count_steps(parse_name(first.name), parse_name(second.name))
    return first.directory_key == second.directory_key and (steps or 0) > 0


def _skips_number(previous: File, current: File, has_clock_gap: bool) -> bool:
    """Return whether a file is missing. Without a chapter number, that takes the clocks."""
    first, second = parse_name(previous.name), parse_name(current.name)
    if first.chapter and second.chapter:
        if first.chapter.recording == second.chapter.recording:
            return second.chapter.position > first.chapter.position + 1
        return second.chapter.position > 0
    return has_clock_gap and (count_steps(first, second) or 0) > 1
