"""Read the tables of CoralNet and CoralNet-Toolbox, which have a row for each point."""

from collections import defaultdict
from pathlib import Path

from ...errors import InputError
from ...fileio.csv_tables import read_table, unescape_cell
from ...fileio.text import require_max_size
from ..class_names import normalize_class_name
from .point_lists import PointFile, PointList, RawPoint

_COLUMNS = "name", "row", "column", "label"
_MAX_BYTES = 500_000_000  # about five million points with CoralNet's machine suggestions
_FALSE_VALUES = "false", "0", "no", "faux", "falsch", "falso"  # Excel translates Booleans


def read_file(path: Path) -> PointFile | None:
    """Return the points that a person labelled, or ``None`` if the file has no such header."""
    require_max_size(path, _MAX_BYTES)
    table = read_table(path, lambda cells: len(set(_normalize_header(cells)) & set(_COLUMNS)) > 2)
    if table is None:
        return None
    keys = _normalize_header(table.header)
    for name in _COLUMNS:
        if (count := keys.count(name)) != 1:
            raise InputError(f"{path} needs one column named {name.capitalize()}, but has {count}")
    points, skipped_count = defaultdict(list), 0
    for row_number, cells in table.rows:
        if cells == table.header:  # concatenated files repeat the header
            continue
        values = dict(zip(keys, cells, strict=False))
        image, row, column, class_name = (unescape_cell(values.get(key, "")) for key in _COLUMNS)
        if _is_confirmed_point(values):
            location = f"row {row_number} of {path.name}"
            points[image].append(RawPoint(row, column, class_name, location))
        else:
            skipped_count += 1
    return PointFile([PointList(path, *item) for item in points.items()], skipped_count)


def _normalize_header(header: list[str]) -> list[str]:
    """Return the keys of the columns. A label's id is used only if it has no code."""
    keys = ["label" if key == "labelcode" else key for key in map(normalize_class_name, header)]
    return keys if "label" in keys else ["label" if key == "labelid" else key for key in keys]


def _is_confirmed_point(values: dict[str, str]) -> bool:
    """Return whether a row is a point with a person's label. "Review" is the Toolbox's blank."""
    return (
        values.get("label", "") not in ("", "Review")
        and values.get("annotator", "").casefold() != "robot"
        and values.get("verified", "").casefold() not in _FALSE_VALUES
        and values.get("annotationtype", "").casefold() in ("", "patch", "patchannotation")
    )
