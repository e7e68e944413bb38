"""A guard for ``torch.jit.trace``, which records values derived from a size as constants."""

import torch
from torch import Tensor


def pin_size(images: Tensor) -> Tensor:
    """Return ``images``, and make a trace raise an error for any other height and width."""
    if not torch.jit.is_tracing():
        return images
    return _require_size(images, [int(side) for side in images.shape[-2:]])


@torch.jit.script_if_tracing
def _require_size(images: Tensor, size: list[int]) -> Tensor:
    if list(images.shape[-2:]) != size:
        raise ValueError(
            f"this model was traced at the size {size}, but the input has {images.shape[-2:]}. "
            "For images of any size, export it to ONNX with `undersea export`"
        )
    return images
