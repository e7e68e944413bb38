from detectron2.config import LazyCall as L

from vit_uwa import SIZES, DINOv2, ViT, ViTUWA

IMAGENET_PIXELS = dict(pixel_mean=[123.675, 116.28, 103.53], pixel_std=[58.395, 57.12, 57.375])

PRETRAINED = dict(
    T="timm/deit_tiny_patch16_224.fb_in1k",
    S="timm/deit_small_patch16_224.fb_in1k",
    B="timm/deit_base_patch16_224.fb_in1k",
    L="timm/vit_large_patch16_384.augreg_in21k_ft_in1k",
)


def use_vit_uwa(model, train, size):
    """Set the backbone and the pretrained ViT of a detector or a segmentor to the paper's."""
    is_detector = "bottom_up" in model.backbone
    backbone = L(ViTUWA)(
        vit=L(ViT)(**SIZES[size].vit, window_size=14 if is_detector else 0),
        **SIZES[size].adapter,
        fusion="last" if is_detector else "staged",
        checkpointing=size == "L",
    )
    if is_detector:
        model.backbone.bottom_up = backbone
    else:
        model.backbone = backbone
    model.update(IMAGENET_PIXELS)
    if size == "L":
        model.update(pixel_mean=[127.5] * 3, pixel_std=[127.5] * 3)
    train.init_checkpoint = PRETRAINED[size]


def use_frozen_dinov2(model, train, name):
    """Replace the ViT with the DINOv2 of its width. ``name`` is "small", "base" or "large"."""
    backbone = model.backbone.get("bottom_up", model.backbone)
    vit = backbone.vit
    backbone.vit = L(DINOv2)(width=vit.width, depth=vit.depth, num_heads=vit.num_heads, frozen=True)
    model.update(IMAGENET_PIXELS)
    train.init_checkpoint = f"timm/vit_{name}_patch14_dinov2.lvd142m"
