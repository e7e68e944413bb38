"""Read a sheet's start and end times, and reject those that have a second plausible reading."""

import re
from typing import NamedTuple

from ...formatting import format_time, parse_time

UNIT_SECONDS = dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1) | dict.fromkeys(
    ["min", "mins", "minute", "minutes"], 60
)
_NUMBER_WITH_UNIT = re.compile(rf"([\d.,]+) ?({'|'.join(UNIT_SECONDS)})?", re.IGNORECASE)
_HOUR = 3600
_MIN_TIME_OF_DAY = 4  # hours. Smaller values are common as the time into a recording.
_MAX_DEPLOYMENT_HOURS = 3  # between two times of day
_ADVICE = "Write the time into the recording as hours:minutes:seconds, as in 0:02:30, or as 150 s"


class SheetTime(NamedTuple):
    """The time into a deployment's footage, from a cell.

    Attributes:
        has_unit: whether the cell or its heading leaves no doubt about the unit.
    """

    seconds: float
    text: str
    has_unit: bool


def parse_sheet_time(text: str, unit: int | None) -> SheetTime:
    """Parse a cell. ``unit`` is the number of seconds that its heading gives a plain number."""
    if match := _NUMBER_WITH_UNIT.fullmatch(text):
        unit = UNIT_SECONDS[match[2].lower()] if match[2] else unit
        if re.fullmatch(r"\d+[.,][0-5]\d", match[1]) and unit is None:
            raise ValueError(f"{text!r} may be seconds, or minutes and seconds. {_ADVICE}")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1]):
            raise ValueError(f"the comma in {text!r} may separate thousands. {_ADVICE}")
        return SheetTime(parse_time(match[1]) * (unit or 1), text, unit is not None)
    seconds = parse_time(text)
    if re.search(r":([6-9]\d|\d{3})", text):
        raise ValueError(f"{text!r} has more than 59 minutes or seconds. {_ADVICE}")
    return SheetTime(seconds, text, has_unit=text.count(":") == 2 or text[-1].isalpha())


def check_times_of_day(start: SheetTime | None, end: SheetTime | None, is_alias: bool) -> None:
    """Raise ``ValueError`` if times such as 09:15 and 10:15 could be read from a watch.

    Args:
        is_alias: whether the heading, such as "start time", could also be that of a time of day.
    """
    times = [time for time in (start, end) if time is not None]
    hours = [time.seconds / 60 for time in times if ":" in time.text and not time.has_unit]
    if start is None or len(hours) < len(times) or not (end or is_alias):
        return
    is_daytime = hours[0] >= _MIN_TIME_OF_DAY and hours[-1] < 24
    if is_daytime and hours[-1] - hours[0] <= _MAX_DEPLOYMENT_HOURS:
        raise ValueError(f"{_format_times(times)} may be the time of day. {_ADVICE}")


def check_against_footage(start: SheetTime | None, end: SheetTime | None, duration: float) -> None:
    """Raise ``ValueError`` if another reading of the times fits ``duration`` seconds of footage."""
    times = [time for time in (start, end) if time is not None]
    footage = f"the footage lasts {format_time(duration)}"
    for time in times:
        if ":" in time.text and time.seconds >= max(_MIN_TIME_OF_DAY * _HOUR, 2 * duration):
            raise ValueError(
                f"{time.text} is {time.seconds / _HOUR:.3g} hours, but {footage}. It may be the "
                f"time of day, or minutes that a spreadsheet has turned into hours. {_ADVICE}"
            )
        is_decimal = ":" not in time.text and time.seconds % 1
        if is_decimal and not time.has_unit and 60 * time.seconds < duration:
            raise ValueError(f"{time.text} may be seconds or minutes. {_ADVICE}")
    if end is not None and not end.has_unit:
        span = end.seconds - (start.seconds if start and not start.has_unit else 0)
        if 0.4 * duration <= 60 * span <= 2 * duration:
            raise ValueError(
                f"{_format_times(times)} selects only {span:g} s, but {footage}, so minutes may be "
                f"meant. {_ADVICE}"
            )


def _format_times(times: list[SheetTime]) -> str:
    return " to ".join(time.text for time in times)
