"""The compressed encoding of a model file's tensors, in NumPy, for both torch and OpenVINO."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..errors import InputError
from ..fileio.checksums import compute_array_checksum, verify_checksum

HEADER_KEY = "undersea"  # the entry of a model file's metadata that describes the model
SCALES_SUFFIX = ":scales"  # appended to the key of an int8 matrix, for the scales of its rows

_VIT_LINEAR_KEY = re.compile(r"(.*\.)?vit\.blocks\..*\.weight")
_FLOAT32_PREFIX = "species_head."  # its weights are large, and cancel each other
_MIN_FLOAT16_SIZE = 4096  # elements. Smaller tensors, such as the output layers, save little.
_FLOAT16_TOLERANCE = 2**-10  # of a tensor's largest magnitude


def quantize_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values (rows, columns) and scales (rows, 1) whose product is near ``matrix``."""
    scales = np.abs(matrix).max(1, keepdims=True).clip(1e-12) / 127
    return np.round(matrix / scales).astype(np.int8), scales


def compress_weights(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Encode a ViT's linear layers in int8, and other large tensors in float16 if they fit it.

    Vectors (biases, norm statistics) and other small tensors are unchanged.
    """
    stored = dict(weights)
    for key, array in weights.items():
        if array.dtype != np.float32 or array.ndim < 2 or key.startswith(_FLOAT32_PREFIX):
            continue
        if not np.isfinite(array).all():
            raise InputError(f"the tensor {key} has values that are not finite")
        if array.ndim == 2 and _VIT_LINEAR_KEY.fullmatch(key):
            stored[key], stored[key + SCALES_SUFFIX] = quantize_rows(array)
        elif array.size >= _MIN_FLOAT16_SIZE and _is_float16_safe(array):
            stored[key] = array.astype(np.float16)
    return stored


def decompress_weights(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Decode the result of :func:`compress_weights` to float32."""
    weights = {}
    for key, array in stored.items():
        if array.dtype == np.int8:
            weights[key] = array * stored[key + SCALES_SUFFIX]
        elif not key.endswith(SCALES_SUFFIX):
            weights[key] = array.astype(np.float32) if array.dtype == np.float16 else array
    return weights


def read_compressed_weights(path: Path) -> dict[str, np.ndarray]:
    """Verify the checksum of a compressed model file, and return its decoded weights."""
    try:
        with safe_open(path, "np") as file:
            expected_checksum = json.loads(file.metadata()[HEADER_KEY])["sha256"]
        stored = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is not a model file, or is truncated ({error})") from error
    verify_checksum(compute_array_checksum(stored), expected_checksum, path)
    return decompress_weights(stored)


def _is_float16_safe(array: np.ndarray) -> bool:
    """Return whether ``array`` neither overflows float16 nor loses precision to underflow."""
    with np.errstate(over="ignore"):
        max_error = np.abs(array.astype(np.float16) - array).max()
    return max_error <= _FLOAT16_TOLERANCE * np.abs(array).max()
