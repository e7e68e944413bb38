"""MMDetection's Mask R-CNN R50-FPN, which both papers start from."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

from undersea.modeling import (
    RCNN,
    AnchorMatcher,
    BoxPredictor,
    ProposalNetwork,
    RoIAlignPooler,
    XavierBoxHead,
    XavierFPN,
    resnet,
)

model = L(RCNN)(
    backbone=L(XavierFPN)(
        bottom_up=L(resnet)(depth=50, freeze_at=2),
        in_features=["res2", "res3", "res4", "res5"],
        out_channels=256,
        top_block=L(LastLevelMaxPool)(),
    ),
    proposal_generator=L(ProposalNetwork)(
        in_features=["p2", "p3", "p4", "p5", "p6"],
        head=L(StandardRPNHead)(in_channels="${model.backbone.out_channels}", num_anchors=3),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[32], [64], [128], [256], [512]],
            aspect_ratios=[0.5, 1.0, 2.0],
            strides=[4, 8, 16, 32, 64],
            offset=0.0,
        ),
        anchor_matcher=L(AnchorMatcher)(background_iou=0.3, foreground_iou=0.7),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=[2000, 1000],  # in training, in testing
        post_nms_topk=[1000, 1000],
        nms_thresh=0.7,
    ),
    roi_heads=L(StandardROIHeads)(
        num_classes=7,
        batch_size_per_image=512,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=["p2", "p3", "p4", "p5"],
        box_pooler=L(RoIAlignPooler)(output_size=7),
        box_head=L(XavierBoxHead)(
            input_shape=L(ShapeSpec)(
                channels="${model.backbone.out_channels}",
                height="${...box_pooler.output_size}",
                width="${.height}",
            ),
            conv_dims=[],
            fc_dims=[1024, 1024],
        ),
        box_predictor=L(BoxPredictor)(
            input_shape=L(ShapeSpec)(channels="${...box_head.fc_dims[1]}"),
            num_classes="${..num_classes}",
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            test_score_thresh=0.05,
            test_nms_thresh=0.5,
            test_topk_per_image=100,
        ),
        mask_in_features=["p2", "p3", "p4", "p5"],
        mask_pooler=L(RoIAlignPooler)(output_size=14),
        mask_head=L(MaskRCNNConvUpsampleHead)(
            input_shape=L(ShapeSpec)(channels="${model.backbone.out_channels}"),
            num_classes="${..num_classes}",
            conv_dims=[256, 256, 256, 256, 256],
        ),
    ),
    # WaterMask's statistics, in RGB. They are not ImageNet's.
    pixel_mean=[81.236, 113.761, 117.095],
    pixel_std=[60.598, 58.471, 62.821],
    input_format="RGB",
)
