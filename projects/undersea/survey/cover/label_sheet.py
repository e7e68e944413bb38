"""Read and store the label sheet, which groups classes and says which are seabed or excluded."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...fileio.csv_tables import is_missing_value, read_user_table, split_heading, unescape_cell
from ...labels.class_names import normalize_class_name
from ..store import Store

_PROPERTY = "label_sheet"
# The headings of each column without spaces and punctuation, in order of preference.
_HEADINGS = {
    "label": ("label", "labelcode", "shortcode", "code", "class", "name"),
    "group": ("group", "functionalgroup", "category"),
    "role": ("role",),
}


class Role(StrEnum):
    SEABED = "seabed"
    OTHER = "other"  # part of the image, such as water or a fish
    EXCLUDED = "excluded"  # removed from every total, such as a tape or a shadow


class LabelEntry(NamedTuple):
    label: str
    group: str  # or empty
    role: Role | None


def read_label_sheet(path: Path) -> list[LabelEntry]:
    table = read_user_table(path, _is_header)
    if table is None:
        raise InputError(f"{path} needs a header row with the column label, and group or role")
    indices = _find_columns(table.header)
    entries: dict[str, LabelEntry] = {}
    group_roles: dict[str, Role] = {}
    for row_number, cells in table.rows:
        if cells == table.header:
            continue
        try:
            entry = _parse_row(cells, indices, len(table.header))
            if entries.setdefault(normalize_class_name(entry.label), entry)[1:] != entry[1:]:
                raise ValueError(f"lists {entry.label} again, with another group or role")
            if entry.group and entry.role in (Role.SEABED, Role.OTHER):
                role = group_roles.setdefault(normalize_class_name(entry.group), entry.role)
                if role != entry.role:
                    raise ValueError(f"has the role {entry.role}, but {entry.group} is {role}")
        except ValueError as error:
            raise InputError(f"{path}: row {row_number} {error}") from error
    return list(entries.values())


def save_label_sheet(store: Store, entries: list[LabelEntry]) -> None:
    rows = [{"label": item.label, "group": item.group, "role": item.role} for item in entries]
    store.set_property(_PROPERTY, rows)


def load_label_sheet(store: Store) -> list[LabelEntry]:
    rows = store.get_property(_PROPERTY) or ()
    return [
        LabelEntry(row["label"], row["group"], row["role"] and Role(row["role"])) for row in rows
    ]


def _is_header(cells: list[str]) -> bool:
    columns = _find_columns(cells)
    return "label" in columns and len(columns) > 1


def _find_columns(header: list[str]) -> dict[str, int]:
    keys = ["".join(split_heading(heading)) for heading in header]
    return {
        column: keys.index(key)
        for column, headings in _HEADINGS.items()
        for key in reversed(headings)
        if key in keys
    }


def _parse_row(cells: list[str], indices: dict[str, int], column_count: int) -> LabelEntry:
    if any(cells[column_count:]):
        raise ValueError("has more cells than the header")
    texts = {column: "".join(cells[index : index + 1]) for column, index in indices.items()}
    label, group, role = (" ".join(unescape_cell(texts.get(key, "")).split()) for key in _HEADINGS)
    if not label:
        raise ValueError("has no label")
    if not is_missing_value(role) and role.casefold() not in list(Role):
        raise ValueError(f"has the role {role!r}; expected {', '.join(Role)} or an empty cell")
    return LabelEntry(
        label,
        "" if is_missing_value(group) else group,
        None if is_missing_value(role) else Role(role.casefold()),
    )
