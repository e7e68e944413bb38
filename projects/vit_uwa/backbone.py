"""The ViT-UWA backbone: a ViT and a CNN pyramid that exchange features, stage by stage."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .deformable import DeformableAttention
from .dense_attention import EfficientAttention, GlobalAttention
from .detail import DetailPyramid
from .dinov2 import DINOv2
from .high_frequency import extract_high_frequencies
from .interaction import Extractor, Injector
from .mixer import StageMixer
from .tokens import Grid, resize_tokens, to_map, to_maps, to_tokens
from .tracing import pin_size
from .vit import STRIDE, ViT

# A ResNet's names, so that configs written for one need no change.
STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class ViTUWA(Backbone):
    """Computes four feature maps, at strides 4, 8, 16 and 32, for an image of any size.

    Args:
        num_heads, value_ratio: see :class:`DeformableAttention`, which joins ViT and pyramid.
        drop_path: the drop-path rate of the extractors.
        fusion: which ViT tokens are added to the maps. "last" uses the last stage's for all four,
            as published for detection; "staged" each stage's for one, as for segmentation.
            "joined" is not in the paper: see :class:`StageMixer`.
        num_stages: how many times the ViT and the pyramid exchange features (the paper's N).
        high_pass: the fraction of the spectrum that the prior removes (τ); ``None`` for no prior.
        wrap_high_pass: see :func:`extract_high_frequencies`.
        detail_width, differences, theta: see :class:`DetailPyramid`. A width of 0 omits the
            pyramid, and the maps are then the ViT's resized tokens.
        interaction: the type of attention: "deformable", "global", "efficient" or ``None``.
        finest: if false, the map at stride 4 is not computed, and its parameters are frozen.
        checkpointing: save memory in training by recomputing activations.
        injector, extractor: replacements for the classes :class:`Injector` and
            :class:`Extractor`, with the same arguments.

    The remaining arguments make a slim adapter for a frozen ViT, and are not in the paper:
        width: the channels of the adapter and the maps, if not the ViT's. It needs "joined" fusion.
        num_injectors: how many of the last stages have an injector. Without a prior, no gradient
            passes through the blocks before the first injector.
        extra_extractors: how many extractors follow that of the last stage.
        batch_norm: if false, a one-group ``GroupNorm`` is used, which suits very small batches.
        frozen_statistics: batch norms keep their running statistics in training, for fine-tuning.
        token_strides: each stage's token stride in pixels, if not 16. The ViT's time falls with its
            square, while the pyramid keeps its resolution. It needs a :class:`DINOv2`.
        finest_width: the channels of the map at stride 4, if not ``width``. That map then gets the
            ViT's tokens only through the one at stride 8.
        detail_blocks: see :class:`DetailPyramid`.
    """

    def __init__(
        self,
        vit: ViT,
        *,
        num_heads: int,
        value_ratio: float = 1.0,
        drop_path: float = 0.0,
        fusion: str = "last",
        num_stages: int = 4,
        high_pass: float | None = 0.25,
        wrap_high_pass: bool = True,
        detail_width: int = 64,
        differences: Sequence[str] | None = ("angular",),
        theta: float = 1.0,
        interaction: str | None = "deformable",
        finest: bool = True,
        checkpointing: bool = False,
        width: int | None = None,
        num_injectors: int | None = None,
        extra_extractors: int = 2,
        batch_norm: bool = True,
        frozen_statistics: bool = False,
        token_strides: Sequence[int] | None = None,
        finest_width: int | None = None,
        detail_blocks: int = 0,
        injector: Callable[..., nn.Module] = Injector,
        extractor: Callable[..., nn.Module] = Extractor,
    ) -> None:
        super().__init__()
        width = width or vit.width
        if fusion not in ("last", "staged", "joined"):
            raise ValueError(f"fusion must be 'last', 'staged' or 'joined', got {fusion!r}")
        if width != vit.width and fusion != "joined":
            raise ValueError(f"width={width} on a ViT of {vit.width} needs fusion='joined'")
        if not 0 <= (num_injectors or 0) <= num_stages:
            raise ValueError(f"num_injectors must be from 0 to {num_stages}, got {num_injectors}")
        if fusion == "staged" and num_stages != len(STRIDES):
            raise ValueError(f"fusion='staged' needs num_stages=4, one per map, got {num_stages}")
        if len(vit.blocks) % num_stages:
            raise ValueError(f"num_stages={num_stages} must divide the depth, {len(vit.blocks)}")
        if token_strides is not None:
            _validate_token_strides(token_strides, vit, num_stages)
        if finest_width and not detail_width:
            raise ValueError(f"finest_width={finest_width} needs a pyramid, but detail_width is 0")
        self.token_strides = list(token_strides or [STRIDE] * num_stages)
        self.frozen_statistics = frozen_statistics
        self.fusion = fusion
        self.num_stages = num_stages
        self.high_pass = high_pass
        self.wrap_high_pass = wrap_high_pass
        self.checkpointing = checkpointing

        norm: Any = nn.BatchNorm2d if batch_norm else partial(nn.GroupNorm, 1)
        self.vit = vit
        if high_pass is None:
            vit.disable_prior()
        self.mixer = StageMixer(vit.width, num_stages, width) if fusion == "joined" else None
        widths = [finest_width or width, width, width, width]
        self.norms = nn.ModuleList(map(norm, widths))
        self.detail, self.injectors, self.extractors = None, nn.ModuleList(), nn.ModuleList()
        if detail_width:
            self.detail = DetailPyramid(
                detail_width, widths, differences, theta, finest, norm, detail_blocks
            )
            self.level_embed = nn.Parameter(torch.randn(3, width))
            self.up = nn.ConvTranspose2d(width, widths[0], 2, stride=2).requires_grad_(finest)
        if detail_width and interaction:
            attention = partial(_make_attention, interaction, num_heads, value_ratio)
            self.injectors.extend(
                injector(vit.width, width, attention(vit.width, width, 3), vit.initial_gate)
                for _ in range(num_stages if num_injectors is None else num_injectors)
            )
            self.extractors.extend(
                extractor(width, vit.width, attention(width, vit.width, 1), drop_path)
                for _ in range(num_stages + extra_extractors)
            )
        for child in self.children():
            if child is not vit:
                child.apply(_initialize_conv)
        self.norms[0].requires_grad_(finest)

        self._out_features = list(STRIDES)[0 if finest else 1 :]
        self._out_feature_strides = STRIDES
        self._out_feature_channels = dict(zip(STRIDES, widths, strict=True))
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.frozen_statistics else ():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.eval()
        return self

    @property
    def size_divisibility(self) -> int:
        return self.vit.size_divisibility

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        height, width = images.shape[2:]
        images = F.pad(pin_size(images), (0, -width % 32, 0, -height % 32))
        grids = [_compute_grid(images, stride) for stride in STRIDES.values()]
        stage_grids = [_compute_grid(images, stride) for stride in self.token_strides]
        grid, pyramid = stage_grids[0], grids[1:]

        finest, details = self._compute_details(images)
        stages, details = self._run_stages(self._embed(images, grid), details, stage_grids, pyramid)
        maps: list[Any] = [None] * 4 if details is None else [None, *to_maps(details, pyramid)]
        if finest is not None:
            maps[0] = finest + self.up(maps[1])
        if self.mixer is not None:
            stages = [self.mixer(stages)]

        outputs = {}
        for level, (name, stride) in enumerate(STRIDES.items()):
            if name in self._out_features:
                tokens = stages[level if self.fusion == "staged" else -1]
                x = maps[level]
                if self._out_feature_channels[name] == tokens.shape[2]:
                    context = F.interpolate(to_map(tokens, grid), grids[level], mode="bilinear")
                    x = context if x is None else context + x
                x = self.norms[level](x)
                outputs[name] = x[..., : math.ceil(height / stride), : math.ceil(width / stride)]
        return outputs

    def _compute_details(self, images: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the CNN's map at stride 4, and the tokens of its other three maps."""
        if self.detail is None:
            return None, None
        finest, *levels = self.detail(images)
        embeddings = self.level_embed[:, :, None, None]
        return finest, to_tokens(*map(torch.add, levels, embeddings))

    def _embed(self, images: Tensor, grid: Grid) -> Tensor:
        if self.high_pass is None:
            return self.vit.embed(images, None, grid)
        prior = extract_high_frequencies(images, self.high_pass, self.wrap_high_pass)
        return self.vit.embed(images, prior, grid)

    def _run_stages(
        self, sequence: Tensor, details: Tensor | None, grids: list[Grid], pyramid: list[Grid]
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return each stage's patch tokens, on the grid of the first, and the final ``details``."""
        blocks_per_stage = len(self.vit.blocks) // self.num_stages
        first_patch = self.vit.num_class_tokens  # the adapter skips the class token
        strides, stages = self.token_strides, []
        for stage, grid in enumerate(grids):
            if stage and strides[stage] != strides[stage - 1]:
                patches = resize_tokens(sequence[:, first_patch:], grids[stage - 1], grid)
                sequence = torch.cat([sequence[:, :first_patch], patches], dim=1)
            if (remaining_stages := self.num_stages - stage) <= len(self.injectors):
                patches = sequence[:, first_patch:]
                injector = self.injectors[-remaining_stages]
                patches = self._run_module(injector, patches, details, grid, pyramid)
                sequence = torch.cat([sequence[:, :first_patch], patches], dim=1)
            for block in self.vit.blocks[stage * blocks_per_stage :][:blocks_per_stage]:
                sequence = self._run_module(block, sequence, grid)
            patches = sequence[:, first_patch:]
            for extractor in self.extractors[stage : None if remaining_stages == 1 else stage + 1]:
                details = self._run_module(extractor, patches, details, grid, pyramid)
            is_resized = strides[stage] != strides[0]
            stages.append(resize_tokens(patches, grid, grids[0]) if is_resized else patches)
        return stages, details

    def _run_module(self, module: nn.Module, *inputs: Any) -> Tensor:
        if self.checkpointing and self.training:
            return checkpoint(module, *inputs, use_reentrant=False)
        return module(*inputs)


def _validate_token_strides(strides: Sequence[int], vit: ViT, num_stages: int) -> None:
    if not isinstance(vit, DINOv2):
        raise ValueError(f"token_strides needs a DINOv2 as vit, got {type(vit).__name__}")
    if len(strides) != num_stages or not all(8 <= stride <= 64 for stride in strides):
        raise ValueError(
            f"token_strides must have {num_stages} values from 8 to 64, got {list(strides)}"
        )


def _compute_grid(images: Tensor, stride: int) -> Grid:
    """Return the grid whose cells are closest to ``stride``×``stride`` pixels."""
    # The tracer can prove that a division is exact only if nothing is added before it.
    rounding = stride // 2 if 32 % stride else 0
    return (images.shape[2] + rounding) // stride, (images.shape[3] + rounding) // stride


def _make_attention(
    interaction: str,
    num_heads: int,
    value_ratio: float,
    width: int,
    source_width: int,
    num_levels: int,
) -> nn.Module:
    if interaction == "deformable":
        return DeformableAttention(
            width, num_heads, num_levels, value_ratio, source_width=source_width
        )
    if interaction in ("global", "efficient"):
        attention_class = GlobalAttention if interaction == "global" else EfficientAttention
        return attention_class(width, num_heads, source_width)
    raise ValueError(
        f"interaction must be deformable, global, efficient or None, got {interaction!r}"
    )


def _initialize_conv(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        fan_out = math.prod(module.kernel_size) * module.out_channels // module.groups
        nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
        if module.bias is not None:
            nn.init.zeros_(module.bias)
