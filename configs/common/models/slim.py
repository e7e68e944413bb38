"""A narrow ViT-UWA with a frozen DINOv2, and a Mask R-CNN for it, to train on a CPU."""

from detectron2.config import LazyCall as L

from vit_uwa import DINOv2, ViTUWA

from .vit_uwa import IMAGENET_PIXELS

PRETRAINED = "timm/vit_small_patch14_dinov2.lvd142m"

# No gradient passes through the ViT, since there is neither a prior nor an injector.
_BACKBONE = L(ViTUWA)(
    vit=L(DINOv2)(width=384, depth=12, num_heads=6, frozen=True),
    width=96,
    num_heads=3,
    fusion="joined",
    detail_width=24,
    high_pass=None,
    num_injectors=0,
    extra_extractors=0,
    batch_norm=False,
)


def use_slim_backbone(model):
    model.update(IMAGENET_PIXELS, backbone=_BACKBONE)


def make_detector_slim(model):
    """Use the slim backbone without an FPN, for images about 400 pixels high."""
    use_slim_backbone(model)
    width = "${model.backbone.width}"

    rpn = model.proposal_generator
    rpn.update(in_features=["res3", "res4", "res5"], box_reg_loss_type="giou")
    rpn.loss_weight = {"loss_rpn_loc": 5.0}
    rpn.update(pre_nms_topk=[400, 400], post_nms_topk=[300, 200])
    rpn.head.update(in_channels=width, num_anchors=9)
    rpn.anchor_matcher.foreground_iou = 0.6
    rpn.anchor_generator.update(
        sizes=[[13, 21, 33], [50, 75, 110], [160, 230, 330]], strides=[8, 16, 32], offset=0.5
    )

    # Boxes and masks are class-agnostic, so that rare classes share the training of common ones.
    heads, levels = model.roi_heads, ["res2", "res3", "res4"]
    heads.update(box_in_features=levels, mask_in_features=levels, batch_size_per_image=96)
    heads.box_pooler.strides = heads.mask_pooler.strides = [4, 8, 16]
    heads.box_head.update(conv_dims=[64], conv_norm="GN", fc_dims=[256, 256])
    heads.box_head.input_shape.channels = heads.mask_head.input_shape.channels = width
    heads.box_predictor.update(
        cls_agnostic_bbox_reg=True, box_reg_loss_type="giou", loss_weight={"loss_box_reg": 5.0}
    )
    heads.mask_head.num_classes = 1
