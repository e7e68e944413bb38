"""Grids of panels, drawn without pyplot's global state."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import InputError
from ..fileio.atomic_write import write_atomically
from ..media.transforms import downscale_image

MAX_ROW_COUNT = 64
PANEL_SIDE = 640  # pixels
_PANEL_WIDTH, _TITLE_HEIGHT, _DPI = 3.0, 0.3, 200  # inches, and dots per inch

# A `$` in the name of a file or a class is text. Fonts are TrueType, which publishers require.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42}


def use_figure_style() -> Any:
    """Return a context manager, or decorator, within which figures have the common style."""
    return mpl.rc_context(_STYLE)


def require_row_count(row_count: int) -> None:
    if not 0 < row_count <= MAX_ROW_COUNT:
        raise InputError(f"a figure can have 1 to {MAX_ROW_COUNT} rows, but this has {row_count}")


def make_grid(row_count: int, column_count: int, aspect: float) -> tuple[Figure, np.ndarray]:
    """Return a figure and its (rows, columns) of hidden axes. ``aspect`` is height over width."""
    require_row_count(row_count)
    row_height = _PANEL_WIDTH * min(aspect, 2) + _TITLE_HEIGHT
    figure = Figure((column_count * _PANEL_WIDTH, row_count * row_height), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return figure, grid


def make_plot(width: float = 5.0) -> tuple[Figure, Axes]:
    figure = Figure((width, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)
    return figure, axes


def show_image(axes: Axes, image: np.ndarray, title: str) -> None:
    """Draw a BGR ``image``, with the axes in its pixels."""
    height, width = image.shape[:2]
    axes.imshow(downscale_image(image, PANEL_SIDE)[..., ::-1], extent=(0, width, height, 0))
    axes.set_title(title)
    axes.set_autoscale_on(False)


def save_figure(figure: Figure, path: Path) -> None:
    """Write ``figure`` in the format that the suffix of ``path`` names."""
    with use_figure_style(), write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=_DPI)
