"""Parse and format times, counts and lists."""

import re
from collections.abc import Sequence

_MAX_LISTED_NAMES = 20
_TIME = re.compile(r"(\d+(?::\d+){0,2}(?:[.,]\d*)?|[.,]\d+) ?(AM|PM)?", re.IGNORECASE)


def parse_time(text: str) -> float:
    """Parse a time into seconds. It may be 90, 1:30, 0:01:30, or a spreadsheet's 12:01:30 AM."""
    if (match := _TIME.fullmatch(text.strip())) is None:
        raise ValueError(f"{text!r} is not a time such as 90, 1:30 or 0:01:30")
    fields = [float(field) for field in match[1].replace(",", ".").split(":")]
    if meridiem := match[2]:
        fields = [fields[0] % 12 + 12 * (meridiem.upper() == "PM"), *fields[1:], 0, 0][:3]
    return sum(field * 60**power for power, field in enumerate(reversed(fields)))


def format_time(seconds: float) -> str:
    """Format a time as 1:30.0 or, from one hour, as 1:01:30.0."""
    minutes, seconds = divmod(round(seconds, 1), 60)
    hours, minutes = divmod(int(minutes), 60)
    return f"{hours}:{minutes:02}:{seconds:04.1f}" if hours else f"{minutes}:{seconds:04.1f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str]) -> str:
    """Join names with commas, and only count those after the first twenty."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
