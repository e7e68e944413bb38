"""The files in a run's output directory, its lock and its log."""

import fcntl
import json
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig
from detectron2.utils import comm
from omegaconf import DictConfig

from ..errors import InputError
from ..evaluation import Scores
from ..fileio.atomic_write import write_text_atomically

_LOG_FORMAT = logging.Formatter("[%(asctime)s] %(levelname)s: %(message)s", "%m/%d %H:%M:%S")

_locked_directories: set[Path] = set()  # by this process


class RunDirectory:
    """The output directory of a run. Every process may call the methods; only rank 0 writes.

    Args:
        only_best: ``model.safetensors`` and ``scores.json`` are the best model's, not the latest's.
    """

    def __init__(self, path: str | Path, only_best: bool = False) -> None:
        self.only_best = only_best
        self.path = Path(str(path)).expanduser()
        self.model_path = self.path / "model.safetensors"
        self.best_model_path = (
            self.model_path if only_best else self.path / "model_best.safetensors"
        )
        self.scores_path = self.path / "scores.json"
        self.checkpoint_path = self.path / "checkpoint.pth"
        self.overrides_path = self.path / "overrides.json"

    def require_no_overwrite(self, resume: bool, option: str = "train.output_dir") -> None:
        """Raise if training would overwrite a run or a model. ``option`` sets this directory."""
        if self.checkpoint_path.exists() and not resume:
            raise InputError(
                f"{self.path} contains a previous run: continue it with --resume, "
                f"or choose another {option}"
            )
        if not self.checkpoint_path.exists() and (
            self.model_path.exists() or self.best_model_path.exists()
        ):
            raise InputError(f"{self.path} contains a model: choose another {option}")

    def get_evaluation_directory(self, name: str) -> "RunDirectory":
        """Return this directory, or a subdirectory if this one has the scores of a run."""
        has_run = self.model_path.exists() and self.scores_path.exists()
        return RunDirectory(self.path / "evaluation" / name) if has_run else self

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory against other processes, until the outermost such context exits.

        The system releases the lock if the process is killed.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        directory = self.path.resolve()
        with ExitStack() as stack:
            # Closing any descriptor of the file releases a POSIX lock, so it is opened only once.
            if comm.is_main_process() and directory not in _locked_directories:
                file = stack.enter_context((directory / ".lock").open("a"))
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise InputError(f"another run is still using {self.path}") from None
                except OSError:
                    pass  # some cluster file systems do not support locks
                _locked_directories.add(directory)
                stack.callback(_locked_directories.discard, directory)
            yield

    @contextmanager
    def capture_logs(self, to_stdout: bool = True) -> Iterator[None]:
        """Send the logs of Detectron2 and undersea to ``log.txt``, and optionally to stdout."""
        rank = comm.get_rank()
        self.path.mkdir(parents=True, exist_ok=True)
        log_path = self.path / (f"log.txt.rank{rank}" if rank else "log.txt")
        handlers: list[logging.Handler] = [logging.FileHandler(log_path, encoding="utf-8")]
        if to_stdout and rank == 0:
            handlers.append(logging.StreamHandler(sys.stdout))
            handlers[1].addFilter(lambda record: not record.exc_info)  # it is raised as well
        try:
            with ExitStack() as stack:
                for logger in map(logging.getLogger, ("detectron2", "undersea")):
                    stack.callback(logger.setLevel, logger.level)
                    stack.callback(setattr, logger, "propagate", logger.propagate)
                    logger.setLevel(logging.INFO)
                    logger.propagate = False
                    for handler in handlers:
                        handler.setFormatter(_LOG_FORMAT)
                        logger.addHandler(handler)
                        stack.callback(logger.removeHandler, handler)
                yield
        finally:
            with suppress(OSError):  # a full disk has been reported for a more important file
                handlers[0].close()

    def save_config(self, cfg: DictConfig) -> None:
        if comm.is_main_process():
            LazyConfig.save(cfg, str(self.path / "config.yaml"))

    def save_scores(self, scores: Scores) -> None:
        if comm.is_main_process():
            with write_text_atomically(self.scores_path) as file:
                json.dump(_to_json_scores(scores), file, indent=2)


def _to_json_scores(scores: Any) -> Any:
    if isinstance(scores, Mapping):
        return {str(name): _to_json_scores(value) for name, value in scores.items()}
    # JSON has no NaN, which is the score of a class that the split lacks.
    return None if math.isnan(scores) else float(scores)
