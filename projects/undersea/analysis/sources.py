"""The models that one figure compares."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.loading import ConfigSource
from ..errors import InputError

NO_CONFIG = "-"


class ModelSource(NamedTuple):
    """The arguments of ``load_model``, and the model's name in a figure."""

    name: str
    weights: str | Path | None = None
    config: ConfigSource | None = None


def make_model_sources(
    weights: Sequence[str] = (), configs: Sequence[str] = (), names: Sequence[str] = ()
) -> list[ModelSource]:
    """Pair ``weights`` with ``configs``. With neither, the only source is the bundled model.

    Args:
        configs: one for all ``weights``, or one for each, with :data:`NO_CONFIG` for none.
        names: one for each model. By default, the part of its path that distinguishes it.
    """
    paths = list(weights or configs or ["bundled"])
    if len(configs) not in (0, 1, len(paths)):
        raise InputError(
            f"--config has {len(configs)} values for {len(paths)} --weights: give one for all, or "
            f"one for each with {NO_CONFIG} for a model file that needs none"
        )
    if names and len(names) != len(paths):
        raise InputError(f"--names has {len(names)} values, expected {len(paths)}: one per model")
    model_configs = list(configs or [NO_CONFIG]) * (1 if len(configs) > 1 else len(paths))
    names = names or _shorten_paths(paths)
    return [
        ModelSource(name, path if weights else None, None if config == NO_CONFIG else config)
        for name, path, config in zip(names, paths, model_configs, strict=True)
    ]


def _shorten_paths(paths: Sequence[str]) -> list[str]:
    """Return each path's stem, or its run's name, with parent directories only to disambiguate."""
    stems = [Path(os.path.abspath(path)).with_suffix("") for path in paths]  # noqa: PTH100
    parts = [(stem.parent if stem.name == "model" else stem).parts for stem in stems]
    length = 1
    while len({path[-length:] for path in parts}) < len(set(parts)):
        length += 1
    return ["/".join(path[-length:]) for path in parts]
