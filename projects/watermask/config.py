"""WaterMask's keys for yacs configs."""

from detectron2.config import CfgNode

from .boundary import INFERENCE_WINDOW, THRESHOLD, TRAINING_WINDOW


def add_watermask_config(cfg: CfgNode) -> None:
    """Add ``MODEL.WATERMASK``: the arguments of :class:`WaterMaskHead`, in upper case."""
    cfg.MODEL.WATERMASK = CfgNode(
        {
            "PATCH_SIZE": 3,
            "NUM_NEIGHBOURS": 11,
            "NUM_HEADS": 1,
            "STAGE_WEIGHTS": [0.25, 0.65, 1.0],
            "GRAPH_ATTENTION": True,
            "FINE_FEATURES": True,
            "BOUNDARY_MERGE": True,
            "BOUNDARY_LOSS": True,
            "BOUNDARY_THRESHOLD": THRESHOLD,
            "TRAINING_WINDOW": TRAINING_WINDOW,
            "INFERENCE_WINDOW": INFERENCE_WINDOW,
        }
    )
