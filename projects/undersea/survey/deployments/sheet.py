"""Read the deployments sheet, from a CSV file or an Excel workbook."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from ...errors import InputError
from ...fileio.csv_tables import is_missing_value, read_user_table, split_heading, unescape_cell
from .sheet_times import UNIT_SECONDS, SheetTime, check_times_of_day, parse_sheet_time

# The headings of each column without spaces and punctuation, in order of preference.
_HEADINGS = {
    "deployment": ("deployment", "deploymentid", "deploymentname", "opcode", "sample", "sampleid"),
    "path": ("path", "filepath", "videopath", "file", "filename", "video", "folder", "directory"),
    "camera": ("camera",),
    "chapter": ("chapter",),
}
_TIME_WORDS = {"start": "start", "begin": "start", "end": "end", "stop": "end", "finish": "end"}
_FILLER_WORDS = {"time", "video", "analysis", "period", "at", "in", "of", "h", "hh", "mm", "ss"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass
class SheetRow:
    """A row of the sheet. ``values`` has the non-empty cells of the user's columns, by heading."""

    number: int
    path: str  # unresolved
    values: dict[str, str]
    camera: str | None = None
    chapter: int | None = None
    times: dict[str, SheetTime] = field(default_factory=dict)  # by "start" and "end"


@dataclass
class SheetEntry:
    """A deployment, merged from all the rows with its name.

    Attributes:
        times: by "start" and "end". Where cameras differ, they are those of the first.
    """

    name: str
    rows: list[SheetRow] = field(default_factory=list)
    times: dict[str, SheetTime] = field(default_factory=dict)

    @property
    def start(self) -> float | None:
        return self.times["start"].seconds if "start" in self.times else None

    @property
    def end(self) -> float | None:
        return self.times["end"].seconds if "end" in self.times else None


@dataclass
class Sheet:
    path: Path
    columns: list[str]  # the headings of the user's columns
    entries: list[SheetEntry]
    notes: list[str]  # messages for the user


def read_sheet(path: Path) -> Sheet:
    table = read_user_table(path, _is_header)
    if table is None:
        raise InputError(f"{path} needs a header row with the columns deployment and path")
    delimiter, header, rows = table
    headings = {role: name for role in _HEADINGS if (name := _find_heading(header, role))}
    headings |= _find_time_headings(path, header)
    reserved = {name for role, name in headings.items() if role != "camera"}
    columns = [name for name in header if name and name not in reserved]

    entries: dict[str, SheetEntry] = {}
    for row_number, texts in rows:
        if texts[: len(header)] == header[: len(texts)] and _is_header(texts):
            continue  # as where two sheets were pasted together
        pairs = zip_longest(header, map(unescape_cell, texts), fillvalue="")
        cells = {
            heading: text if heading == headings["path"] else _normalize_text(text)
            for heading, text in pairs
            if text
        }
        try:
            row = _parse_row(row_number, cells, headings, columns, delimiter)
            name = cells[headings["deployment"]]
            _add_row(entries.setdefault(name.casefold(), SheetEntry(name)), row)
        except ValueError as error:
            raise InputError(f"{path}: row {row_number} {error}") from error
    if not entries:
        raise InputError(f"{path} lists no deployments")
    notes = list(_describe_unused_times(path, headings, columns, list(entries.values())))
    return Sheet(path, columns, list(entries.values()), notes)


def _is_header(cells: Sequence[str]) -> bool:
    return bool(_find_heading(cells, "deployment") and _find_heading(cells, "path"))


def _find_heading(header: Sequence[str], role: str) -> str | None:
    by_key = {"".join(split_heading(heading)): heading for heading in reversed(header)}
    return next((by_key[key] for key in _HEADINGS[role] if key in by_key), None)


def _find_time_headings(path: Path, header: Sequence[str]) -> dict[str, str]:
    """Return the headings of the start and the end, such as "Start time (s)"."""
    headings: dict[str, str] = {}
    for role in ("start", "end"):
        matches = [heading for heading in header if _get_time_role(heading) == role]
        matches = [heading for heading in matches if heading.casefold() == role] or matches
        if len(matches) > 1:
            raise InputError(
                f"{path} has the columns {matches[0]!r} and {matches[1]!r}: name the one with the "
                f"time into the recording {role!r}"
            )
        headings |= {role: matches[0]} if matches else {}
    return headings


def _get_time_role(heading: str) -> str | None:
    words = split_heading(re.sub("(?i)time", " time ", heading))
    remaining = [word for word in words if word not in _FILLER_WORDS and word not in UNIT_SECONDS]
    return _TIME_WORDS.get(remaining[0]) if len(remaining) == 1 else None


def _parse_row(
    number: int, cells: dict[str, str], headings: dict[str, str], columns: list[str], delimiter: str
) -> SheetRow:
    if "" in cells:
        raise ValueError(f"has the value {cells['']!r} in a column without a header")
    for role in ("deployment", "path"):
        if headings[role] not in cells:
            raise ValueError(f"has no {role}")
    values = {key: _convert_decimal_comma(cells[key], delimiter) for key in columns if key in cells}
    row = SheetRow(number, cells[headings["path"]].strip('"'), values)
    texts = {role: cells.get(heading, "") for role, heading in headings.items()}
    texts = {role: text for role, text in texts.items() if not is_missing_value(text)}
    row.camera = texts.get("camera", "").casefold() or None
    if "chapter" in texts:
        if not (match := re.fullmatch(r"([0-9]+)([.,]0*)?", texts["chapter"])):
            raise ValueError(f"has the chapter {texts['chapter']!r}, which is not a whole number")
        row.chapter = int(match[1])
    for role in ("start", "end"):
        if role in texts:
            units = map(UNIT_SECONDS.get, split_heading(headings[role]))
            try:
                row.times[role] = parse_sheet_time(texts[role], next(filter(None, units), None))
            except ValueError as error:
                raise ValueError(f"has an invalid {headings[role]}: {error}") from error
    try:
        is_alias = headings.get("start", "start").casefold() != "start"
        check_times_of_day(row.times.get("start"), row.times.get("end"), is_alias)
    except ValueError as error:
        raise ValueError(f"is ambiguous: {error}") from error
    return row


def _normalize_text(text: str) -> str:
    """Make text that looks the same equal, since deployments and sites are grouped by it."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _convert_decimal_comma(text: str, delimiter: str) -> str:
    # In a comma-delimited file, the comma in 1,250 is probably a thousands separator.
    is_thousands = delimiter == "," and _THOUSANDS_COMMA.fullmatch(text)
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) and not is_thousands else text


def _add_row(entry: SheetEntry, row: SheetRow) -> None:
    """Add ``row`` to ``entry``. Its times must agree with the other rows of the same camera."""
    entry.rows.append(row)
    for role, time in row.times.items():
        previous = entry.times.setdefault(role, time)
        if previous.seconds != time.seconds and row.camera == entry.rows[0].camera:
            raise ValueError(
                f"gives {entry.name} the {role} {time.text}, but an earlier row differs"
            )
    if entry.end is not None and entry.end <= (entry.start or 0):
        raise ValueError(f"makes {entry.name} end before it starts")


def _describe_unused_times(
    path: Path, headings: dict[str, str], columns: list[str], entries: list[SheetEntry]
) -> Iterator[str]:
    """Yield a note for each column that might be meant as the start or the end, but is not."""
    for column in columns:
        words = split_heading(column)
        roles = {_TIME_WORDS[word] for word in words if word in _TIME_WORDS}
        roles |= {"end"} if "duration" in words else set()
        texts = (row.values.get(column, "") for entry in entries for row in entry.rows)
        has_times = any(re.fullmatch(r"\d+(:\d\d)+([.,]\d+)?", text) for text in texts)
        has_times |= not {"frame", "duration", *UNIT_SECONDS}.isdisjoint(words)
        for role in sorted(roles - headings.keys()) if has_times else ():
            yield (
                f"The column {column!r} of {path.name} is only copied. To limit the analysed "
                f"span, give the time into the recording in a column {role!r}."
            )
