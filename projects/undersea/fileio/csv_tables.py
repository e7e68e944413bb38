"""Read and write tables that are exchanged with spreadsheet programs."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .atomic_write import write_text_atomically
from .text import read_text, require_max_size
from .workbooks import read_worksheets

_DELIMITERS = ",;\t|"
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_MISSING_VALUES = frozenset(["", "-", "--", "–", "—", "#n/a", "n/a", "na", "nan", "none", "null"])
_MAX_USER_TABLE_BYTES = 50_000_000

Row = tuple[int, list[str]]  # the row number, from 1, and the cells
RowPredicate = Callable[[list[str]], bool]


class Table(NamedTuple):
    delimiter: str
    header: list[str]
    rows: list[Row]  # the non-empty rows after the header


def read_table(path: Path, is_header: RowPredicate) -> Table | None:
    """Return the table from the first row that ``is_header`` accepts, skipping any title rows."""
    delimiter, rows = read_rows(path, is_header)
    for index, (_, cells) in enumerate(rows):
        if is_header(cells):
            return Table(delimiter, cells, rows[index + 1 :])
    return None


def read_user_table(path: Path, is_header: RowPredicate) -> Table | None:
    """Read a table that a user has typed, like :func:`read_table`. Its headings must be unique."""
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is in an unsupported workbook format: save it as .xlsx or CSV")
    require_max_size(path, _MAX_USER_TABLE_BYTES)
    table = read_table(path, is_header)
    headings: set[str] = set()
    for heading in filter(None, table.header if table else ()):
        if heading.casefold() in headings:
            raise InputError(f"{path} has two columns that are named {heading!r}")
        headings.add(heading.casefold())
    return table


def split_heading(heading: str) -> list[str]:
    """Return the lower-case words of a heading such as "Start time (s)" or "startTime"."""
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).casefold())


def is_missing_value(cell: str) -> bool:
    """Return whether a cell is empty, or has a placeholder such as R's NA."""
    return cell.casefold() in _MISSING_VALUES


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that :func:`write_spreadsheet` puts before a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def read_rows(path: Path, is_sample: RowPredicate) -> tuple[str, list[Row]]:
    """Return the delimiter and the non-empty rows of a text or .xlsx file, with stripped cells.

    Args:
        is_sample: accepts a row of several cells that belongs to the table. The first such row
            selects the worksheet, or is the sample from which the delimiter is sniffed.
    """
    if path.suffix.lower() == ".xlsx":
        worksheets = list(map(_enumerate_rows, read_worksheets(path)))
        matches = (rows for rows in worksheets if any(is_sample(cells) for _, cells in rows))
        return "\t", next(itertools.chain(matches, worksheets), [])
    text = read_text(path)
    try:
        delimiter = _sniff_delimiter(text, is_sample)
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return delimiter, _enumerate_rows(reader)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {error}") from error


def write_spreadsheet(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> Path:
    """Write a CSV file that both Excel and R read. Text that resembles a formula is escaped."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_cell, row) for row in itertools.chain([header], rows))
    text = buffer.getvalue()
    # Excel garbles accents without a byte-order mark, but R may add the mark to a column name.
    with write_text_atomically(path, "utf-8" if text.isascii() else "utf-8-sig") as file:
        file.write(text)
    return path


def _sniff_delimiter(text: str, is_sample: RowPredicate) -> str:
    """Sniff one row, because title rows and ragged rows defeat ``csv.Sniffer`` on a full file."""
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # the default would prefer decimal commas to the semicolons between them
    for line in text.splitlines():
        if is_sample([cell.strip().strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]):
            return sniffer.sniff(line, _DELIMITERS).delimiter
    return ","


def _enumerate_rows(rows: Iterable[list[str]]) -> list[Row]:
    stripped_rows = ([cell.strip() for cell in row] for row in rows)
    return [(row_number, cells) for row_number, cells in enumerate(stripped_rows, 1) if any(cells)]


def _escape_cell(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    # A signed number, such as a latitude, is not a formula.
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(str(cell)) else cell
