"""Differences between conda-forge's Detectron2 (the 2021 release) and its main branch.

The project runs the same code on both. In the older build:

- ``get_detection_dataset_dicts`` and ``SemSegEvaluator`` need :func:`restore_numpy_aliases`.
- ``launch`` supports only NCCL, and ``AMPTrainer`` only float16 on CUDA.
- ``ShapeSpec`` is a named tuple where main has a dataclass, so configs call it lazily.

Neither build's ``model_zoo`` imports with current setuptools, and main may run uncompiled, so
nothing here uses that module or ``detectron2._C``.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch.distributed as dist
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager


class _NumpyWithAliases:
    int, float = int, float

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def restore_numpy_aliases(module: ModuleType) -> None:
    """Give one of Detectron2's modules the ``np.int`` and ``np.float`` that NumPy 1.24 removed."""
    vars(module)["np"] = _NumpyWithAliases()


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Disable iopath's telemetry, which logs a harmless traceback in conda-forge's build."""
    was_enabled = getattr(PathManager, "_enable_logging", False)
    PathManager.set_logging(False)
    try:
        yield
    finally:
        PathManager.set_logging(was_enabled)


def set_local_process_group(processes_per_machine: int) -> None:
    """Register the ranks of this machine with ``comm``. Only main has a function for this."""
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(processes_per_machine)


def run_after_backward_hooks(trainer: object) -> None:
    """Call the ``after_backward`` method of a trainer's hooks, which only main has."""
    if hasattr(trainer, "after_backward"):
        trainer.after_backward()
