"""Evaluate a model on a config's test set."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import instantiate
from detectron2.data import MetadataCatalog
from detectron2.evaluation import (
    DatasetEvaluator,
    DatasetEvaluators,
    inference_context,
    inference_on_dataset,
)
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf
from tabulate import tabulate
from torch import nn

from .. import compat
from ..checkpoint import build_with_weights, get_full_model_source, read_weights
from ..config.defaults import add_train_defaults, get_dataset_names
from ..config.loading import escape_interpolations, iterate_nodes
from ..errors import InputError
from ..evaluation import Evaluator, Scores
from ..modeling.introspection import predict_compact
from ..speed import prepare_for_inference
from .config_validation import require_integer
from .environment import autocast, choose_device, get_configured_precision, preserve_random_state
from .model_copy import copy_model, is_optimizable
from .output_directory import RunDirectory
from .resume_validation import restore_test_overrides, validate_overrides

logger = logging.getLogger(__name__)


@preserve_random_state()
@compat.disable_telemetry()
def evaluate(cfg: DictConfig, overridden_keys: Collection[str] = ()) -> Scores:
    """Evaluate ``train.init_checkpoint`` or, if that is only a backbone, the run's model file.

    Args:
        overridden_keys: keys that the user has set, and that may therefore differ from the run's.
    """
    cfg = add_train_defaults(cfg)
    directory = RunDirectory(cfg.train.output_dir)
    source = get_full_model_source(cfg) or directory.model_path
    if source is directory.model_path and not directory.model_path.exists():
        raise InputError(f"{source} does not exist: set train.init_checkpoint to a model")

    require_integer(cfg, "dataloader.test.num_workers")
    weights = read_weights(source)
    source_run = RunDirectory(Path(weights.source).parent)
    validate_overrides(source_run, cfg, overridden_keys)
    restore_test_overrides(source_run, cfg, overridden_keys)
    device = choose_device(cfg.train.device)
    model, info = build_with_weights(cfg.copy(), weights)
    name = "_".join([Path(source).stem, *get_dataset_names(cfg, "test")])
    if weights.info and weights.info.short_side != info.short_side:
        name += f"_{info.short_side}px"
    name += "_multiscale" if info.preprocessing.get("scales") else ""
    name += "_flip" if cfg.model.get("flip") else ""
    directory = directory.get_evaluation_directory(name)
    cfg.train.output_dir = escape_interpolations(str(directory.path))  # for the evaluators
    scorer = Scorer(cfg, info.class_names, get_configured_precision(cfg.train, device))
    if not scorer.test_sets:
        raise InputError("the config has no dataloader.test or no dataloader.evaluator")
    comm.synchronize()
    with directory.capture_logs():
        logger.info(
            "Evaluating %s into %s, with %s", source, directory.scores_path, info.preprocessing
        )
        scores = scorer(model.to(device))
    directory.save_scores(scores)
    return scores


def run_evaluator(
    model: nn.Module,
    loader: Iterable[list[dict[str, Any]]],
    evaluator: DatasetEvaluator,
    precision: torch.dtype,
    compact: bool = True,
) -> Scores:
    """Run a model over a data set, and return the evaluator's scores.

    Args:
        compact: give the evaluator the results of :func:`predict_compact`.
    """
    device = next(model.parameters()).device

    def predict(inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        with autocast(device, precision):
            return predict_compact(model, inputs) if compact else model(inputs)

    return inference_on_dataset(predict, loader, evaluator)


class _TestSet(NamedTuple):
    loader: Iterable[Any]
    evaluator: DatasetEvaluator


class Scorer:
    """Evaluates models that predict ``class_names``. Only rank 0 gets the scores.

    With several test sets, the scores are nested under their names, as in ``DefaultTrainer.test``.
    """

    def __init__(self, cfg: DictConfig, class_names: Sequence[str], precision: torch.dtype) -> None:
        self.precision, self.cuda_graphs = precision, cfg.train.get("cuda_graphs", True)
        self.test_sets: dict[str, _TestSet] = {}
        if cfg.dataloader.get("test") is None or cfg.dataloader.get("evaluator") is None:
            return
        names = get_dataset_names(cfg, "test")
        stuff_classes = OmegaConf.select(cfg, "model.cover_head.other_classes", default=())
        for name in names or ["dataloader.test"]:
            loaders = (_select_test_set(cfg, name, len(names) > 1) if names else cfg).dataloader
            loader, evaluator = instantiate(loaders.test), instantiate(loaders.evaluator)
            if isinstance(evaluator, Sequence):
                evaluator = DatasetEvaluators(list(evaluator))
            for part in getattr(evaluator, "_evaluators", [evaluator]):
                if isinstance(part, Evaluator):
                    part.set_model_classes([*class_names, *stuff_classes])
            self.test_sets[name] = _TestSet(loader, evaluator)

    def __call__(self, model: nn.Module) -> Scores:
        precision = torch.float32  # as in Detectron2, for a model that runs as it is
        if self.test_sets and is_optimizable(model):
            model, precision = self._prepare_copy(model), self.precision
        scores: dict[str, Any] = {}
        with inference_context(model):
            for name, (loader, evaluator) in self.test_sets.items():
                is_compact = isinstance(evaluator, Evaluator)  # others need full-size masks
                if result := run_evaluator(model, loader, evaluator, precision, is_compact):
                    logger.info("Scores on %s:\n%s", name, _format_scores(result))
                    scores[name] = result
        return scores if len(self.test_sets) > 1 else next(iter(scores.values()), {})

    def get_validation_scores(self, scores: dict[str, Any]) -> Scores:
        """Return the part of ``scores`` from the first validation set, or none without one."""
        for name in self.test_sets:
            if MetadataCatalog.get(name).get("validation"):
                return scores.get(name, {}) if len(self.test_sets) > 1 else scores
        return {}

    def _prepare_copy(self, model: nn.Module) -> nn.Module:
        model = copy_model(model)
        if comm.get_world_size() > 1:
            # Batch-norm statistics differ between processes, and those of rank 0 are saved.
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        return prepare_for_inference(model, self.cuda_graphs)


def _select_test_set(cfg: DictConfig, name: str, is_one_of_several: bool) -> DictConfig:
    """Return a copy of ``cfg`` that tests on ``name`` alone."""
    cfg = cfg.copy()
    cfg.dataloader.test.dataset.names = name
    if is_one_of_several and OmegaConf.is_config(evaluator := cfg.dataloader.evaluator):
        for call in iterate_nodes(evaluator):
            if "dataset_name" in call:
                call.dataset_name = name
            if directory := call.get("output_dir"):
                call.output_dir = escape_interpolations(str(Path(directory, name)))
    return cfg


def _format_scores(scores: dict[str, Any]) -> str:
    if not all(isinstance(task, Mapping) for task in scores.values()):
        return tabulate(scores.items(), floatfmt=".2f")
    metrics = dict.fromkeys(name for task in scores.values() for name in task)
    rows = [[name, *(task.get(name) for task in scores.values())] for name in metrics]
    return tabulate(rows, list(scores), floatfmt=".2f")
