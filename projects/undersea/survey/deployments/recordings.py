"""Group the video files (chapters) into which a camera has split one recording.

A name with a chapter number identifies its recording. Any other video continues the one that ends
when it starts. If several do, as in the directory of a stereo rig, the names decide.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from itertools import pairwise
from pathlib import PurePosixPath

from ..store import File
from .clocks import (
    TOLERANCE,
    get_calendar_time,
    get_elapsed_time,
    get_interval,
    has_static_clock,
    is_contiguous,
)
from .file_names import count_steps, have_different_views, parse_name

Recording = list[File]

# Without a clock, these cameras' chapters are recognised by the sizes at which they split.
_SIZE_LIMITED_TEMPLATE = re.compile(r".*(DJI_#|MAH#|G[HX][A-Z]{2}#).*|.*#\.M2?TS")
_SPLIT_SIZES = (range(2_050_000_000, 2**31), range(3_700_000_000, 2**32))  # in bytes
_CARD_DIRECTORY = re.compile(r"[1-9]\d\d\w{5}")  # such as 100GOPRO, in the DCF standard
_CHAPTER_VARIATION = 0.1  # of the duration of a camera's full chapters


class _Evidence(IntEnum):
    """The reasons to join two recordings, from the strongest."""

    CONSECUTIVE_NAMES = auto()
    SKIPPED_NAMES = auto()
    CLOCK_ONLY = auto()


_Link = tuple[_Evidence, float, int, int]  # with the clocks' error, and two recordings' indices


def group_recordings(videos: Iterable[File]) -> list[Recording]:
    """Group videos into recordings, each with its chapters in order."""
    by_directory: dict[Hashable, dict[Hashable, Recording]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(videos, key=get_chapter_position):
        chapter = parse_name(file.name).chapter
        key = (chapter.recording, chapter.affixes) if chapter else file
        by_directory[file.directory_key][key].append(file)
    recordings = []
    for by_name in by_directory.values():
        parts = list(by_name.values())
        recordings += _join_parts(parts, _find_links_in_directory(parts))
    return _join_parts(recordings, _find_links_across_directories(recordings))


def get_chapter_position(file: File) -> int:
    """Return the index of a chapter according to its name, or else 0."""
    return chapter.position if (chapter := parse_name(file.name).chapter) else 0


def strip_card_directories(directory: PurePosixPath) -> PurePosixPath:
    """Return ``directory`` without the final components that a camera creates on its card."""
    names = "DCIM", "PRIVATE", "AVCHD", "BDMV", "STREAM", "MP_ROOT", "M4ROOT", "CLIP"
    while directory.name.upper() in names or _CARD_DIRECTORY.fullmatch(directory.name):
        directory = directory.parent
    return directory


def _join_parts(parts: Sequence[Recording], links: Iterable[_Link]) -> list[Recording]:
    """Concatenate ``parts`` along the strongest links. Each has at most one link at either end."""
    successors: dict[int, int] = {}
    linked: set[int] = set()
    for _, _, first, second in sorted(links):
        if first not in successors and second not in linked:
            successors[first] = second
            linked.add(second)
    recordings, remaining = [], dict(enumerate(parts))
    for index in sorted(remaining, key=linked.__contains__):  # the first parts come first
        recording: Recording = []
        while index in remaining:
            recording += remaining.pop(index)
            index = successors.get(index, -1)
        recordings += [recording] if recording else []
    return recordings


def _find_links_in_directory(parts: Sequence[Recording]) -> Iterator[_Link]:
    names = [parse_name(part[0].name) for part in parts]
    by_name = sorted(range(len(parts)), key=lambda index: (names[index][:2], parts[index][0].name))
    pairs = set(pairwise(by_name))
    intervals = {index: item for index, part in enumerate(parts) if (item := get_interval(part))}
    by_start = sorted(intervals, key=intervals.__getitem__)
    starts = [intervals[index].start for index in by_start]
    for index, (_, end) in intervals.items():
        window = slice(bisect_left(starts, end - TOLERANCE), bisect_right(starts, end + TOLERANCE))
        pairs.update((index, other) for other in by_start[window] if other != index)

    # The parts during which another camera of the same view was recording.
    concurrent: set[int] = set()
    for position, index in enumerate(by_start):
        for other in by_start[position + 1 : bisect_left(starts, intervals[index].end)]:
            is_same_view = not have_different_views(names[index], names[other])
            if is_same_view and intervals[index].is_simultaneous(intervals[other]):
                concurrent |= {index, other}

    for first, second in pairs:
        previous, current = parts[first][-1], parts[second][0]
        evidence = _find_evidence(previous, current)
        # Among several cameras, unrelated recordings may be contiguous by chance.
        if evidence == _Evidence.CLOCK_ONLY and not concurrent.isdisjoint((first, second)):
            continue
        if evidence is not None:
            yield evidence, _get_clock_error(previous, current), first, second


def _find_links_across_directories(recordings: Sequence[Recording]) -> Iterator[_Link]:
    """Yield the links to recordings that continue in the next directory, or on the next card."""
    by_first_name = defaultdict(list)
    for index, recording in enumerate(recordings):
        by_first_name[_make_name_key(recording[0], step=0)].append(index)
    for index, recording in enumerate(recordings):
        previous = recording[-1]
        for other in by_first_name.get(_make_name_key(previous, step=1), ()):
            current = recordings[other][0]
            if previous.directory_key == current.directory_key:
                continue
            has_clock = get_calendar_time(previous) is not None
            is_confirmed = has_clock and get_elapsed_time(previous, current) is not None
            is_confirmed &= is_contiguous(previous, current) or has_static_clock(previous, current)
            is_plausible = is_confirmed or _is_same_card(previous, current)
            if is_plausible and _find_evidence(previous, current) == _Evidence.CONSECUTIVE_NAMES:
                yield _Evidence.CONSECUTIVE_NAMES, _get_clock_error(previous, current), index, other


def _make_name_key(file: File, step: int) -> Hashable:
    """Return a key for the name that is ``step`` files after that of ``file``."""
    name = parse_name(file.name)
    if name.chapter:
        return name.chapter.recording, name.chapter.position + step
    if name.timestamp is not None and not name.numbers:
        return file, step  # such names have no successor that can be looked up
    return name.template, name.numbers[:-1], sum(name.numbers[-1:]) + step


def _find_evidence(previous: File, current: File) -> _Evidence | None:
    """Return the reason why ``current`` continues the recording of ``previous``, if it does."""
    first, second = parse_name(previous.name), parse_name(current.name)
    steps, elapsed = count_steps(first, second), get_elapsed_time(previous, current)
    if first.chapter and second.chapter:
        is_next = steps == 1 and first.chapter.recording == second.chapter.recording
        agrees = is_contiguous(previous, current) or has_static_clock(previous, current)
        is_unopposed = elapsed is None and first.chapter.affixes == second.chapter.affixes
        return _Evidence.CONSECUTIVE_NAMES if is_next and (agrees or is_unopposed) else None
    if elapsed is None or has_static_clock(previous, current):
        is_full = any(previous.size in sizes for sizes in _SPLIT_SIZES)
        is_split = steps == 1 and is_full and _SIZE_LIMITED_TEMPLATE.fullmatch(first.template)
        return _Evidence.CONSECUTIVE_NAMES if is_split else None
    if steps == 1:
        return _Evidence.CONSECUTIVE_NAMES if is_contiguous(previous, current) else None

    # Only the last chapter of a recording is shorter than the others.
    duration = previous.duration or 0
    if duration * (1 + _CHAPTER_VARIATION) < (current.duration or 0):
        return None
    if steps and steps > 1 and abs(elapsed - steps * duration) < _CHAPTER_VARIATION * duration:
        return _Evidence.SKIPPED_NAMES
    has_clock = get_calendar_time(previous) is not None
    if has_clock and is_contiguous(previous, current, allows_end_times=False):
        return None if have_different_views(first, second) else _Evidence.CLOCK_ONLY
    return None


def _get_clock_error(previous: File, current: File) -> float:
    return abs((get_elapsed_time(previous, current) or 0) - (previous.duration or 0))


def _is_same_card(first: File, second: File) -> bool:
    directories = [file.directory_key[1] for file in (first, second)]
    return directories[0].parent == directories[1].parent and all(
        _CARD_DIRECTORY.fullmatch(directory.name) for directory in directories
    )
