"""Draw feature maps beside their image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..media.images import read_image
from .figures import make_grid, require_row_count, show_image, use_figure_style
from .probe import HIGH_PASS, Probe

_PERCENTILES = 1, 99  # the range of the colours, since a few ViT tokens have very large values


@use_figure_style()
def draw_features(
    probes: Sequence[Probe],
    image_paths: Sequence[str | Path],
    layers: Sequence[str] = (),
    reduction: str = "norm",
) -> Figure:
    """Draw a row for each image and model, with a column for each map of ``layers``.

    Args:
        reduction: see :func:`reduce_channels`.
    """
    require_row_count(len(image_paths) * len(probes))
    rows = []
    for path in image_paths:
        image = read_image(path)
        for probe in probes:
            panels = {
                title: reduce_channels(values, "norm" if title == HIGH_PASS else reduction)
                for title, values in probe.record_maps(image, layers).items()
            }
            rows.append((f"{probe.name}: {Path(path).name}", probe.sizing.scale(image), panels))

    titles = list(dict.fromkeys(title for *_, panels in rows for title in panels))
    titles.sort(key=lambda title: title != HIGH_PASS)
    aspect = max(image.shape[0] / image.shape[1] for _, image, _ in rows)
    figure, grid = make_grid(len(rows), 1 + len(titles), aspect)
    for row_axes, (row_title, image, panels) in zip(grid, rows, strict=True):
        show_image(row_axes[0], image, row_title)
        for title, panel in panels.items():
            axes = row_axes[1 + titles.index(title)]
            colour_map = "gray" if title == HIGH_PASS else "viridis"
            extent = 0, image.shape[1], image.shape[0], 0
            axes.imshow(panel, colour_map, vmin=0, vmax=1, extent=extent)
            axes.set_title(title)
    return figure


def reduce_channels(feature_map: Tensor, reduction: str) -> np.ndarray:
    """Reduce ``feature_map`` (C, H, W) to an image with values from 0 to 1.

    Args:
        reduction: "norm" or "mean" over the channels, for (H, W); or "pca", for the first three
            principal components as (H, W, 3).
    """
    if reduction == "norm":
        values = feature_map.norm(dim=0)
    elif reduction == "mean":
        values = feature_map.mean(0)
    elif reduction == "pca":
        centred = feature_map.flatten(1) - feature_map.flatten(1).mean(1, keepdim=True)
        components = torch.linalg.eigh(centred @ centred.T).eigenvectors.flip(1)[:, :3]
        values = torch.zeros(*feature_map.shape[1:], 3)
        values.view(-1, 3)[:, : components.shape[1]] = centred.T @ components
    else:
        raise ValueError(f"reduction must be 'norm', 'mean' or 'pca', got {reduction!r}")
    low, high = np.percentile(values.numpy(), _PERCENTILES, axis=(0, 1))
    return ((values.numpy() - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
