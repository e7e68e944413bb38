"""Errors that the user can fix, which commands print without a traceback."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_INSTALL_HINT = '`pip install ".[train]"` in the checkout of undersea'


class InputError(ValueError):
    """A file, name or setting is invalid. The message names it and the cause."""


class UnreadableFileError(InputError):
    """A file cannot be decoded. ``reason`` omits its ``path``, so that a report can be shared."""

    # `path` is optional because a DataLoader rebuilds a worker's error from its message alone.
    def __init__(self, reason: str, path: object = None) -> None:
        super().__init__(reason if path is None else f"{path} {reason}")
        self.reason = reason


class TrainingInterrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM interrupted a run, after its checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Interrupted, and saved a checkpoint. To continue, add --resume.")
        self.exit_status = 128 + signal_number


def require_modules(purpose: str, *names: str) -> None:
    """Raise an error with install instructions if a module of the ``train`` extra is missing."""
    if missing := [name for name in names if find_spec(name) is None]:
        raise ModuleNotFoundError(f"{purpose} needs {', '.join(missing)}: run {_INSTALL_HINT}")


def require_detectron2(purpose: str = "this", alternative: str = "") -> None:
    if find_spec("detectron2") is None:
        raise ModuleNotFoundError(
            f"{purpose} needs torch and Detectron2, which is not on PyPI. Run `make env`; or "
            f"{_INSTALL_HINT}, and then `conda install -c conda-forge detectron2` or `pip install "
            "--no-build-isolation git+https://github.com/facebookresearch/detectron2.git`"
            + (f". {alternative}" if alternative else "")
        )
    require_modules(purpose, "matplotlib", "scipy", "timm", "torch", "torchvision")


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message and a non-zero status on an interrupt or an error in the input."""
    try:
        yield
    except TrainingInterrupted as interrupt:
        print(f"\n{interrupt}", file=sys.stderr)
        sys.exit(interrupt.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        message = str(error)
        # torch re-raises a data loader worker's error with the worker's traceback as its message.
        if traceback.extract_tb(error.__traceback__)[-1].name == "reraise":
            message = message.splitlines()[-1].partition(": ")[2]
        sys.exit(f"error: {message}")
