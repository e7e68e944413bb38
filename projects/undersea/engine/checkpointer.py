"""Write a run's checkpoint and model files atomically, and read the checkpoint back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import Checkpointer, DetectionCheckpointer
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from ..checkpoint import save_model
from ..checkpoint.header import encode_header
from ..checkpoint.weights import Weights, can_unpickle_safely, extract_weights, read_pickle
from ..errors import InputError
from ..fileio.atomic_write import write_atomically
from ..model_zoo.metadata import ModelInfo
from ..model_zoo.weight_encoding import HEADER_KEY
from ..serialization import from_stored, to_stored
from .hooks import BestScoreHook, WeightAverageHook
from .output_directory import RunDirectory
from .resume_validation import Recipe
from .trainer import Trainer


class SnapshotCheckpointer(DetectionCheckpointer):
    """The checkpointer of a user's hooks. Its files are atomic, and open as model files do."""

    def __init__(self, model: nn.Module, directory: Path, info: ModelInfo) -> None:
        super().__init__(model, str(directory))
        self.info = info

    def save(self, name: str, **entries: Any) -> None:
        if self.save_to_disk:
            entries |= {key: item.state_dict() for key, item in self.checkpointables.items()}
            path = Path(self.save_dir, f"{name}.pth")
            _write_checkpoint_file(path, self.model, self.info, entries)
            self.tag_last_checkpoint(path.name)


class RunCheckpointer(Checkpointer):
    """Keeps one checkpoint, and the model files that derive from it. Only rank 0 writes."""

    def __init__(
        self,
        trainer: Trainer,
        directory: RunDirectory,
        info: ModelInfo,
        recipe: Recipe,
        best_score: BestScoreHook,
        average: WeightAverageHook | None,
        user_hooks: Sequence[HookBase],
        seed: int,
    ) -> None:
        super().__init__(trainer.model, str(directory.path), save_to_disk=comm.is_main_process())
        self.trainer, self.directory, self.info, self.recipe = trainer, directory, info, recipe
        self.best_score, self.average, self.user_hooks = best_score, average, user_hooks
        self.seed, self.saved_step = seed, 0

    def save(self, name: str = "", **_: Any) -> None:
        """Save the current step unless it is saved already. The file name is always the same."""
        if self.saved_step != self.trainer.completed_steps:
            self.write_checkpoint()

    def refresh(self) -> None:
        """Save the current step again if it is saved already, to include later changes."""
        if self.saved_step == self.trainer.completed_steps:
            self.write_checkpoint()

    def restore(self, trainer_state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(trainer_state)
        self.saved_step = self.trainer.completed_steps
        self._write_model_files()  # the run may have ended between its checkpoint and these

    def write_checkpoint(self) -> None:
        self.validate_hook_states()  # before the last valid checkpoint is replaced
        if self.save_to_disk:
            trainer_state = self.trainer.state_dict() | {"seed": self.seed}
            entries = {"recipe": to_stored(self.recipe), "trainer": trainer_state}
            _write_checkpoint_file(self.directory.checkpoint_path, self.model, self.info, entries)
        self._write_model_files()
        self.saved_step = self.trainer.completed_steps

    def validate_hook_states(self) -> None:
        """Raise if a user's hook has state that cannot be unpickled without running code."""
        for hook in self.user_hooks:
            if not can_unpickle_safely(hook.state_dict()):
                raise InputError(
                    f"a run could not resume from the state_dict of {type(hook).__name__}. Store "
                    "only tensors, numbers, strings, lists and dicts in it"
                )

    def use_final_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the weights to evaluate and export."""
        return self.average.apply_averages() if self.average else nullcontext()

    def _write_model_files(self) -> None:
        if not self.save_to_disk:
            return
        with self.use_final_weights():
            if not self.directory.only_best:
                save_model(self.model, self.info, self.directory.model_path)
            if self.best_score.step == self.trainer.completed_steps:
                save_model(self.model, self.info, self.directory.best_model_path)
                if self.directory.only_best:
                    self.directory.save_scores(self.best_score.scores)


def read_checkpoint(path: Path) -> tuple[Weights, Recipe, dict[str, Any]]:
    """Return the weights, the recipe and the trainer's state."""
    content = read_pickle(path)
    if "trainer" not in content:
        raise InputError(f"{path} contains no training state to resume from")
    weights = extract_weights(content, path)
    return weights, from_stored(Recipe, content["recipe"]), content["trainer"]


def _write_checkpoint_file(
    path: Path, model: nn.Module, info: ModelInfo, entries: dict[str, Any]
) -> None:
    tensors = model.state_dict()
    with write_atomically(path) as file:
        try:
            torch.save({HEADER_KEY: encode_header(info, tensors), "model": tensors} | entries, file)
        except RuntimeError as error:  # torch wraps the OSError of a full disk
            raise error.__context__ or error from None
