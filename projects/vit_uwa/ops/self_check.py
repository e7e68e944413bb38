"""Compare newly loaded kernels with the PyTorch path, before any model depends on them."""

from itertools import product

import torch
from torch import Tensor

from . import portable
from .kernels import DTYPES, Kernels

# Channels and levels that select each kernel in csrc/dispatch.cuh.
_SHAPES = [(3, 2), (16, 2), *product((32, 64), (1, 3))]
_LEVELS = [(9, 12), (5, 6), (2, 3)]
_RESULT_NAMES = "output", "gradient of value", "gradient of locations", "gradient of weights"


def find_mismatch(kernels: Kernels, device: torch.device) -> str | None:
    """Describe the first result in which the kernels differ from the PyTorch path, if any."""
    for dtype, (channels, levels) in product(DTYPES, _SHAPES):
        tensors = _make_inputs(dtype, channels, levels)
        value, locations, weights, grad = (tensor.to(device) for tensor in tensors)
        inputs = value, [side for level in _LEVELS[:levels] for side in level], locations, weights
        results, references = (
            (backend.forward(*inputs), *backend.backward(grad, *inputs))
            for backend in (kernels, portable)
        )
        for name, actual, expected in zip(_RESULT_NAMES, results, references, strict=True):
            tolerance = max(4 * torch.finfo(dtype).eps, 1e-4) * expected.abs().max()
            if not (actual.float() - expected).abs().max() <= tolerance:
                return f"the {name}, in {dtype} with {channels} channels and {levels} levels"
    return None


def _make_inputs(dtype: torch.dtype, channels: int, levels: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    batch, queries, heads, points = 2, 37, 3, 4
    cells = sum(height * width for height, width in _LEVELS[:levels])
    samples = batch, queries, heads, levels, points

    def draw_uniform(*size: int) -> Tensor:
        return torch.rand(size, dtype=torch.float32, generator=generator, device="cpu")

    # Multiples of 1/1024 are exact, so both paths take the same side of a cell's centre.
    locations = (draw_uniform(*samples, 2) * 1536 - 256).round() / 1024
    value = draw_uniform(batch, cells, heads, channels)
    grad = draw_uniform(batch, queries, heads * channels)
    return (value - 0.5).to(dtype), locations, draw_uniform(*samples), (grad - 0.5).to(dtype)
