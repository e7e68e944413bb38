"""The inputs of a benchmark: a model config, synthetic scenes of one size and random weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling.backbone.resnet import BottleneckBlock
from omegaconf import DictConfig
from pycocotools import mask as rle
from torch import nn

from undersea.config.loading import get_num_classes, get_target, iterate_nodes, load_config
from undersea.data.synthetic import write_synthetic_split
from undersea.engine.environment import choose_device, choose_precision
from undersea.errors import InputError
from undersea.fileio.paths import PHOTO_SUFFIXES, walk_files
from undersea.labels.formats.coco import read_coco
from undersea.media.images import read_image
from undersea.modeling.introspection import is_semantic

DATASET = "benchmark"


@dataclass(frozen=True)
class BenchmarkConfig:
    config_file: str
    overrides: list[str]
    scratch_directory: Path
    size: tuple[int, int]  # height and width of the images
    detection_count: int  # per image, in inference
    foreground_count: int  # proposals per image that overlap an object, in training
    image_count: int
    repeats: int
    device: str
    precision: str
    weights: Path | None = None  # the model file for real footage; None for the bundled model
    footage: Sequence[Path] = ()
    tile: int | None = None  # --tile of `undersea predict`
    yolo: str | None = None  # an Ultralytics model to run on the photos too
    compile: bool = False  # in inference, also time each model with its backbone compiled
    baseline_overrides: Sequence[object] = ()  # alternating keys and values of the yacs config

    @property
    def torch_device(self) -> torch.device:
        return choose_device(self.device)

    @property
    def resolved_precision(self) -> str:
        return str(choose_precision(self.precision, self.torch_device)).removeprefix("torch.")

    def write_scenes(self) -> None:
        """Write the synthetic images, with their COCO annotations and label maps."""
        labels = write_synthetic_split(
            self.scratch_directory, DATASET, self.image_count, seed=0, size=self.size
        )
        for record in read_coco(labels, self.scratch_directory / DATASET).records:
            label_map = np.zeros(self.size, np.uint8)
            for instance in record["annotations"]:
                label_map[rle.decode(instance["segmentation"]) > 0] = instance["category_id"]
            cv2.imencode(".png", label_map)[1].tofile(f"{record['file_name']}.png")

    def read_scene(self) -> np.ndarray:
        return read_image(min((self.scratch_directory / DATASET).glob("*.jpg")))

    def find_photos(self) -> list[Path]:
        """Return the first ``image_count`` photos in ``footage``."""
        files = (
            path
            for root in self.footage
            for path in (walk_files(root, lambda *_: ()) if root.is_dir() else [root])
        )
        paths = [path for path in files if path.suffix.lower() in PHOTO_SUFFIXES]
        if not paths:
            raise InputError(f"there is no photo in {', '.join(map(str, self.footage))}")
        return paths[: self.image_count]

    def load_config(self) -> DictConfig:
        """Load the model config, set to read the scenes and to output ``detection_count`` boxes."""
        cfg = load_config(self.config_file, self.overrides)
        if "boundary" in cfg.dataloader.evaluator:  # the baseline has no boundary AP
            cfg.dataloader.evaluator.update(boundary=False, output_dir=None)
        for loader in (cfg.dataloader.train, cfg.dataloader.test):
            loader.dataset.names, loader.num_workers = DATASET, 0
        for node in iterate_nodes(cfg.model):
            if "test_topk_per_image" in node:
                node.update(test_score_thresh=0.0, test_topk_per_image=self.detection_count)
        self.register_scenes(
            get_num_classes(cfg.model), semantic=is_semantic(get_target(cfg.model))
        )
        return cfg

    def register_scenes(self, num_classes: int, semantic: bool = False) -> None:
        root = self.scratch_directory
        records = read_coco(root / f"{DATASET}.json", root / DATASET).records
        if semantic:
            for record in records:
                record["sem_seg_file_name"] = f"{record['file_name']}.png"
        DatasetCatalog.register(DATASET, lambda: records)
        MetadataCatalog.get(DATASET).thing_classes = [str(label) for label in range(num_classes)]

    def check_detection_count(self, result: dict[str, Any]) -> None:
        if "instances" in result and (count := len(result["instances"])) != self.detection_count:
            raise InputError(f"the model made {count} detections; expected {self.detection_count}")

    def build_model(self, cfg: DictConfig) -> nn.Module:
        return damp_residual_blocks(instantiate(cfg.model)).to(self.torch_device)


def damp_residual_blocks(model: nn.Module) -> nn.Module:
    """Scale down an untrained ResNet's residuals, whose growth would leave no valid box."""
    for block in model.modules():
        if isinstance(block, BottleneckBlock):
            nn.init.constant_(block.conv3.norm.weight, 0.1)
    return model
