"""The Fourier spectra of feature maps, which show how much fine detail a layer keeps."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.ndimage import map_coordinates
from torch import Tensor

from ..fileio.csv_tables import write_spreadsheet
from ..media.images import read_image
from ..progress import ProgressBar
from .figures import make_grid, use_figure_style
from .probe import HIGH_PASS, Probe

_RADIUS = 32  # samples from frequency 0 to the Nyquist frequency
FREQUENCIES = np.linspace(0, 1, _RADIUS + 1)  # in units of π radians per cell


class Spectrum(NamedTuple):
    """The mean over images of :func:`compute_log_amplitudes`, for one map of one model."""

    model_index: int
    model_name: str
    layer: str
    log_amplitudes: np.ndarray


def compute_log_amplitudes(feature_map: Tensor) -> np.ndarray:
    """Return the log of the mean amplitude over the channels of ``feature_map`` (C, H, W).

    The result is relative to frequency 0, which is at its centre. It is resampled to a fixed square
    grid from -π to π, so that maps of different sizes can be averaged.
    """
    amplitudes = torch.fft.fft2(feature_map).abs().mean(0).clamp(min=1e-12).log().numpy()
    cycles_per_cell = np.linspace(-0.5, 0.5, 2 * _RADIUS + 1)
    bins = np.meshgrid(*(cycles_per_cell * side for side in amplitudes.shape), indexing="ij")
    return map_coordinates(amplitudes - amplitudes[0, 0], bins, order=1, mode="grid-wrap")


def compute_radial_profile(log_amplitudes: np.ndarray) -> np.ndarray:
    """Return the mean of ``log_amplitudes`` over all directions, at each of :data:`FREQUENCIES`."""
    radii = np.hypot(*(np.indices(log_amplitudes.shape) - _RADIUS)).round()
    return np.array([log_amplitudes[radii == radius].mean() for radius in range(_RADIUS + 1)])


def measure_spectra(
    probes: Sequence[Probe], image_paths: Sequence[str | Path], layers: Sequence[str] = ()
) -> list[Spectrum]:
    """Return the spectrum of each model and each map of ``layers``, averaged over the images."""
    means: dict[tuple[int, str], np.ndarray] = defaultdict(lambda: np.zeros(()))
    for path in ProgressBar(image_paths, "Measuring", leave=False, disable=None):
        image = read_image(path)
        for index, probe in enumerate(probes):
            maps = probe.record_maps(image, layers)
            maps.pop(HIGH_PASS, None)  # its absolute value has restored the low frequencies
            for layer, values in maps.items():
                term = compute_log_amplitudes(values) / len(image_paths)
                means[index, layer] = means[index, layer] + term
    return [
        Spectrum(index, probes[index].name, layer, mean) for (index, layer), mean in means.items()
    ]


@use_figure_style()
def draw_spectra(spectra: Sequence[Spectrum]) -> Figure:
    """Draw a column for each map: a row of spectra for each model, then their radial profiles."""
    layers = list(dict.fromkeys(spectrum.layer for spectrum in spectra))
    model_count = 1 + max(spectrum.model_index for spectrum in spectra)
    figure, grid = make_grid(model_count + 1, len(layers), aspect=0.8)
    for column, layer in zip(grid.T, layers, strict=True):
        layer_spectra = [spectrum for spectrum in spectra if spectrum.layer == layer]
        low, high = np.percentile([item.log_amplitudes for item in layer_spectra], [0.5, 99.9])
        plot = column[-1]
        for index, name, _, log_amplitudes in layer_spectra:
            picture = column[index].imshow(log_amplitudes, "magma", vmin=low, vmax=high)
            column[index].set_title(f"{name}: {layer}")
            figure.colorbar(picture, column[index].inset_axes((1.03, 0, 0.05, 1)))
            plot.plot(FREQUENCIES, compute_radial_profile(log_amplitudes), f"C{index}")
        plot.set_axis_on()
        plot.set(xlabel="frequency / π", ylabel="Δ log amplitude", xlim=(0, 1))
        plot.grid(alpha=0.3)
        plot.legend(plot.lines, [spectrum.model_name for spectrum in layer_spectra])
    return figure


def write_profiles(spectra: Sequence[Spectrum], path: Path) -> None:
    rows = (
        [name, layer, frequency, round(float(value), 4)]
        for _, name, layer, log_amplitudes in spectra
        for frequency, value in zip(
            FREQUENCIES.tolist(), compute_radial_profile(log_amplitudes), strict=True
        )
    )
    write_spreadsheet(path, ["model", "layer", "frequency", "log_amplitude"], rows)
