"""ViT-UWA (Jia, Lin et al., IEEE TIP 2026): a ViT backbone adapted to underwater images."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ModuleNotFoundError("vit_uwa needs Detectron2: conda install -c conda-forge detectron2")

from .backbone import ViTUWA
from .beit import BEiT
from .config import add_vit_uwa_config, build_vit_uwa_backbone, build_vit_uwa_fpn_backbone
from .dinov2 import DINOv2
from .interaction import Extractor, Injector
from .sizes import SIZES
from .vit import Block, ViT

__all__ = [
    "SIZES",
    "BEiT",
    "Block",
    "DINOv2",
    "Extractor",
    "Injector",
    "ViT",
    "ViTUWA",
    "add_vit_uwa_config",
    "build_vit_uwa_backbone",
    "build_vit_uwa_fpn_backbone",
]
