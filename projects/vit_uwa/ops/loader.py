"""Find kernels that run on a GPU: built at installation, cached, or compiled now."""

import logging
import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from . import nvcc
from .kernels import Kernels
from .self_check import find_mismatch

logger = logging.getLogger(__name__)


@cache
def get_kernels(device_index: int) -> Kernels | None:
    """Return the kernels for one GPU, or None after a warning that gives the cause."""
    try:
        with torch.cuda.device(device_index):
            kernels = load_kernels("sm_{}{}".format(*torch.cuda.get_device_capability()))
        return verify_kernels(kernels, torch.device("cuda", device_index))
    except (OSError, RuntimeError) as error:
        _warn_once(str(error))
        return None


def verify_kernels(kernels: Kernels, device: torch.device) -> Kernels | None:
    """Return ``kernels`` if they agree with the PyTorch path on a device, forward and backward."""
    with torch.autocast(device.type, enabled=False):
        mismatch = find_mismatch(kernels, device)
    if mismatch is None:
        return kernels
    warnings.warn(
        f"The CUDA kernels of ms_deform_attn are wrong on {device}, in {mismatch}. It uses "
        "the slower PyTorch path instead. Please report this, with your GPU and CUDA version",
        stacklevel=1,
    )
    return None


def load_kernels(architecture: str) -> Kernels:
    """Load the first build of these sources that runs on the current device, or compile one."""
    directory, stem = get_cache_directory(), nvcc.get_library_stem()
    for library in (*nvcc.SOURCES.glob(f"{stem}_*"), *directory.glob(f"{stem}_{architecture}_*")):
        with suppress(OSError, RuntimeError):  # built for another GPU, driver or system
            return Kernels(library)
    logger.info("Compiling the deformable attention kernels for %s in %s", architecture, directory)
    return Kernels(nvcc.build(directory, architecture))


def get_cache_directory() -> Path:
    from torch.utils.cpp_extension import get_default_build_root  # slow: it imports setuptools

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root(), "vit_uwa")


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        "The CUDA kernels of ms_deform_attn are unavailable, so it runs in PyTorch: the same "
        "results, more slowly. To get them, install a C++ compiler and a CUDA toolkit that matches "
        f"PyTorch's (CUDA {torch.version.cuda}), and put nvcc on PATH or set CUDA_HOME. They then "
        f"compile on first use. The cause: {reason}",
        stacklevel=1,
    )
