"""Read the ``.pkl`` files of Detectron2's and Detectron's model zoos, without running code."""

import codecs
import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from torch import Tensor

from ..errors import InputError


def _make_numeric_dtype(name: str, *_: object) -> np.dtype:
    if (dtype := np.dtype(name, copy=True)).kind not in "biuf":
        raise pickle.UnpicklingError(f"it has an array of type {dtype}")
    return dtype


def _make_array(buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


# What a pickle may call, by its name in NumPy 2. Arrays are filled by their `__setstate__`.
_CONSTRUCTORS: dict[str, Any] = {
    "_codecs.encode": codecs.encode,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _make_numeric_dtype,
    "numpy.ndarray": None,  # only an argument of `_reconstruct`
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy._core.multiarray.scalar": lambda *_: None,  # metadata, such as a learning rate
    "numpy._core.numeric._frombuffer": _make_array,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": lambda data: torch.load(
        io.BytesIO(data), map_location="cpu", weights_only=True
    ),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        if qualified_name not in _CONSTRUCTORS:
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return _CONSTRUCTORS[qualified_name]


def read_zoo_pickle(path: Path) -> tuple[dict[str, Tensor], str]:
    """Return the tensors under Detectron2's keys, and the file's ``__author__``."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        arrays = content.get("model", content.get("blobs", content))
        tensors = {
            key: value if torch.is_tensor(value) else torch.tensor(value)
            for key, value in arrays.items()
            if isinstance(value, np.ndarray | Tensor) and not key.endswith("_momentum")
        }
        author = str(content.get("__author__", "" if "model" in content else "Caffe2"))
        return convert_c2_detectron_names(tensors)[0] if author == "Caffe2" else tensors, author
    except Exception as error:  # pickle raises many types of exception for a damaged file
        raise InputError(
            f"{path} is not a checkpoint of only arrays, or is truncated: {error}"
        ) from error
