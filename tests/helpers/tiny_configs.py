"""Overrides that make the configs small enough to train in seconds."""

_COMMON = [
    "train.init_checkpoint=''",
    "train.device=cpu",
    "train.precision=float32",
    "train.seed=0",
    "dataloader.train.num_workers=0",
    "dataloader.test.num_workers=0",
]
_IMAGES = [
    *_COMMON,
    "model.backbone.out_channels=16",
    "dataloader.test.mapper.min_size=64",
    "dataloader.train.mapper.augmentations="
    "[{_target_: undersea.data.Resize, min_size: 64, max_size: 96}]",
]
_PROPOSALS = [
    *_IMAGES,
    "model.proposal_generator.pre_nms_topk=[50,50]",
    "model.proposal_generator.post_nms_topk=[20,20]",
    "model.proposal_generator.anchor_generator.sizes=[[16],[24],[32],[48],[64]]",
]
_DETECTOR = [
    *_PROPOSALS,
    "model.roi_heads.batch_size_per_image=16",
    "model.roi_heads.box_head.fc_dims=[32,32]",
]


def _override_stages(*overrides):
    overrides = ["batch_size_per_image=16", *overrides]
    return [f"model.roi_heads.stages.{index}.{item}" for index in range(3) for item in overrides]


def _override_vit_uwa(key):
    return [
        f"{key}.vit.width=32",
        f"{key}.vit.depth=4",
        f"{key}.vit.num_heads=2",
        f"{key}.num_heads=2",
        f"{key}.detail_width=8",
    ]


RESNET = [
    *_DETECTOR,
    "model.backbone.bottom_up={depth: 18, freeze_at: 0, norm: GN}",
]
VIT_DETECTOR = [*_DETECTOR, *_override_vit_uwa("model.backbone.bottom_up")]
SEGMENTOR = [
    *_COMMON,
    *_override_vit_uwa("model.backbone"),
    "model.window_size=64",
    "model.head={channels: 16, auxiliary_channels: 8}",
]

# A config and its overrides, for each kind of model.
WATERMASK = "uiis/watermask_r50_1x", RESNET
WATERMASK_VIT = "uiis/watermask_vit_uwa_t_3x", VIT_DETECTOR
VIT_MASK_RCNN = (
    "uiis/mask_rcnn_vit_uwa_t_3x",
    [*VIT_DETECTOR, "model.roi_heads.mask_head.conv_dims=[16,16]"],
)
SLIM = (
    "uiis/watermask_slim_quick",
    [
        *_COMMON,
        *_override_vit_uwa("model.backbone"),
        "model.backbone.width=16",
        "model.proposal_generator={pre_nms_topk: [50, 50], post_nms_topk: [30, 10]}",
        "model.roi_heads.batch_size_per_image=16",
        "model.roi_heads.box_head={conv_dims: [], fc_dims: [32, 32]}",
        "model.roi_heads.mask_head.channels=16",
        "dataloader.test.mapper.min_size=64",
    ],
)
JOINT = (
    "bundled/joint",
    [
        *_COMMON,
        *_override_vit_uwa("model.backbone"),
        "model.backbone={width: 16, finest_width: 8}",
        "model.proposal_generator={channels: 16, train_proposals: 16, test_proposals: 30}",
        "model.roi_heads={batch_size_per_image: 16, masks_per_image: 3}",
        "model.roi_heads.box_head={conv_dims: [], fc_dims: [32, 32]}",
        "model.roi_heads.mask_head.channels=16",
        "model.cover_head.channels=16",
        "dataloader.train.total_batch_size=2",
        "dataloader.train.mapper={size: [64, 96], short_sides: [64, 96]}",
        "dataloader.test.mapper.min_size=64",
    ],
)
UPERNET = "suim/upernet_vit_uwa_t_160k", SEGMENTOR
_VIT = _override_vit_uwa("model.backbone.bottom_up")
CASCADE_WATERMASK = (
    "uiis/cascade_watermask_r101_3x",
    [*_PROPOSALS, RESNET[-1], *_override_stages("box_head.fc_dims=[32,32]")],
)
CASCADE_VIT = (
    "uiis/cascade_mask_rcnn_vit_uwa_s_3x",
    [
        *_PROPOSALS,
        *_VIT,
        *_override_stages(
            "box_head={conv_dims: [16], fc_dims: [32]}", "mask_head.conv_dims=[16,16]"
        ),
    ],
)
ATSS = "uiis/atss_vit_uwa_s_3x", [*_IMAGES, *_VIT]
GFL = "uiis/gfl_vit_uwa_s_3x", [*_IMAGES, *_VIT]
MASK2FORMER = (
    "suim/mask2former_beitv2_uwa_l_80k",
    [
        *SEGMENTOR[:-1],
        "model.head={width: 64, num_heads: 2, hidden: 64, num_queries: 8, num_points: 256}",
        "model.head={encoder_depth: 1, decoder_depth: 3}",
    ],
)
