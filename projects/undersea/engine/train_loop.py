"""Assemble and run training, from a lazy config to an evaluated model file."""

import logging
import secrets
from collections.abc import Collection
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine import HookBase, create_ddp_model, default_writers
from detectron2.engine.hooks import CallbackHook, IterationTimer, LRScheduler, PeriodicCheckpointer
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage, EventWriter
from omegaconf import DictConfig, OmegaConf
from torch import nn

from .. import compat
from ..checkpoint import describe_config
from ..checkpoint.loading import get_class_names
from ..checkpoint.settings import find_setting_differences
from ..checkpoint.transfer import (
    adapt_class_layers,
    load_matching_weights,
    read_initial_weights,
    transfer_weights,
)
from ..checkpoint.weights import Weights
from ..config.defaults import add_train_defaults, get_dataset_names
from ..config.loading import set_num_classes
from ..data.catalog import cache_records, load_class_ids_and_names
from ..errors import InputError
from ..evaluation import Scores
from ..speed import prepare_for_training
from .checkpointer import RunCheckpointer, SnapshotCheckpointer, read_checkpoint
from .config_validation import (
    instantiate_list,
    validate_class_count,
    validate_training_from_scratch,
    validate_training_numbers,
)
from .environment import choose_device, get_configured_precision, preserve_random_state
from .evaluation import Scorer
from .hooks import (
    BestCheckpointerHook,
    BestScoreHook,
    MetricWriterHook,
    ResumableEvalHook,
    StopHook,
    WeightAverageHook,
)
from .model_copy import is_optimizable
from .muon import Muon
from .output_directory import RunDirectory
from .resume_validation import Recipe, save_overrides, validate_overrides
from .signals import StopRequest, handle_stop_signals
from .trainer import ReplayingTrainer, Trainer, can_replay_steps

logger = logging.getLogger(__name__)


@preserve_random_state()
@compat.disable_telemetry()
def train(
    cfg: DictConfig,
    resume: bool = False,
    overridden_keys: Collection[str] = (),
    run_directory: RunDirectory | None = None,
    weights: Weights | None = None,
    reporter: HookBase | None = None,
) -> Scores:
    """Train the model of ``cfg`` and return its last scores.

    On SIGINT or SIGTERM, it saves a checkpoint and raises :class:`TrainingInterrupted`.

    Args:
        resume: continue from the checkpoint in ``train.output_dir``, if there is one.
        overridden_keys: keys that the user has set, which may differ from the checkpoint's.
        run_directory: replaces ``train.output_dir``.
        weights: replaces ``train.init_checkpoint``.
        reporter: a hook that shows progress. It runs last, and replaces the log on stdout.
    """
    cfg = add_train_defaults(cfg)
    directory = run_directory or RunDirectory(cfg.train.output_dir)
    directory.require_no_overwrite(resume)
    run = _TrainingRun(cfg, directory, overridden_keys, weights)
    comm.synchronize()  # every process has read the directory before rank 0 writes to it
    with directory.lock(), directory.capture_logs(to_stdout=reporter is None):
        if resume and not directory.checkpoint_path.exists():
            logger.warning("There is no checkpoint in %s, so this run is new", directory.path)
        if comm.is_main_process():
            save_overrides(directory.overrides_path, cfg, overridden_keys)
        return run.train(reporter)


def build_trainer(cfg: DictConfig, model: nn.Module, precision: torch.dtype) -> Trainer:
    """Return a trainer without hooks, for a ``model`` that is already on its device."""
    optimizer_cfg = cfg.optimizer.copy()
    if optimizer_class := OmegaConf.select(optimizer_cfg, "_target_.optimizer_class"):
        optimizer_cfg._target_ = optimizer_class  # `adapt_optimizer` is for other trainers
    optimizer_cfg.params.model = model
    if isinstance(optimizer := instantiate(optimizer_cfg), Muon):
        optimizer.cuda_graphs = cfg.train.get("cuda_graphs", True)
    device_ids = [comm.get_local_rank()] if next(model.parameters()).is_cuda else None
    trainer = (ReplayingTrainer if can_replay_steps(cfg.train, model) else Trainer)(
        create_ddp_model(model, device_ids=device_ids, **cfg.train.ddp),
        instantiate(cfg.dataloader.train),
        optimizer,
        precision,
        cfg.train.max_gradient_norm,
        cfg.train.get("accumulation_steps", 1),
    )
    if trainer.device.type == "cuda" and not cfg.train.get("hooks"):  # which may read every step
        trainer.sync_period = cfg.train.log_period or 1
    return trainer


class _TrainingRun:
    """One run. The constructor validates the config and builds the model, and writes no file."""

    @cache_records()
    def __init__(
        self,
        cfg: DictConfig,
        directory: RunDirectory,
        overridden_keys: Collection[str],
        weights: Weights | None,
    ) -> None:
        self.device = choose_device(cfg.train.device)
        self.precision = get_configured_precision(cfg.train, self.device)
        class_ids, class_names = _load_classes(cfg)
        validate_training_numbers(cfg)
        validate_class_count(cfg, len(class_names), overridden_keys)
        self.directory, self.recipe = directory, Recipe.from_config(cfg)
        self.scorer = Scorer(cfg, class_names, self.precision)

        self.trainer_state: dict[str, Any] = {}
        if directory.checkpoint_path.exists():
            weights, stored_recipe, self.trainer_state = read_checkpoint(directory.checkpoint_path)
            validate_overrides(directory, cfg, overridden_keys, stored_recipe)
            if weights.class_names != class_names:
                raise InputError(
                    f"{weights.source} was trained on {weights.class_names}, not {class_names}"
                )
        self.start_step = self.trainer_state.get("iteration", -1) + 1

        self.cfg = cfg = cfg.copy()
        set_num_classes(cfg.model, len(class_names))
        self.info = describe_config(cfg, class_names, class_ids)
        if cfg.train.seed is None or cfg.train.seed < 0:
            cfg.train.seed = self.trainer_state.get(
                "seed", comm.all_gather(secrets.randbits(30))[0]
            )
        # The offset keeps a resumed run from repeating the batches of the first steps.
        seed_all_rng(cfg.train.seed + self.start_step * comm.get_world_size() + comm.get_rank())
        model, self.loading_report = _build_initial_model(cfg, class_names, weights)
        if cfg.train.sync_batch_norm and self.device.type == "cuda" and comm.get_world_size() > 1:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.to(self.device)
        self.model = prepare_for_training(model) if is_optimizable(model) else model
        decay = cfg.train.get("average_decay")
        self.average = WeightAverageHook(self.model, decay) if decay else None
        self.best_score = BestScoreHook(cfg.train.get("best_of"))
        self.stop_request = StopRequest()
        self.scores: Scores = {}

    def train(self, reporter: HookBase | None) -> Scores:
        cfg, max_iter = self.cfg, self.recipe.max_iter
        settings = self.info.class_names, self.device, self.precision, cfg.train.seed, self.recipe
        logger.info("Training %s on %s in %s, with train.seed=%d: %s", *settings)
        if self.loading_report:
            logger.warning(self.loading_report)
        writers = []
        if comm.is_main_process():
            user_writers = instantiate_list(cfg, "train.writers", EventWriter)
            writers = [*default_writers(str(self.directory.path), max_iter), *user_writers]
        try:
            with cache_records():
                self.trainer = build_trainer(cfg, self.model, self.precision)
                self._register_hooks(writers, reporter)
                if self.start_step < max_iter:
                    self.directory.save_config(cfg)
            with handle_stop_signals(self.stop_request.record):
                if self.trainer_state:
                    self.checkpointer.restore(self.trainer_state)
                    self.trainer_state.clear()  # frees its memory
                if self.start_step >= max_iter:
                    logger.info("The run in %s is already complete", self.directory.path)
                    return self._repeat_final_evaluation()
                self._run_steps()
                writers.clear()  # their hook has closed them
                return self.scores
        finally:
            for writer in writers:
                writer.close()

    def _register_hooks(self, writers: list[EventWriter], reporter: HookBase | None) -> None:
        """Register Detectron2's hooks in their usual order, and the user's before the writer."""
        options, max_iter = self.cfg.train, self.recipe.max_iter
        snapshots = SnapshotCheckpointer(self.model, self.directory.path, self.info)
        objects = {"checkpointer": snapshots, "model": self.model}
        user_hooks = instantiate_list(self.cfg, "train.hooks", HookBase, **objects)
        self.checkpointer = checkpointer = RunCheckpointer(
            self.trainer,
            self.directory,
            self.info,
            self.recipe,
            self.best_score,
            self.average,
            user_hooks,
            options.seed,
        )
        self.best_checkpointers = BestCheckpointerHook(user_hooks, checkpointer.use_final_weights)
        # A period of 0 means only at the end.
        checkpoint_period = options.get("checkpointer", {}).get("period", options.checkpoint_period)
        eval_period, log_period = options.eval_period or max_iter, options.log_period or max_iter
        self.eval_hook = ResumableEvalHook(
            eval_period,
            self._evaluate,
            options.get("score_start", False),  # the best model is then never worse than this one
            self.best_checkpointers.check_scores,
        )
        # A user's hook runs after the checkpointer, and may change its own state or the weights.
        save_user_changes = CallbackHook(
            before_train=lambda _: checkpointer.validate_hook_states(),
            after_step=lambda _: checkpointer.refresh(),
            after_train=lambda trainer: (
                checkpointer.refresh() if trainer.iter == max_iter else None
            ),
        )
        self.trainer.register_hooks(
            [
                IterationTimer(),
                LRScheduler(scheduler=instantiate(self.cfg.lr_multiplier)),
                self.average,
                PeriodicCheckpointer(checkpointer, checkpoint_period or max_iter),
                self.eval_hook,
                self.best_score,
                self.best_checkpointers,
                *user_hooks,
                save_user_changes if user_hooks else None,
                StopHook(self.stop_request, checkpointer.save),
                MetricWriterHook(writers, log_period, eval_period),
                reporter,
            ]
        )

    def _run_steps(self) -> None:
        try:
            self.trainer.train(self.start_step, self.recipe.max_iter)
        except (EOFError, OSError, RuntimeError):
            if not self.stop_request.signal_number or comm.get_world_size() > 1:
                raise
            self.checkpointer.save()  # the signal ended the loader's worker during this step
            self.stop_request.stop()

    def _repeat_final_evaluation(self) -> Scores:
        with EventStorage(self.start_step) as self.trainer.storage:
            for hook in self.best_checkpointers.hooks:
                hook.before_train()
            self.eval_hook.repeat_evaluation()
        return self.scores

    def _evaluate(self) -> Scores:
        # An evaluation may be long, so it starts from a checkpoint and a signal interrupts it.
        self.checkpointer.save()
        if self.stop_request.is_pending():
            self.stop_request.stop()
        with handle_stop_signals(self.stop_request.stop), self.checkpointer.use_final_weights():
            self.scores = self.scorer(self.model)
        validation_scores = self.scorer.get_validation_scores(self.scores)
        if self.best_score.update(validation_scores, self.trainer.completed_steps):
            self.checkpointer.write_checkpoint()
        if not self.directory.only_best:
            self.directory.save_scores(self.scores)
        comm.synchronize()
        return self.scores


def _load_classes(cfg: DictConfig) -> tuple[list[int], list[str]]:
    """Return the ids and names of the training set's classes, or of the config's if it has none."""
    names = get_dataset_names(cfg, "train")
    class_ids, class_names = load_class_ids_and_names(names) if names else ([], [])
    return class_ids, class_names or get_class_names(cfg)


def _build_initial_model(
    cfg: DictConfig, class_names: list[str], weights: Weights | None
) -> tuple[nn.Module, str]:
    """Return the model, and a report on ``train.init_checkpoint``. ``weights`` must fit exactly."""
    model = instantiate(cfg.model)
    if weights is not None:
        transfer_weights(weights, model, cfg, class_names)
        return model, ""
    if not cfg.train.init_checkpoint:
        validate_training_from_scratch(model)
        return model, ""
    weights = read_initial_weights(cfg.train.init_checkpoint)
    report = load_matching_weights(adapt_class_layers(weights, model, cfg, class_names), model)
    differences = find_setting_differences(weights, model)
    return model, "\n  another setting: ".join([report, *differences])
