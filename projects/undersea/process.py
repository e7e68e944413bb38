"""Settings that a command makes for its own process. No library call makes them."""

import ctypes
import io
import logging
import os
import platform
import sys
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def tune_process() -> None:
    """Make this process faster at running models, and keep harmless warnings off its screen."""
    keep_freed_memory()
    for stream in (
        sys.stdout,
        sys.stderr,
    ):  # a redirected one may lack a name's letters
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Our own errors name the file, which OpenCV's messages do not. It reads this when imported.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # Detectron2's anchor generators rely on a default that torch warns about.
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. The process then keeps the most memory that it ever needed.

    glibc maps each large block afresh, and faulting in the pages of a feature map takes longer
    than most of what is then done with it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_MMAP_MAX, 0)
