"""Where deformable attention samples for one point, and which patches DSGAT links to it.

Points and boxes are x and y in the pixels of the original image.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vit_uwa.deformable import DeformableAttention
from vit_uwa.tokens import Grid
from watermask import DSGAT

from ..errors import InputError
from .figures import make_grid, show_image, use_figure_style
from .probe import Probe

_MAX_COLUMN_COUNT = 4
_LEVEL_COLOURS = "#ffd21f", "#ff5c8a", "#7dff6b", "#c58bff"
_MAX_MARKER_AREA = 90  # in square points, for a sample with all of its head's weight


class SamplingPoints(NamedTuple):
    """The samples of one query of a deformable layer, for M heads, L levels and P points."""

    layer: str
    query: np.ndarray  # (2,), the centre of the query's cell
    locations: np.ndarray  # (M, L, P, 2)
    weights: np.ndarray  # (M, L, P)
    level_grids: list[Grid]


class PatchLinks(NamedTuple):
    """The graph of one DSGAT, with N nodes that each have K neighbours."""

    layer: str
    boxes: np.ndarray  # (N, 4), of each node's patch
    neighbours: np.ndarray  # (N, K), indices of nodes
    query_index: int


class _OperatorRecorder(TorchDispatchMode):
    """Passes the arguments of each call of the ``ms_deform_attn`` operator to ``callback``.

    A ``TorchFunctionMode`` would miss them: outside a dispatch mode, they bypass the dispatcher.
    """

    def __init__(self, callback: Callable[..., None]) -> None:
        super().__init__()
        self.callback = callback

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.vit_uwa.ms_deform_attn.default:
            self.callback(*args)
        return function(*args, **(kwargs or {}))


def record_attention(
    probe: Probe, image: np.ndarray, point: tuple[float, float]
) -> tuple[list[SamplingPoints], list[PatchLinks]]:
    """Return the attention of the cell that contains ``point``, in each layer of the model."""
    height, width = image.shape[:2]
    if not (0 <= point[0] < width and 0 <= point[1] < height):
        raise InputError(
            f"the point {point[0]:g},{point[1]:g} is outside the image, "
            f"which is {width} pixels wide and {height} high"
        )
    queries: list[tuple[str, list[Grid]]] = []
    samples: list[tuple[list[Grid], Tensor, Tensor]] = []
    maps: list[tuple[str, Grid, int]] = []
    graphs: list[Tensor] = []

    def record_queries(name: str, _: object, inputs: Sequence[Any]) -> None:
        queries.append((name, list(inputs[2])))

    def record_samples(_: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> None:
        samples.append((list(zip(shapes[::2], shapes[1::2], strict=True)), locations, weights))

    def record_map(name: str, convolution: Any, inputs: Sequence[Any]) -> None:
        maps.append((name, inputs[0].shape[2:], convolution.stride[0]))

    with ExitStack() as stack:
        for name, module in probe.model.named_modules():
            if isinstance(module, DeformableAttention):
                stack.enter_context(module.register_forward_pre_hook(partial(record_queries, name)))
            elif isinstance(module, DSGAT):
                stack.enter_context(
                    module.to_nodes.register_forward_pre_hook(partial(record_map, name))
                )
                stack.enter_context(
                    module.output.register_forward_pre_hook(lambda _, args: graphs.append(args[1]))
                )
        with _OperatorRecorder(record_samples):
            geometry = probe.run_model(image)

    # The width and height of the padded input, to which the layers' coordinates are relative.
    extent = (np.array([height, width]) * geometry.padded_size / geometry.size)[::-1]
    sampling_points = [
        _select_query(name, grids, *sample, np.array(point), extent)
        for (name, grids), sample in zip(queries, samples, strict=True)
    ]
    links = [
        _locate_patches(*layer, neighbours, np.array(point), extent)
        for layer, neighbours in zip(maps, graphs, strict=True)
    ]
    return sampling_points, links


def _select_query(
    layer: str,
    query_grids: list[Grid],
    level_grids: list[Grid],
    locations: Tensor,
    weights: Tensor,
    point: np.ndarray,
    extent: np.ndarray,
) -> SamplingPoints:
    """Select the query at ``point``, on the finest of ``query_grids``."""
    cell_counts = [math.prod(grid) for grid in query_grids]
    finest = int(np.argmax(cell_counts))
    cell_size = extent / query_grids[finest][::-1]
    column, row = (point // cell_size).astype(int)
    index = sum(cell_counts[:finest]) + row * query_grids[finest][1] + column
    return SamplingPoints(
        layer,
        np.array([column + 0.5, row + 0.5]) * cell_size,
        locations[0, index].numpy() * extent,
        weights[0, index].numpy(),
        level_grids,
    )


def _locate_patches(
    layer: str,
    grid: Grid,
    patch_size: int,
    neighbours: Tensor,
    point: np.ndarray,
    extent: np.ndarray,
) -> PatchLinks:
    """Compute the boxes of a graph's nodes. Cells after the last whole patch belong to no node."""
    rows, columns = np.indices([side // patch_size for side in grid]).reshape(2, -1)
    corners = np.stack([columns, rows, columns + 1, rows + 1], axis=1)
    boxes = corners * np.tile(patch_size * extent / grid[::-1], 2)
    distances = np.linalg.norm((boxes[:, :2] + boxes[:, 2:]) / 2 - point, axis=1)
    return PatchLinks(layer, boxes, neighbours.numpy(), int(distances.argmin()))


@use_figure_style()
def draw_attention(
    probe: Probe, image: np.ndarray, point: tuple[float, float] | None = None
) -> Figure:
    """Draw a panel for each deformable layer, and two for each DSGAT.

    Args:
        point: by default the centre of the BGR ``image``.
    """
    height, width = image.shape[:2]
    sampling_points, links = record_attention(probe, image, point or (width / 2, height / 2))
    painters = [partial(_draw_sampling_points, points) for points in sampling_points]
    painters += [partial(draw, graph) for graph in links for draw in (_draw_links, _draw_degrees)]
    if not painters:
        raise InputError(f"{probe.name} has neither deformable attention nor a DSGAT")
    row_count = math.ceil(len(painters) / _MAX_COLUMN_COUNT)
    figure, grid = make_grid(row_count, math.ceil(len(painters) / row_count), height / width)
    for axes, paint in zip(grid.flat, painters, strict=False):
        paint(axes, image)
    return figure


def _draw_sampling_points(points: SamplingPoints, axes: Axes, image: np.ndarray) -> None:
    show_image(axes, image, _shorten_name(points.layer))
    for level, (rows, columns) in enumerate(points.level_grids):
        axes.scatter(
            points.locations[:, level, :, 0].ravel(),
            points.locations[:, level, :, 1].ravel(),
            s=2 + _MAX_MARKER_AREA * points.weights[:, level].ravel(),
            color=_LEVEL_COLOURS[level % len(_LEVEL_COLOURS)],
            edgecolors="black",
            linewidths=0.3,
            label=f"{rows}×{columns}",
        )
    axes.plot(*points.query, "+", color="white", markersize=9)
    axes.legend(loc="lower right", fontsize=6, title="level", title_fontsize=6, handletextpad=0)


def _draw_links(links: PatchLinks, axes: Axes, image: np.ndarray) -> None:
    show_image(axes, image, f"{_shorten_name(links.layer)}: neighbours")
    centres = (links.boxes[:, :2] + links.boxes[:, 2:]) / 2
    for index in [*links.neighbours[links.query_index], links.query_index]:
        colour = "white" if index == links.query_index else _LEVEL_COLOURS[0]
        x1, y1, x2, y2 = links.boxes[index]
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour))
        axes.plot(*centres[[links.query_index, index]].T, color=colour, linewidth=0.5)


def _draw_degrees(links: PatchLinks, axes: Axes, image: np.ndarray) -> None:
    """Draw how many nodes have each patch as a neighbour."""
    degrees = np.bincount(links.neighbours.ravel(), minlength=len(links.boxes))
    show_image(axes, image, f"in-degree: {np.count_nonzero(degrees)} of {len(degrees)} are linked")
    centres = (links.boxes[:, :2] + links.boxes[:, 2:]) / 2
    axes.scatter(
        centres[degrees > 0, 0],
        centres[degrees > 0, 1],
        s=2 + _MAX_MARKER_AREA * degrees[degrees > 0] / len(degrees),
        color=_LEVEL_COLOURS[1],
        edgecolors="black",
        linewidths=0.3,
    )


def _shorten_name(module_name: str) -> str:
    for prefix in ("backbone.", "bottom_up.", "roi_heads."):
        module_name = module_name.removeprefix(prefix)
    return module_name.removesuffix(".attn")
