from detectron2.config import LazyCall as L

from undersea.modeling import CascadeHeads

# For each stage: the minimum IoU of a positive, and the standard deviations of its box deltas.
_STAGES = [(0.5, 0.1, 0.2), (0.6, 0.05, 0.1), (0.7, 0.033, 0.067)]


def use_cascade(model):
    """Replicate a detector's RoI heads, of any type, as the three stages of a cascade."""
    stages = []
    for min_iou, position_std, size_std in _STAGES:
        stage = model.roi_heads.copy()
        stage.num_classes = "${...num_classes}"
        stage.proposal_matcher.thresholds = [min_iou]
        stage.box_predictor.box2box_transform.weights = [1 / position_std] * 2 + [1 / size_std] * 2
        stages.append(stage)
    model.roi_heads = L(CascadeHeads)(num_classes=model.roi_heads.num_classes, stages=stages)
    model.proposal_generator.update(
        anchor_boundary_thresh=0, smooth_l1_beta=1 / 9, post_nms_topk=[2000, 1000]
    )
