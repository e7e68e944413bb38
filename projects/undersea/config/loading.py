"""Find and load lazy configs, and override their keys."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from pydoc import locate
from typing import Any

import yaml
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetCatalog
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .. import compat
from ..errors import InputError
from . import resolvers  # noqa: F401 (it registers the interpolations)
from .defaults import add_train_defaults

ConfigSource = str | Path | DictConfig

_SUFFIXES = (".py", ".yaml", ".yml")
_CONFIG_DIRECTORY = Path(import_module("undersea.configs").__path__[0])

_datasets_of_configs: set[str] = set()  # the names that config files have registered


def list_config_names() -> list[str]:
    """Return the short names of the configs that ship with the package."""
    paths = (path for path in _CONFIG_DIRECTORY.glob("*/*.py") if path.parent.name != "common")
    return sorted(f"{path.parent.name}/{path.stem}" for path in paths)


def find_shipped_config(name: str | Path) -> Path:
    """Return the file of the config ``name``, whose prefix configs/ and suffix .py are optional."""
    short_name = Path(name).as_posix().removeprefix("configs/").removesuffix(".py")
    paths = {
        path.relative_to(_CONFIG_DIRECTORY).as_posix().removesuffix(".py"): path
        for path in _CONFIG_DIRECTORY.glob("*/**/*.*")
        if path.suffix in _SUFFIXES
    }
    if short_name not in paths:
        suggestion = _format_suggestion(short_name, list(paths))
        raise InputError(f"no config is named {str(name)!r}{suggestion}")
    return paths[short_name]


@compat.disable_telemetry()
def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> DictConfig:
    """Load a config by short name or path, and apply ``key=value`` overrides to it."""
    try:
        if isinstance(source, DictConfig):
            cfg = source
        else:
            with _allow_repeated_registration():
                cfg = LazyConfig.load(str(_find_config_file(source)))
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error
    if "MODEL" in cfg or "_BASE_" in cfg:
        raise InputError(
            f"{source} is a yacs config, which is for Detectron2's own scripts: run one with "
            "`python -m undersea.run_script`, or use a Python config"
        )
    if missing := [key for key in ("model", "dataloader", "train") if key not in cfg]:
        raise InputError(f"{source} is not a complete config: it has no {', '.join(missing)}")
    cfg = add_train_defaults(cfg)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"the override {override!r} is not of the form key=value")
        try:
            parsed = OmegaConf.from_dotlist([f"value={'null' if text == 'None' else text}"])
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"the value of the override {override!r} is malformed") from error
        _apply_override(cfg, key, _to_raw_container(parsed)["value"])
    return cfg


def is_config(source: str | Path) -> bool:
    """Return whether ``source`` names a config rather than weights, even if it is misspelt."""
    path = Path(source)
    is_short_name = not path.suffix and len(path.parts) > 1 and not path.exists()
    return is_short_name or path.suffix in _SUFFIXES


def escape_interpolations(text: str) -> str:
    """Escape interpolations in ``text``. OmegaConf halves the backslashes before a ``${``."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def set_num_classes(model: DictConfig, count: int) -> None:
    """Set the first literal ``num_classes``, which the other heads interpolate."""
    for node in _iterate_heads(model):
        if not OmegaConf.is_interpolation(node, "num_classes"):
            node.num_classes = count
            return


def get_num_classes(model: DictConfig) -> int:
    """Return the first ``num_classes``, or 0 if the model has no such key."""
    return next((node.num_classes for node in _iterate_heads(model)), 0)


def get_target(call: DictConfig | dict[str, Any]) -> Any:
    """Return the class or function of a lazy call. YAML configs give it by name."""
    target = call["_target_"]
    return locate(target) if isinstance(target, str) else instantiate(target)


def iterate_nodes(node: DictConfig | ListConfig) -> Iterator[DictConfig]:
    """Yield ``node`` and the mappings below it, parents first."""
    if isinstance(node, DictConfig):
        yield node
    for child in node.values() if isinstance(node, DictConfig) else node:
        if OmegaConf.is_config(child):
            yield from iterate_nodes(child)


def _find_config_file(source: str | Path) -> Path:
    path = Path(source)
    if path.is_file():
        if path.suffix not in _SUFFIXES:
            raise InputError(f"{source} is not a config: expected a .py or .yaml file")
        return path.resolve()
    return find_shipped_config(source)


def _iterate_heads(model: DictConfig) -> Iterator[DictConfig]:
    """Yield the nodes with ``num_classes``. A backbone's is that of its pretraining."""
    for node in iterate_nodes(model):
        if "num_classes" in node and "backbone" not in node._get_full_key(None).split("."):
            yield node


@contextmanager
def _allow_repeated_registration() -> Iterator[None]:
    """Let a config file register the data sets that a config file has registered before."""
    previous = {name: DatasetCatalog.pop(name) for name in _datasets_of_configs & {*DatasetCatalog}}
    other_names = set(DatasetCatalog)
    try:
        yield
    finally:
        _datasets_of_configs.update(set(DatasetCatalog) - other_names)
        for name in previous.keys() - set(DatasetCatalog):
            DatasetCatalog.register(name, previous[name])


def _apply_override(cfg: DictConfig, key: str, value: Any) -> None:
    *parent_names, leaf_name = key.split(".")
    node: Any = cfg
    for name in parent_names:
        _require_key(node, name, key)
        node = node[int(name)] if isinstance(node, ListConfig) else node.get(name)
    _require_key(node, leaf_name, key)

    values = _to_raw_container(node)
    current = values[int(leaf_name)] if isinstance(node, ListConfig) else values.get(leaf_name)
    if isinstance(value, dict) and isinstance(current, dict) and "_target_" not in value:
        for name, item in value.items():
            _apply_override(cfg, f"{key}.{name}", item)
    elif isinstance(value, str) and "${" not in value and _is_number_or_list(current):
        raise InputError(f"cannot set {key} to the text {value!r}: it is now {current!r}")
    else:
        OmegaConf.update(cfg, key, value, merge=False)


def _is_number_or_list(value: Any) -> bool:
    # Every resolver that takes arguments returns a number.
    calls_resolver = isinstance(value, str) and re.match(r"\$\{\w+:[^}]", value)
    return bool(calls_resolver) or isinstance(value, int | float | list)


def _require_key(node: Any, name: str, full_key: str) -> None:
    """Raise unless ``name`` is in ``node``, or is a parameter of the target of ``node``."""
    valid_names: list[str] = []
    if isinstance(node, ListConfig):
        valid_names = [str(index) for index in range(len(node))]
    elif isinstance(node, DictConfig):
        parameter_names = _iterate_parameter_names(get_target(node)) if "_target_" in node else ()
        valid_names = [*map(str, node), *parameter_names]
    if name not in valid_names:
        suggestion = _format_suggestion(name, valid_names)
        if valid_names and not suggestion:
            suggestion = f"; its keys are {', '.join(dict.fromkeys(valid_names))}"
        raise InputError(f"cannot set {full_key}: the config has no {name!r} there{suggestion}")


def _iterate_parameter_names(target: Any) -> Iterator[str]:
    """Yield the keywords that ``target`` accepts, following ``**kwargs`` up its base classes."""
    bases: Any = inspect.getmro(target)[:-1] if inspect.isclass(target) else ()
    for function in [base.__init__ for base in bases] or [target]:
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield parameter.name
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            return


def _to_raw_container(node: DictConfig | ListConfig) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _format_suggestion(name: str, valid_names: list[str]) -> str:
    matches = get_close_matches(name, set(valid_names))
    return f"; did you mean {' or '.join(matches)}?" if matches else ""
