"""The high-frequency components prior (HFCP, Eq. 1-2)."""

import torch
from torch import Tensor


def extract_high_frequencies(images: Tensor, ratio: float, wrap: bool = True) -> Tensor:
    """Return the magnitude of ``images`` (B, C, H, W) after a high-pass filter, in float32.

    As in the published code, the removed frequencies form a square, not the cross of Eq. 1.

    Args:
        ratio: the square's fraction of the spectrum (the paper's τ).
        wrap: how to treat a square that exceeds the spectrum along an axis, as at τ = 0.25 for an
            aspect ratio beyond 4:1. If true, its start wraps around as in the published code, so
            that almost nothing is removed. If false, it is clamped.
    """
    height, width = images.shape[-2:]
    radius = torch.sym_int((height * width * ratio) ** 0.5 / 2)
    rows, columns = (_make_band(side, radius, wrap, images.device) for side in (height, width))

    # The square is off centre by half a bin. Taking the real part of the result is the same as
    # averaging the square with its mirror image, after which half of the spectrum is sufficient.
    half_width = width // 2 + 1
    square = rows.outer(columns[:half_width])
    mirrored = _mirror_band(rows).outer(_mirror_band(columns)[:half_width])
    spectrum = torch.fft.rfft2(images.float()) * (1 - (square + mirrored) / 2)
    return torch.fft.irfft2(spectrum, s=(height, width)).abs()


def _make_band(length: int, radius: int, wrap: bool, device: torch.device) -> Tensor:
    """Return a mask of the frequencies from ``-radius`` to ``radius - 1``, in FFT order."""
    # Without a slice or a branch on the size, one exported graph serves every size.
    indices = torch.arange(length, device=device) + length // 2
    indices = indices - length * (indices >= length)
    start = torch.full_like(indices, length // 2 - radius)
    if wrap:
        start = start + length * (start < 0)
    return ((start <= indices) & (indices < length // 2 + radius)).float()


def _mirror_band(band: Tensor) -> Tensor:
    return band.flip(0).roll(1)
