"""The bundled model: a detector with WaterMask's head, and a cover head, on the slim ViT-UWA."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher

from undersea.modeling import (
    CoverHead,
    DenseProposals,
    JointRCNN,
    RescoringPredictor,
    RescoringROIHeads,
    RoIAlignPooler,
    XavierBoxHead,
)
from watermask import WaterMaskHead

from .slim import use_slim_backbone

_WIDTH, _CLASSES = "${model.backbone.width}", "${model.proposal_generator.num_classes}"
_LEVELS, _STRIDES = ["res3", "res4"], [8, 16]

model = L(JointRCNN)(
    backbone={},  # `use_slim_backbone` sets it and the pixel statistics
    proposal_generator=L(DenseProposals)(
        in_features=["res3", "res4", "res5"],
        strides=[8, 16, 32],
        in_channels=_WIDTH,
        num_classes=7,
        min_score=0.15,
    ),
    # Boxes and masks are class-agnostic, so that rare classes share the training of common ones.
    roi_heads=L(RescoringROIHeads)(
        num_classes=_CLASSES,
        batch_size_per_image=96,
        positive_fraction=0.5,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=_LEVELS,
        box_pooler=L(RoIAlignPooler)(output_size=7, strides=_STRIDES),
        box_head=L(XavierBoxHead)(
            input_shape=L(ShapeSpec)(channels=_WIDTH, height=7, width=7),
            conv_dims=[64],
            fc_dims=[256, 256],
        ),
        box_predictor=L(RescoringPredictor)(
            input_shape=L(ShapeSpec)(channels="${...box_head.fc_dims[1]}"),
            num_classes=_CLASSES,
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
        ),
        mask_in_features=_LEVELS,
        mask_pooler=L(RoIAlignPooler)(output_size=14, strides=_STRIDES),
        mask_head=L(WaterMaskHead)(
            input_shape=L(ShapeSpec)(channels=_WIDTH),
            num_classes=1,
            channels=64,
            fine_channels="${model.backbone.finest_width}",
            patch_size=4,
            predictor_std=0.02,
        ),
        fine_feature="res2",
        masks_per_image=10,
    ),
    cover_head=L(CoverHead)(
        in_channels=_WIDTH,
        num_classes=_CLASSES,
        other_classes=["water"],
        exclusive_classes=[4, 5],  # divers and robots
    ),
    input_format="RGB",
)
use_slim_backbone(model)
model.backbone.update(width=128, finest_width=32, num_heads=4, value_ratio=0.5)
model.backbone.update(token_strides=[20, 20, 20, 40], detail_blocks=1, batch_norm=True)
model.backbone.vit.update(frozen=False, drop_path=0.1)
