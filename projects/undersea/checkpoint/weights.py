"""Read weights in any supported format, and load them into a model only if every key matches."""

import argparse
import io
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from .. import compat
from ..errors import InputError
from ..model_zoo.bundled import locate_weights
from ..model_zoo.metadata import ModelInfo
from ..model_zoo.weight_encoding import HEADER_KEY
from .header import decode_header
from .key_mapping import Rules, select_published_rules, translate_key
from .model_file import read_safetensors
from .zoo_pickle import read_zoo_pickle

MODEL_PREFIX = "undersea://"  # marks a model file for Detectron2's scripts

# An unused counter, and two constants that some checkpoints store.
_IGNORED_SUFFIXES = "num_batches_tracked", "relative_position_index", "integral.project"
# Constants that older checkpoints of Detectron2 store.
_LEGACY_KEYS = re.compile(r"pixel_(mean|std)|.*anchor_generator\.cell_anchors\.\d+")
# MMDetection stores its best score as a NumPy scalar, under the name from NumPy 1 or 2.
# DeiT and timm store their command-line arguments.
_SCALAR = np.float64().__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


@dataclass(frozen=True)
class Weights:
    source: str | Path
    tensors: dict[str, Tensor]
    key_rules: Rules = ()  # from a model's keys to those of `tensors`
    class_names: list[str] | None = None
    info: ModelInfo | None = None
    is_caffe_style: bool = False  # trained on BGR images, as in Detectron2's model zoo

    @classmethod
    def from_info(cls, path: Path, tensors: dict[str, Tensor], info: ModelInfo | None) -> Self:
        return cls(path, tensors, (), info.class_names if info else None, info)

    def find_mismatches(self, model: nn.Module) -> dict[str, list[str]]:
        """Return the keys that do not match ``model``, grouped by the type of mismatch."""
        state = drop_ignored_keys(model.state_dict())
        expected = {translate_key(key, self.key_rules): tensor for key, tensor in state.items()}
        actual = drop_ignored_keys(self.tensors)
        unexpected = (key for key in actual if key not in expected)
        mismatches = {
            "missing": [key for key in expected if key not in actual],
            "unexpected": [key for key in unexpected if not _LEGACY_KEYS.fullmatch(key)],
            "of the wrong shape": [
                f"{key} is {tuple(actual[key].shape)}, not {tuple(tensor.shape)}"
                for key, tensor in expected.items()
                if key in actual and actual[key].shape != tensor.shape
            ],
        }
        return {reason: keys for reason, keys in mismatches.items() if keys}

    def load_into(self, model: nn.Module) -> None:
        if mismatches := self.find_mismatches(model):
            # The summary is last, so that it does not scroll off the screen.
            lines = [f"{reason}: {key}" for reason, keys in mismatches.items() for key in keys]
            summary = ", ".join(f"{len(keys)} {reason}" for reason, keys in mismatches.items())
            raise InputError(
                "\n  ".join([f"{self.source} does not fit the model:", *lines])
                + f"\nKeys: {summary}. Use the config that it was trained with"
            )
        state = model.state_dict()
        for key in drop_ignored_keys(state):
            state[key] = self.tensors[translate_key(key, self.key_rules)]
        model.load_state_dict(state)


def read_weights(source: str | Path) -> Weights:
    """Read a model file, a training checkpoint, or a checkpoint of MMDetection or Detectron2.

    Args:
        source: a path, or a URL that Detectron2's ``PathManager`` can download.
    """
    if isinstance(source, str) and "://" in (source := source.removeprefix(MODEL_PREFIX)):
        with compat.disable_telemetry():
            source = PathManager.get_local_path(source.partition("?matching_heuristics")[0])
    path = locate_weights(source)
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path} is only for surveys: name the model file that it was exported from"
        )
    with path.open("rb") as file:
        is_safetensors = file.read(9).endswith(b"{")  # its JSON header follows an 8-byte length
    if is_safetensors:
        return Weights.from_info(path, *read_safetensors(path))
    if path.suffix == ".pkl":
        tensors, author = read_zoo_pickle(path)
        is_caffe_style = author in ("Caffe2", "Detectron2 Model Zoo")
        return Weights(path, _extract_tensors(tensors, path), is_caffe_style=is_caffe_style)
    return extract_weights(read_pickle(path), path)


def extract_weights(content: dict[str, Any], path: Path) -> Weights:
    """Return the weights in a result of :func:`read_pickle`."""
    if "state_dict" in content:
        names = (content.get("meta") or {}).get("CLASSES")
        names = [names] if isinstance(names, str) else names and list(names)
        tensors = _extract_tensors(content["state_dict"], path)
        return Weights(path, tensors, select_published_rules(tensors), names)
    tensors = _extract_tensors(content.get("model", content.get("model_state", content)), path)
    info = decode_header(content, tensors, path) if HEADER_KEY in content else None
    return Weights.from_info(path, tensors, info)


def read_pickle(path: Path) -> dict[str, Any]:
    """Read a file from ``torch.save`` that contains only tensors and built-in types."""
    try:
        content = _unpickle_safely(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a checkpoint of only tensors and built-in types"
        ) from error
    except Exception as error:  # torch raises many types of exception for a damaged file
        raise InputError(f"{path} is not a checkpoint, or is truncated") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} contains no weights")
    return content


def can_unpickle_safely(state: object) -> bool:
    """Return whether :func:`read_pickle` could read ``state`` back from a checkpoint."""
    try:
        torch.save(state, buffer := io.BytesIO())
        _unpickle_safely(io.BytesIO(buffer.getvalue()))
    except (AttributeError, TypeError, pickle.PickleError):
        return False
    return True


def _unpickle_safely(file: Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals(_SAFE_GLOBALS):
        return torch.load(file, map_location="cpu", weights_only=True)


def _extract_tensors(state: Any, path: Path) -> dict[str, Tensor]:
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise InputError(f"{path} contains no weights")
    return {key.removeprefix("module."): tensor for key, tensor in state.items()}


def drop_ignored_keys(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in state.items() if not key.endswith(_IGNORED_SUFFIXES)}
