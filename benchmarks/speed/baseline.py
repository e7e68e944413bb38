"""Baseline workloads: Detectron2's stock Mask R-CNN R50-FPN and tools, in float32."""

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import (
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

from undersea.data import load_dataset
from undersea.engine.environment import autocast

from .benchmark_config import DATASET, BenchmarkConfig, damp_residual_blocks
from .proposals import fix_proposals
from .timing import Work

NAME = "stock Mask R-CNN R50"
_CLASS_COUNT = 7


def build_stock_config() -> CfgNode:
    """Return the config of ``mask_rcnn_R_50_FPN_1x.yaml``, which ``model_zoo`` cannot load."""
    cfg = get_cfg()
    cfg.MODEL.MASK_ON = True
    cfg.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
    cfg.MODEL.RESNETS.OUT_FEATURES = cfg.MODEL.FPN.IN_FEATURES = ["res2", "res3", "res4", "res5"]
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[32], [64], [128], [256], [512]]
    cfg.MODEL.RPN.IN_FEATURES = ["p2", "p3", "p4", "p5", "p6"]
    cfg.MODEL.RPN.update(PRE_NMS_TOPK_TRAIN=2000, PRE_NMS_TOPK_TEST=1000, POST_NMS_TOPK_TRAIN=1000)
    cfg.MODEL.ROI_HEADS.update(NAME="StandardROIHeads", IN_FEATURES=["p2", "p3", "p4", "p5"])
    cfg.MODEL.ROI_BOX_HEAD.update(NAME="FastRCNNConvFCHead", NUM_FC=2, POOLER_RESOLUTION=7)
    cfg.MODEL.ROI_MASK_HEAD.NUM_CONV = 4
    return cfg


def prepare_inference(config: BenchmarkConfig, precision: torch.dtype = torch.float32) -> Work:
    predictor, image = DefaultPredictor(_build_baseline_config(config)), config.read_scene()
    fix_proposals(damp_residual_blocks(predictor.model))
    config.check_detection_count(predictor(image))
    return autocast(config.torch_device, precision)(lambda: predictor(image))


def prepare_loading(config: BenchmarkConfig) -> Work:
    cfg = _build_baseline_config(config)
    mapper = DatasetMapper(cfg, is_train=True)
    batches = iter(
        build_detection_train_loader(load_dataset(DATASET), mapper=mapper, total_batch_size=1)
    )
    return lambda: [next(batches) for _ in range(config.image_count)]


def prepare_evaluation(config: BenchmarkConfig) -> Work:
    cfg = _build_baseline_config(config)
    model = fix_proposals(damp_residual_blocks(build_model(cfg)))
    loader = build_detection_test_loader(
        load_dataset(DATASET), mapper=DatasetMapper(cfg, is_train=False)
    )
    evaluator = COCOEvaluator(DATASET, output_dir=str(config.scratch_directory))
    return lambda: inference_on_dataset(model, loader, evaluator)


def _build_baseline_config(config: BenchmarkConfig) -> CfgNode:
    config.register_scenes(_CLASS_COUNT)
    cfg = build_stock_config()
    cfg.MODEL.update(DEVICE=str(config.torch_device), PIXEL_STD=[57.375, 57.12, 58.395])
    cfg.MODEL.ROI_HEADS.update(NUM_CLASSES=_CLASS_COUNT, SCORE_THRESH_TEST=0.0)
    cfg.TEST.DETECTIONS_PER_IMAGE = config.detection_count
    cfg.INPUT.MASK_FORMAT = "bitmask"
    cfg.merge_from_list(list(config.baseline_overrides))
    return cfg
