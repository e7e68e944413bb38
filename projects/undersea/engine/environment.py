"""Select the device and the precision, and preserve the caller's random state."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device ``name``. ``None`` and "auto" select a GPU if there is one."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        device_count = torch.get_device_module(device).device_count()
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device: use auto, cpu or cuda") from error
    if device_count <= (device.index or 0):
        raise InputError(f"torch {torch.__version__} finds no device {name} on this machine")
    return device


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype ``name``. "auto" selects 16 bits if the hardware supports them natively."""
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise InputError(f"precision is {name!r}, expected one of auto, {', '.join(PRECISIONS)}")
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # oneDNN's check also passes on processors that only emulate bfloat16, slowly.
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def get_configured_precision(train: Mapping[str, Any], device: torch.device) -> torch.dtype:
    """Return the dtype of ``train.precision``. ``train.amp.enabled=false`` makes "auto" float32.

    ``train.amp.enabled=true`` has no effect, since "auto" is already mixed where that is faster.
    """
    is_amp_disabled = train.get("amp", {}).get("enabled") is False and train["precision"] == "auto"
    return choose_precision("float32" if is_amp_disabled else train["precision"], device)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore, on exit, all the state that Detectron2's ``seed_all_rng`` sets."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    hash_seed = os.environ.get("PYTHONHASHSEED")
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        os.environ.pop("PYTHONHASHSEED", None)
        os.environ.update({"PYTHONHASHSEED": hash_seed} if hash_seed else {})
