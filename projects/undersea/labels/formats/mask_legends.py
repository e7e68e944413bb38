"""Read the files that name the pixel values of semantic masks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...fileio.csv_tables import read_rows
from ...fileio.paths import normalize_path
from ...fileio.text import read_lines
from ..file_index import FileIndex
from ..label_maps import IGNORE, pack_colour

_FILE_NAMES = "classes.txt", "class_names.txt", "_classes.csv", "labelmap.txt"


class Legend(NamedTuple):
    names: dict[int, str]  # by pixel value
    as_colours: bool = False


def read_legend(index: FileIndex) -> Legend | None:
    """Return the legend of a mask data set, if any. Roboflow's copies in each split must agree."""
    paths = [path for path in index.files if normalize_path(path.name) in _FILE_NAMES]
    legends = list(map(_read_file, paths))
    for path, legend in zip(paths, legends, strict=True):
        if legend != legends[0]:
            raise InputError(f"{paths[0]} and {path} list different classes")
    return legends[0] if legends else None


def _read_file(path: Path) -> Legend:
    try:
        legend = _parse_file(path)
    except InputError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a valid list of classes: {error}") from error
    if not all(legend.names.values()):
        raise InputError(f"{path} has a class without a name")
    if not 2 <= (count := len(legend.names)) <= IGNORE:
        raise InputError(f"{path} lists {count} classes; expected 2 to {IGNORE}, with background")
    return legend


def _parse_file(path: Path) -> Legend:
    if normalize_path(path.name) == "_classes.csv":  # Roboflow's: a header, and then value, name
        _, rows = read_rows(path, lambda cells: len(cells) > 1)
        return Legend({int(value): name for _, (value, name, *_) in rows[1:]})
    lines = read_lines(path)
    if normalize_path(path.name) == "labelmap.txt":  # CVAT's: name:red,green,blue::
        entries = (line.split(":")[:2] for line in lines if not line.startswith("#"))
        names = {int(pack_colour(*np.array(rgb.split(","), int))): name for name, rgb in entries}
        return Legend(names, as_colours=True)
    return Legend(dict(enumerate(line for line in lines if line != "__ignore__")))
