"""Workloads of the torch models. Each function does the setup, and returns the work to time."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from detectron2.config import instantiate
from detectron2.utils.events import EventStorage
from torch import Tensor

from undersea.checkpoint import describe_config, save_model
from undersea.data import class_names
from undersea.engine import Predictor
from undersea.engine.environment import choose_precision
from undersea.engine.evaluation import Scorer
from undersea.engine.train_loop import build_trainer
from undersea.media.images import read_image
from undersea.process import keep_freed_memory
from undersea.speed import prepare_for_training
from undersea.speed.batched_losses import BatchedRCNN
from watermask import DSGAT

from .benchmark_config import DATASET, BenchmarkConfig
from .proposals import fix_proposals, move_proposals_onto_targets
from .synthetic_inputs import AttentionShape, make_operator_call
from .timing import Work


def prepare_inference(
    config: BenchmarkConfig, compiled: bool = False, cuda_graphs: bool = True
) -> Work:
    """Prepare inference from an array to pasted masks.

    On a CPU, ``compiled`` applies only to the backbone.
    """
    predictor = _build_untrained_predictor(config, cuda_graphs=cuda_graphs, compile=compiled)
    if compiled and predictor.device.type == "cpu":
        predictor.model.get_submodule("backbone").compile(dynamic=False)
    image = config.read_scene()
    config.check_detection_count(predictor(image))
    return lambda: predictor(image)


def prepare_frames(config: BenchmarkConfig, batch_size: int) -> Work:
    """Prepare inference on eight frames, batched as in a survey."""
    predictor, images = _build_untrained_predictor(config), [config.read_scene()] * batch_size
    return lambda: [predictor.predict_compact(images) for _ in range(8 // batch_size)]


def _build_untrained_predictor(config: BenchmarkConfig, **options: bool) -> Predictor:
    cfg, path = config.load_config(), config.scratch_directory / "model.safetensors"
    save_model(config.build_model(cfg), describe_config(cfg, class_names(DATASET)), path)
    predictor = Predictor(path, cfg, device=config.device, precision=config.precision, **options)
    fix_proposals(predictor.model)
    return predictor


def prepare_photos(config: BenchmarkConfig) -> Work:
    """Prepare a trained model's inference on real photos, from arrays to pasted masks."""
    predictor = Predictor(config.weights, device=config.device, precision=config.precision)
    photos = [read_image(path) for path in config.find_photos()]

    def predict_photos() -> None:
        for image in photos:
            predictor(image)

    return predict_photos


def prepare_training(
    config: BenchmarkConfig, optimized: bool = True, preloaded: bool = False
) -> Work:
    """Prepare one training step, including the loading of its batch.

    Args:
        optimized: if false, train the model as built, in float32.
        preloaded: load one batch in advance instead, since GPU training has loader workers.
    """
    cfg = config.load_config()
    cfg.optimizer.lr = 1e-8  # keeps the weights, and so the work, equal for all candidates
    model = fix_proposals(config.build_model(cfg))
    if not optimized:
        cfg.optimizer.pop("fused", None)
        cfg.train.cuda_graphs = False
        trainer = build_trainer(cfg, model, torch.float32)
    else:
        keep_freed_memory()  # as the training script does
        precision = choose_precision(config.precision, config.torch_device)
        trainer = build_trainer(cfg, prepare_for_training(model), precision)
    if not isinstance(model, BatchedRCNN):  # which always runs the maximum number of masks
        move_proposals_onto_targets(model, config.foreground_count)
    if preloaded:
        batches = itertools.repeat(next(iter(instantiate(cfg.dataloader.train))))
        settings = trainer.optimizer, trainer.precision, trainer.max_gradient_norm
        sync_period, trainer = trainer.sync_period, type(trainer)(model, batches, *settings)
        trainer.sync_period = sync_period if optimized else 1

    def run_step() -> None:
        with EventStorage():
            trainer.run_step()

    return run_step


def prepare_loading(config: BenchmarkConfig) -> Work:
    """Prepare one pass of the training loader over the scenes."""
    loader = config.load_config().dataloader.train
    loader.total_batch_size = 1
    batches = iter(instantiate(loader))
    return lambda: [next(batches) for _ in range(config.image_count)]


def prepare_evaluation(config: BenchmarkConfig) -> Work:
    """Prepare evaluation, from the scenes' files to their scores."""
    cfg = config.load_config()
    precision = choose_precision(config.precision, config.torch_device)
    return partial(
        Scorer(cfg, class_names(DATASET), precision), fix_proposals(config.build_model(cfg))
    )


def prepare_operator(
    config: BenchmarkConfig, operator: Callable[..., Tensor], is_injector: bool, backward: bool
) -> Work:
    """Prepare deformable attention on the shapes of the config's backbone."""
    model = config.load_config().model
    backbone = model.backbone.get("bottom_up", model.backbone)
    width = min(backbone.vit.width, backbone.get("width") or backbone.vit.width)
    shape = AttentionShape(
        width, backbone.num_heads, backbone.value_ratio, config.size, is_injector
    )
    call = make_operator_call(shape, config.torch_device, torch.float32, operator)
    return call.prepare_backward() if backward else call.forward


def prepare_dsgat(config: BenchmarkConfig, patch_size: int) -> Work:
    """Prepare DSGAT's forward and backward pass on the stride-4 map of a full-size image."""
    height, width = ((side + -side % 32) // 4 for side in config.size)
    with config.torch_device:
        module = DSGAT(256, patch_size)
        features = torch.rand(1, height, width, 256).permute(0, 3, 1, 2).requires_grad_()
    return lambda: torch.autograd.grad(module(features).sum(), [features, *module.parameters()])


def prepare_noop(_: BenchmarkConfig) -> Work:
    return lambda: None
