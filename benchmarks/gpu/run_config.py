"""The paths and input sizes of a GPU check: those of the targets, or tiny ones in a dry run."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

from undersea.engine.environment import choose_device
from vit_uwa import SIZES

from ..speed.benchmark_config import BenchmarkConfig
from ..speed.synthetic_inputs import AttentionShape

_TINY_SIZE = (64, 96)
_TINY_OVERRIDES = [
    f"dataloader.test.mapper.min_size={_TINY_SIZE[0]}",
    "model.proposal_generator.post_nms_topk=[10,10]",
    "model.roi_heads.batch_size_per_image=4",
]
_TINY_BASELINE_OVERRIDES = "INPUT.MIN_SIZE_TEST", _TINY_SIZE[0], "MODEL.RPN.POST_NMS_TOPK_TEST", 10
_NO_AUGMENTATION = "dataloader.train.mapper.augmentations=[]"  # so training keeps the image size


@dataclass(frozen=True)
class RunConfig:
    repository_root: Path
    output_directory: Path
    scratch_directory: Path
    dry_run: bool

    @property
    def device(self) -> torch.device:
        return choose_device("cpu" if self.dry_run else "cuda")

    @property
    def repeats(self) -> int:
        return 1 if self.dry_run else 20

    @property
    def attention_shapes(self) -> dict[str, AttentionShape]:
        """The shapes by name. The first two belong to the model of the inference target."""
        sizes, variants = (
            ([_TINY_SIZE], "T") if self.dry_run else ([(800, 1280), (512, 512)], "BTSL")
        )
        shapes = {}
        for size, variant, role in product(sizes, variants, ("injector", "extractor")):
            vit, adapter = SIZES[variant]
            shapes[f"{variant} {role}, {size[0]}×{size[1]}"] = AttentionShape(
                vit["width"], adapter["num_heads"], adapter["value_ratio"], size, role == "injector"
            )
        return shapes

    @property
    def watermask(self) -> BenchmarkConfig:
        return self._build_config("uiis/watermask_r50_1x", (800, 1333), _NO_AUGMENTATION)

    @property
    def vit_uwa(self) -> BenchmarkConfig:
        config_file = f"uiis/mask_rcnn_vit_uwa_{'t' if self.dry_run else 'b'}_3x"
        return self._build_config(config_file, (800, 1280), _NO_AUGMENTATION)

    @property
    def slim(self) -> BenchmarkConfig:
        """The bundled model's backbone, with proposals that need no training."""
        config = self._build_config("uiis/watermask_slim_quick", (384, 512))
        return replace(config, detection_count=3)

    def _build_config(
        self, config_file: str, size: tuple[int, int], *overrides: str
    ) -> BenchmarkConfig:
        return BenchmarkConfig(
            config_file,
            [*overrides, *(_TINY_OVERRIDES if self.dry_run else ())],
            self.scratch_directory / config_file,
            _TINY_SIZE if self.dry_run else size,
            detection_count=3 if self.dry_run else 100,
            foreground_count=64,
            image_count=2,
            repeats=self.repeats,
            device=self.device.type,
            precision="auto",
            baseline_overrides=_TINY_BASELINE_OVERRIDES if self.dry_run else (),
        )
