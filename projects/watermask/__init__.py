"""WaterMask (Lian et al., ICCV 2023): a mask head for underwater instance segmentation."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ModuleNotFoundError("watermask needs Detectron2: conda install -c conda-forge detectron2")

from .config import add_watermask_config
from .dsgat import DSGAT
from .mask_head import WaterMaskHead
from .roi_heads import WaterMaskROIHeads

__all__ = ["DSGAT", "WaterMaskHead", "WaterMaskROIHeads", "add_watermask_config"]
