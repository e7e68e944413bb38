"""Fine-tune a model on labelled data, and evaluate the result."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase

from ..checkpoint import read_weights
from ..checkpoint.architecture import UnknownPartError, to_config
from ..config.loading import is_config
from ..engine import train
from ..engine.environment import choose_device, choose_precision, preserve_random_state
from ..engine.output_directory import RunDirectory, Scores
from ..engine.resume_validation import require_same_settings
from ..errors import InputError
from ..fileio.directories import SETTINGS_FILE, iterate_numbered_paths, select_output_directory
from ..inference import ModelOptions
from ..labels import LabelledData, LabelType, summarize_labels
from ..labels.check_report import require_valid_splits, write_check_report
from ..labels.training_hashes import create_hash_predicate
from ..progress import ProgressBar
from ..serialization import to_stored
from ..survey.training_data import read_training_data
from .config_builder import build_config, compute_max_short_side
from .evaluation import write_evaluation
from .evaluation_report import CURVES, write_curves
from .initial_model import InitialModel, load_initial_model
from .pseudo_masks import add_pseudo_masks
from .resized_image_cache import cache_resized_images
from .run_settings import SCHEDULE_OPTIONS, USER_OPTIONS, RunSettings, resolve_settings
from .species_training import train_species_head
from .thresholds import fit_thresholds
from .validation_split import (
    ensure_validation_split,
    move_training_images,
    restore_validation_split,
)

_DEFAULT_OUTPUT_DIRECTORY = "output/train"
_SIZE_RANGE = range(32, 4097)


@preserve_random_state()
def fine_tune(
    source: str | Path,
    output: str | Path | None = None,
    *,
    resume: bool = False,
    skip_problems: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> Scores:
    """Train on the labels in ``source``, and return the scores of the best model.

    Args:
        output: a new or empty directory; by default the next unused output/train.
        resume: continue the run in ``output``, or else the latest run.
        options: any of :data:`USER_OPTIONS`: see :class:`RunSettings`.
    """
    options = _validate_options(options)
    torch_device = choose_device(device)
    choose_precision(precision, torch_device)
    if resume and output is None:
        paths = iterate_numbered_paths(Path(_DEFAULT_OUTPUT_DIRECTORY))
        output = [None, *itertools.takewhile(Path.exists, paths)][-1]
    run = _select_run_directory(output, resume)
    stored_options = _load_stored_options(run) if resume else {}
    merged_options = stored_options | options
    weights, config = merged_options.get("start"), merged_options.get("config")

    schedule_flags = [
        f"--{name.replace('_', '-')}" for name in SCHEDULE_OPTIONS if merged_options.get(name)
    ]
    data = read_training_data(
        source, merged_options.get("task"), requires_review=True, prefer_species=not schedule_flags
    )
    print(summarize_labels(data))
    if not skip_problems:
        require_valid_splits(data, ("train", "val"))
    if data.label_type == LabelType.CROPS:
        if schedule_flags:
            flags = ", ".join(schedule_flags)
            raise InputError(f"species training has no schedule: leave out {flags}")
        model_options = ModelOptions(weights, config, device=device, precision=precision)
        return _run_species_training(data, model_options, _select_run_directory(output, resume))

    if run.checkpoint_path.exists():
        initial_model = load_initial_model(
            str(run.checkpoint_path), _get_required_config(run, stored_options.get("config")), data
        )
        settings = _restore_settings(run, options, data, initial_model)
    else:
        if resume:
            print("There is no checkpoint to resume, so this run starts from its beginning.")
        initial_model = load_initial_model(weights, config, data)
        has_generated_split = ensure_validation_split(
            data, initial_model, merged_options.get("seed", 0)
        )
        settings = resolve_settings(
            data, initial_model, torch_device, merged_options, has_generated_split
        )

    run = _select_run_directory(output, resume)  # again, since the check may have taken minutes
    with run.lock():
        settings.save(run.path / SETTINGS_FILE)
        write_check_report(data, run.path)
        print(
            f"\nTraining into {run.path} on {torch_device}: {settings.epoch_count} epochs, "
            f"{settings.step_count} steps of {settings.batch_size} images "
            f"at {settings.short_side} pixels"
        )
        with cache_resized_images(
            data.splits["train"], compute_max_short_side(settings), run.path
        ) as records:
            if not data.is_semantic:
                records = add_pseudo_masks(records, initial_model, settings, device, precision)
            cfg = build_config(
                data, records, initial_model, settings, run.path, torch_device, precision
            )
            train(
                cfg, resume, ["optimizer.lr"], run, initial_model.weights, _ProgressHook(run.path)
            )

        best_model = ModelOptions(
            run.model_path,
            _get_required_config(run, settings.config),
            device=device,
            precision=precision,
        )
        if not data.is_semantic:
            fit_thresholds(best_model, data.splits["val"])
    scores = write_evaluation(data, "val", best_model, run.path)
    print(f"The best model is {run.model_path}")
    return scores


def _get_required_config(run: RunDirectory, config: str | None) -> str | None:
    """Return ``config`` only if the run's model has custom parts, which require it."""
    if config is not None and (info := read_weights(run.checkpoint_path).info):
        with suppress(UnknownPartError):
            to_config(info.architecture)
            return None
    return config


def _run_species_training(
    data: LabelledData, model_options: ModelOptions, run: RunDirectory
) -> Scores:
    with run.lock():
        settings = RunSettings.for_species(data, model_options)
        settings.save(run.path / SETTINGS_FILE)
        write_check_report(data, run.path)
        scores = train_species_head(data, model_options, run)
    print(f"The model is {run.model_path}")
    return scores


def _validate_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate the user's ``options``, and return them in their stored form."""
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & {"epochs", "batch_size", "rate"}:
        if not 0 < options[name] < math.inf:
            raise InputError(f"{name} must be above 0, but is {options[name]}")
    for name, allowed in (("size", _SIZE_RANGE), ("seed", range(2**31))):
        if options.get(name, allowed[0]) not in allowed:
            raise InputError(f"{name} must be from {allowed[0]} to {allowed[-1]}")
    for name in options.keys() & {"start", "config"}:
        path = Path(options[name]).expanduser()
        options[name] = str(path.resolve() if path.is_file() else options[name])
    if "config" not in options and is_config(options.get("start", "")):
        options["config"] = options.pop("start")
    return options


def _select_run_directory(output: str | Path | None, resume: bool) -> RunDirectory:
    """Return the run directory. That of a run without a checkpoint may be reused."""
    if output is None or not Path(output, SETTINGS_FILE).expanduser().exists():
        return RunDirectory(
            select_output_directory(output, _DEFAULT_OUTPUT_DIRECTORY), only_best=True
        )
    run = RunDirectory(output, only_best=True)
    run.require_no_overwrite(resume, "--output")
    return run


def _load_stored_options(run: RunDirectory) -> dict[str, Any]:
    if not (path := run.path / SETTINGS_FILE).exists():
        return {}
    stored = to_stored(RunSettings.load(path))
    return {name: stored[name] for name in USER_OPTIONS}


def _restore_settings(
    run: RunDirectory, options: dict[str, Any], data: LabelledData, initial_model: InitialModel
) -> RunSettings:
    """Return a resumed run's settings. Only the learning rate may change, as after a NaN loss."""
    stored = RunSettings.load(run.path / SETTINGS_FILE)
    hint = f"To change that, start a new run --from {run.checkpoint_path}"
    current = options | {"classes": data.classes}
    require_same_settings(run.path, to_stored(stored), current, ["rate"], hint)
    if "train" in data.splits:
        move_training_images(data, create_hash_predicate(initial_model.training_hashes))
    if not (restore_validation_split(data, stored) and "train" in data.splits):
        raise InputError(f"{run.path} began on the images of {stored.data_path}. {hint}")
    return replace(stored, learning_rate=options.get("rate", stored.learning_rate))


class _ProgressHook(HookBase):
    """Shows a progress bar, and prints and plots the validation scores."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory

    def before_train(self) -> None:
        steps = {"initial": self.trainer.start_iter, "total": self.trainer.max_iter}
        self.progress_bar = ProgressBar(
            desc="Training", unit="step", leave=False, disable=None, **steps
        )

    def after_step(self) -> None:
        latest = self.trainer.storage.latest_with_smoothing_hint()
        self.progress_bar.set_postfix_str(f"loss {latest['total_loss'][0]:.2f}", refresh=False)
        self.progress_bar.update()
        self._report_scores()

    def _report_scores(self) -> None:
        latest, step = self.trainer.storage.latest(), self.trainer.iter
        scores = [
            f"{name} {latest[key][0]:.1f}"
            for key, name in CURVES.items()
            if key in latest and latest[key][1] == step
        ]
        if scores:
            progress = f"{self.trainer.completed_steps} of {self.trainer.max_iter}"
            self.progress_bar.write(f"Step {progress}: {', '.join(scores)}")
            write_curves(self.output_directory)

    def after_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:  # `EvalHook` has run the final evaluation
            self._report_scores()
        self.progress_bar.close()
