"""Read and write model files: safetensors weights, with a JSON header in their metadata."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..fileio.atomic_write import write_atomically
from ..model_zoo.metadata import ModelInfo
from ..model_zoo.weight_encoding import HEADER_KEY, compress_weights, decompress_weights
from .header import decode_header, encode_header, report_invalid_header


def save_model(
    model: nn.Module, info: ModelInfo, path: str | Path, *, compress: bool = False
) -> None:
    """Write a model file with every weight. ``compress`` rounds them: see ``compress_weights``."""
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    if compress:
        tensors = _apply_in_numpy(compress_weights, tensors)
    with write_atomically(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, {HEADER_KEY: encode_header(info, tensors)}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], ModelInfo | None]:
    """Return the tensors of a safetensors file, and its metadata if it is a model file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            entries = file.metadata() or {}
            # Copy, so that a running model does not depend on the memory-mapped file.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a model file, or is truncated ({error})") from error
    if HEADER_KEY not in entries:
        return tensors, None
    info = decode_header(entries, tensors, path)
    if any(tensor.dtype == torch.int8 for tensor in tensors.values()):
        with report_invalid_header(path):
            tensors = _apply_in_numpy(decompress_weights, tensors)
    return tensors, info


def _apply_in_numpy(
    function: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    arrays = function({key: tensor.numpy() for key, tensor in tensors.items()})
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
