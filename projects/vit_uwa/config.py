"""ViT-UWA for yacs configs."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from safetensors.torch import load_file

from .backbone import ViTUWA
from .dinov2 import DINOv2
from .hub import fetch_weights
from .sizes import SIZES
from .vit import ViT


def add_vit_uwa_config(cfg: CfgNode) -> None:
    """Add ``MODEL.VIT_UWA``, whose defaults are the paper's T for detection."""
    cfg.MODEL.VIT_UWA = CfgNode(
        {
            "SIZE": "T",
            "DINOV2": False,
            "PRETRAINED": "",  # such as timm/deit_tiny_patch16_224.fb_in1k
            "FREEZE_VIT": False,
            "WINDOW_SIZE": 14,  # 0 for global attention throughout, which DINOv2 always has
            "FUSION": "last",
            "HIGH_PASS": 0.25,
            "CHECKPOINTING": False,
        }
    )


@BACKBONE_REGISTRY.register()
def build_vit_uwa_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> ViTUWA:
    options = cfg.MODEL.VIT_UWA
    if options.SIZE not in SIZES:
        raise ValueError(f"MODEL.VIT_UWA.SIZE is {options.SIZE!r}, not one of {', '.join(SIZES)}")
    size = SIZES[options.SIZE]
    vit = (
        DINOv2(**{**size.vit, "pretrained_grid": 37}, frozen=options.FREEZE_VIT)
        if options.DINOV2
        else ViT(**size.vit, window_size=options.WINDOW_SIZE, frozen=options.FREEZE_VIT)
    )
    if options.PRETRAINED:
        vit.load_timm_weights(load_file(fetch_weights(options.PRETRAINED)))
    return ViTUWA(
        vit,
        **size.adapter,
        fusion=options.FUSION,
        high_pass=options.HIGH_PASS,
        checkpointing=options.CHECKPOINTING,
    )


@BACKBONE_REGISTRY.register()
def build_vit_uwa_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> FPN:
    return FPN(
        bottom_up=build_vit_uwa_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
