"""Extract what a video's name says about its recording, its position in it, and its camera."""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

# GoPro's names, and some of DJI's, have a chapter and a recording number. Users add text around.
_CHAPTER_PATTERNS = (
    re.compile(r"(?P<model>G[HXS])(?P<chapter>\d\d)(?P<recording>\d{4})(?!\d)"),
    re.compile(r"(?P<model>G)(?:OPR|P(?P<chapter>\d\d))(?P<recording>\d{4})(?!\d)"),
    re.compile(r"(?P<model>DJI)_(?P<recording>\d{4})_(?P<chapter>\d{3})(?!\d)"),
)
_TIMESTAMP = re.compile(r"(?<!\d)(20\d\d)" + r"[-_:. THM]?(\d\d)" * 5 + r"(?!\d)")
_VIEW = re.compile(
    r"(?<![A-Z])(?:(LEFT|RIGHT|STARBOARD|STBD|FRONT|FORWARD|REAR|(?:PORT|BACK|L|R)(?![A-Z])"
    r"|[LR](?=CAM))|CAM(?:ERA)?([LR])(?![A-Z])"
    r"|CAM(?:ERA)?[-_ ]?(\d{1,3}(?!\d)|[A-H](?![A-Z])))"
)
_VIEW_SYNONYMS = {
    "L": "LEFT",
    "PORT": "LEFT",
    "R": "RIGHT",
    "STARBOARD": "RIGHT",
    "STBD": "RIGHT",
    "FORWARD": "FRONT",
    "BACK": "REAR",
}
_PRIMARY_VIEWS = frozenset({"LEFT", "FRONT"})


class Chapter(NamedTuple):
    recording: str
    position: int  # from 0
    affixes: tuple[str, str]  # the text before and after the camera's name for the file


class ParsedName(NamedTuple):
    """The parts of a video's name.

    Attributes:
        template: the file name without its numbers and timestamp, which is equal within a series.
        numbers: the numbers that ``template`` lacks.
        views: the words in the path that name a camera, such as ``LEFT`` or ``2`` for cam2.
            A word may occur several times, since a site's name such as Port Stephens has one too.
        timestamp: a date and time in the name, in seconds.
    """

    template: str
    numbers: tuple[int, ...]
    views: tuple[str, ...]
    chapter: Chapter | None
    timestamp: float | None


@lru_cache(2**16)
def parse_name(name: str) -> ParsedName:
    """Parse the relative path of a video."""
    path = PurePosixPath(name.upper())
    stem, timestamp = path.stem, None
    if match := _TIMESTAMP.search(stem):
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, match.groups())
            timestamp = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
            stem = stem.replace(match[0], "@")
    words = map("".join, _VIEW.findall(f"{path.parent}/{stem}"))
    return ParsedName(
        template=re.sub("[0-9]+", "#", stem) + path.suffix,
        numbers=tuple(map(int, re.findall("[0-9]+", stem))),
        views=tuple(_VIEW_SYNONYMS.get(word, word) for word in words),
        chapter=_parse_chapter(stem, path.suffix),
        timestamp=timestamp,
    )


def count_steps(first: ParsedName, second: ParsedName) -> int | None:
    """Return how far a counter advances from ``first`` to ``second``, if they are one series."""
    if have_different_views(first, second):
        return None
    if first.chapter and second.chapter and first.chapter.recording == second.chapter.recording:
        return second.chapter.position - first.chapter.position
    if first.template != second.template or len(first.numbers) != len(second.numbers):
        return None
    steps = [b - a for a, b in zip(first.numbers, second.numbers, strict=True) if a != b]
    if not steps:
        return 1 if (first.timestamp or 0) < (second.timestamp or 0) else 0
    return steps[0] if len(steps) == 1 else None


def have_different_views(first: ParsedName, second: ParsedName) -> bool:
    """Return whether each name has a word for a camera that the other lacks."""
    views, other_views = Counter(first.views), Counter(second.views)
    return bool(views - other_views and other_views - views)


def make_view_sort_key(name: str) -> int:
    """Return a sort key that is lowest for the left or front camera of a rig."""
    return -sum(view in _PRIMARY_VIEWS for view in parse_name(name).views)


def is_view_name(name: str) -> bool:
    """Return whether the name of a directory, such as L002, left or cam2, is that of a camera."""
    match = _VIEW.match(text := name.upper())
    return bool(match and re.fullmatch(r"[-_ ]?(CAM(ERA)?)?[-_ ]?\d*", text[match.end() :]))


def _parse_chapter(stem: str, suffix: str) -> Chapter | None:
    matches = (pattern.search(stem) for pattern in _CHAPTER_PATTERNS)
    if (match := next(filter(None, matches), None)) is None:
        return None
    first_number = 0 if match["model"] == "G" else 1  # GOPR0001 is followed by GP010001
    return Chapter(
        match["model"] + match["recording"] + suffix,
        int(match["chapter"] or 0) - first_number,
        (stem[: match.start()], stem[match.end() :]),
    )
