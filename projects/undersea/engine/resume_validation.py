"""Record a run's settings, and reject accidental changes to them when it is resumed."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from ..checkpoint.architecture import find_part_name
from ..errors import InputError
from ..fileio.atomic_write import write_text_atomically
from ..serialization import stored_as
from .output_directory import RunDirectory

_RECIPE_KEYS = "train.max_iter", "dataloader.train.total_batch_size", "optimizer.lr"
_TEST_MAPPER = "dataloader.test.mapper"
# Overrides that the trained model depends on. Many change no tensor's shape, so the run's weights
# would load without an error.
_RECORDED_PREFIXES = (
    "model",
    "optimizer",
    "lr_multiplier",
    "dataloader.train",
    _TEST_MAPPER,
    "train.average_decay",
    "train.max_gradient_norm",
    "train.hooks",
)
_UNRECORDED_SUFFIXES = "num_workers", "checkpointing", "num_classes"  # the last follows the data
_OVERRIDE_HINT = "Repeat these overrides, or override the same keys with new values"


@dataclass(frozen=True)
class Recipe:
    """The values that determine a run's schedule. A checkpoint stores them."""

    max_iter: int = stored_as("steps")
    batch_size: int = stored_as("batch")
    learning_rate: float = stored_as("rate")

    @classmethod
    def from_config(cls, cfg: DictConfig) -> Self:
        return cls(*(OmegaConf.select(cfg, key, default=0) for key in _RECIPE_KEYS))

    def to_settings(self) -> dict[str, Any]:
        """Return the values by config key."""
        values = self.max_iter, self.batch_size, self.learning_rate
        return dict(zip(_RECIPE_KEYS, values, strict=True))


def require_same_settings(
    directory: Path,
    stored: Mapping[str, Any],
    current: Mapping[str, Any],
    changeable_keys: Collection[str],
    hint: str,
) -> None:
    """Raise if a ``current`` setting differs from the one ``stored`` by the run in ``directory``.

    Args:
        changeable_keys: the settings that may differ.
        hint: the end of the error message, which tells the user what to do.
    """
    keys = [key for key in current if key not in changeable_keys and current[key] != stored[key]]
    if keys:
        stored_text, current_text = (
            " ".join(f"{key}={settings[key]}" for key in keys) for settings in (stored, current)
        )
        raise InputError(
            f"the run in {directory} began with {stored_text}, which would now be "
            f"{current_text}. {hint}"
        )


def validate_overrides(
    directory: RunDirectory,
    cfg: DictConfig,
    overridden_keys: Collection[str],
    stored_recipe: Recipe | None = None,
) -> None:
    """Raise if ``cfg`` differs from the run in ``directory`` in a key that is not overridden.

    Args:
        stored_recipe: of a run that is resumed. Without it, only ``model`` is compared.
    """
    stored = _read_overrides(directory.overrides_path)
    keys = (key for key in stored if stored_recipe or key.startswith("model"))
    current = {key: _serialize_value(cfg, key) for key in keys}
    if stored_recipe:
        stored |= stored_recipe.to_settings()
        current |= Recipe.from_config(cfg).to_settings()
    if "train.epochs" in overridden_keys:
        overridden_keys = [*overridden_keys, "train.max_iter"]
    require_same_settings(directory.path, stored, current, overridden_keys, _OVERRIDE_HINT)


def restore_test_overrides(
    directory: RunDirectory, cfg: DictConfig, overridden_keys: Collection[str]
) -> None:
    """Repeat the run's overrides of the test mapper in ``cfg``, except for ``overridden_keys``."""
    stored = _read_overrides(directory.overrides_path)
    values = {key: json.loads(text) for key, text in stored.items() if key.startswith(_TEST_MAPPER)}
    # A stored `_target_` is only a label, so a whole mapper is restored key by key.
    arguments = values.pop(_TEST_MAPPER, {})
    values |= {
        f"{_TEST_MAPPER}.{name}": arguments[name] for name in arguments.keys() - {"_target_"}
    }
    for key, value in values.items():
        is_overridden = any(f"{key}.".startswith(f"{other}.") for other in overridden_keys)
        if not is_overridden and "_target_" not in json.dumps(value):
            OmegaConf.update(cfg, key, value, merge=False)


def save_overrides(path: Path, cfg: DictConfig, overridden_keys: Collection[str]) -> None:
    """Record the values of those ``overridden_keys`` that the trained model depends on."""
    values = {
        key: _serialize_value(cfg, key)
        for key in overridden_keys
        if key.startswith(_RECORDED_PREFIXES)
        and not (key in _RECIPE_KEYS or key.endswith(_UNRECORDED_SUFFIXES))
    }
    if not values:
        path.unlink(missing_ok=True)
        return
    with write_text_atomically(path) as file:
        json.dump(values, file, indent=2)


def _read_overrides(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _serialize_value(cfg: DictConfig, key: str) -> str:
    """Return the value of ``key`` as JSON, which is also valid in an override."""
    value = OmegaConf.select(cfg, key, default="the class's default")
    container = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    return json.dumps(container, default=_get_target_name)


def _get_target_name(target: object) -> str:
    """Return the stored name of a model part, or the name by which a config imports a target."""
    return find_part_name(target) or getattr(target, "__name__", type(target).__name__)
