"""Tabulate the scores of runs, with the mean and standard deviation over their seeds."""

import json
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tabulate import tabulate

from ..errors import InputError

_SCORES_FILE, _CONFIG_FILE = "scores.json", "config.yaml"
DEFAULT_METRICS = (
    "bbox/AP",
    "segm/AP",
    "segm/AP50",
    "segm/AP75",
    "sem_seg/mIoU",
    "classification/accuracy",
)
_SEED_SUFFIX = re.compile(r"[-_./ ]*seed[-_= ]?\d+$", re.IGNORECASE)
_NUMBER_SUFFIX = re.compile(r"[-_./ ]+\d+$")
_CONFIG_PACKAGE = re.compile(r"detectron2\._cfg_loader\w{4}")  # is random for each load


class _ConfigLoader(yaml.BaseLoader):
    """Reads a Python object, such as an injector's class, as text that includes its YAML tag."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        return f"{node.tag} {value}" if ":python/" in node.tag else value


class Experiment(NamedTuple):
    """Runs that differ only in their seeds. Each run's scores have keys such as "segm/AP"."""

    name: str
    runs: list[dict[str, float]]


def read_experiments(paths: Sequence[Path]) -> list[Experiment]:
    """Read each run in or below ``paths``, and group those whose configs differ only in the seed.

    Runs without a config are grouped if their paths differ only in a suffix such as ``_seed2``.
    """
    directories = list(dict.fromkeys(run for path in paths for run in _find_runs(path)))
    root = Path(os.path.commonpath([directory.parent for directory in directories]))
    groups: dict[str, list[Path]] = defaultdict(list)
    for directory in directories:
        key = _read_settings(directory) or _SEED_SUFFIX.sub("", directory.as_posix())
        groups[key].append(directory)

    run_names = [[run.relative_to(root).as_posix() for run in runs] for runs in groups.values()]
    names = [_find_common_name(group) or root.name for group in run_names]
    name_counts = Counter(names)
    return [
        Experiment(name if name_counts[name] == 1 else ", ".join(group), [*map(_read_scores, runs)])
        for name, group, runs in zip(names, run_names, groups.values(), strict=True)
    ]


def format_scores(
    experiments: Sequence[Experiment], metrics: Sequence[str] = (), latex: bool = False
) -> str:
    """Format a row for each experiment, as a Markdown table or a LaTeX one for booktabs.

    Args:
        metrics: keys or their last parts, so "AP50" selects both "bbox/AP50" and "segm/AP50".
    """
    keys = list(dict.fromkeys(key for item in experiments for run in item.runs for key in run))
    matches = {
        metric: [key for key in keys if f"/{key}".endswith(f"/{metric}")]
        for metric in metrics or DEFAULT_METRICS
    }
    columns = list(dict.fromkeys(key for group in matches.values() for key in group))
    if missing := [
        metric for metric in matches if not matches[metric] and (metrics or not columns)
    ]:
        raise InputError(f"no run has {' or '.join(missing)}; --metrics can be {', '.join(keys)}")
    table = [
        ["Experiment", "Runs", *columns],
        *(
            [name, str(len(runs)), *(format_score(runs, key) for key in columns)]
            for name, runs in experiments
        ),
    ]
    if not latex:
        table = [[re.sub(r"([|*<\[`\\])", r"\\\1", cell) for cell in row] for row in table]
    text = tabulate(
        table,
        "firstrow",
        "latex_booktabs" if latex else "pipe",
        disable_numparse=True,
        colalign=["left", *["right"] * (1 + len(columns))],
    )
    return text.replace("±", r"$\pm$") if latex else text


def format_score(runs: Sequence[dict[str, float]], key: str) -> str:
    """Format the mean and sample standard deviation of ``key``, over the runs that have it."""
    if not (values := [run[key] for run in runs if key in run]):
        return ""
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    count = f" (n = {len(values)})" if len(values) < len(runs) else ""
    return f"{statistics.fmean(values):.1f}{spread}{count}"


def _find_runs(path: Path) -> list[Path]:
    path = path.expanduser()
    if path.name == _SCORES_FILE and path.is_file():
        return [path.parent.resolve()]
    if (path / _SCORES_FILE).is_file():
        return [path.resolve()]
    if not (files := sorted(path.rglob(_SCORES_FILE))):
        cause = f"contains no {_SCORES_FILE}" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}: expected the output directory of a run, or its parent")
    return [file.parent.resolve() for file in files]


def _read_scores(directory: Path) -> dict[str, float]:
    path = directory / _SCORES_FILE
    try:
        scores = json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not (values := dict(_iterate_scores(scores, ()))):
        raise InputError(f'{path} has no score, expected the form {{"segm": {{"AP": 25.0}}}}')
    return values


def _iterate_scores(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _iterate_scores(child, (*keys, key))
    elif keys and isinstance(node, int | float):
        yield "/".join(keys), node


def _read_settings(directory: Path) -> str | None:
    """Return a run's config in a canonical form, without its seed and its output directory."""
    path = directory / _CONFIG_FILE
    if not path.is_file():
        return None
    try:
        config = yaml.load(path.read_bytes(), _ConfigLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not (isinstance(config, dict) and isinstance(config.get("train"), dict)):
        return None
    config["train"].pop("seed", None)
    output_directory = config["train"].pop("output_dir", "")
    # Other keys may contain the interpolated output directory.
    pattern = re.escape(f": {json.dumps(output_directory)[:-1]}") + '(?=["/])'
    return re.sub(pattern, ': "', _CONFIG_PACKAGE.sub("", json.dumps(config, sort_keys=True)))


def _find_common_name(run_names: Sequence[str]) -> str:
    if len(run_names) == 1:
        return run_names[0]
    for suffix in (_SEED_SUFFIX, _NUMBER_SUFFIX):
        if len(stems := {suffix.sub("", name) for name in run_names}) == 1:
            return stems.pop()
    return ", ".join(run_names)
