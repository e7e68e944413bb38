"""Read an Excel workbook as the text cells that its CSV export would have."""

import datetime
import re
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from ..errors import InputError

# openpyxl has no exception class for a corrupt file. XML errors derive from SyntaxError.
_READ_ERRORS = BadZipFile, LookupError, OSError, SyntaxError, TypeError, ValueError, zlib.error


def read_worksheets(path: Path) -> list[list[list[str]]]:
    """Return the rows of each worksheet of an .xlsx file. A formula gives its saved result."""
    import openpyxl  # slow to import, and rarely needed

    with path.open("rb") as file:
        try:
            worksheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for worksheet in worksheets:
                worksheet.reset_dimensions()  # some programs declare too small a range
            return [[list(map(_format_cell, row)) for row in sheet.rows] for sheet in worksheets]
        except _READ_ERRORS as error:
            raise InputError(
                f"{path} is not a readable .xlsx workbook ({error}): save it again as .xlsx, "
                "without a password, or as CSV"
            ) from error


def _format_cell(cell: Any) -> str:
    """Return a cell as text. Dates are in ISO format, and numbers are not rounded for display."""
    number_format = (cell.number_format or "").lower()
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        case int() | float():
            width = len(number_format) if re.fullmatch("0+", number_format) else 0  # as in 007
            return f"{value:.15g}".zfill(width)
        case datetime.datetime() if value.time() == datetime.time() and "h" not in number_format:
            return value.date().isoformat()
        case datetime.datetime():
            return f"{value.date()} {_format_time(value.time(), number_format)}"
        case datetime.time() | datetime.timedelta():
            return _format_time(value, number_format)
    return str(value)


def _format_time(value: datetime.time | datetime.timedelta, number_format: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    minutes, seconds = divmod(value.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    text = f"{hours:0{number_format.count('h')}}:{minutes:02}"
    # Excel stores a typed 1:30 as 90 minutes with the format h:mm. It must read as 1:30 again,
    # which is 90 seconds in a deployments sheet.
    if not seconds and not re.search("ss|am/pm", number_format):
        return text
    return f"{text}:{seconds:09.6f}".rstrip("0").rstrip(".")
