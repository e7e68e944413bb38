from detectron2.config import LazyCall as L

from undersea.modeling import ATSSHead, ExtraLevels, OneStageDetector, XavierFPN

model = L(OneStageDetector)(
    backbone=L(XavierFPN)(
        bottom_up={},  # `use_vit_uwa` sets it and the pixel statistics
        in_features=["res3", "res4", "res5"],
        out_channels=256,
        top_block=L(ExtraLevels)(channels="${..out_channels}"),
    ),
    head=L(ATSSHead)(
        channels="${..backbone.out_channels}",
        num_classes=7,
        test_nms_thresh=0.6,
        test_topk_per_image=100,
    ),
    head_in_features=["p3", "p4", "p5", "p6", "p7"],
)
