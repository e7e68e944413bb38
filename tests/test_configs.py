"""The shipped configs: parameter counts, schedules, parameter groups and overrides."""

import pytest
import timm
import torch
from detectron2.config import instantiate

from undersea import InputError, load_config
from undersea.checkpoint.architecture import build_architecture, serialize_architecture
from undersea.config.loading import list_config_names

# Millions of parameters, measured on the authors' code.
PUBLISHED_SIZES = {
    "watermask_r101_1x": 66.6,
    "watermask_r101_3x": 66.8,
    "mask_rcnn_vit_uwa_t_3x": 29.97,
    "mask_rcnn_vit_uwa_s_3x": 52.01,
    "mask_rcnn_vit_uwa_b_3x": 128.99,
    "mask_rcnn_vit_uwa_b_in22k_3x": 129.28,
    "cascade_watermask_r101_3x": 107.0,
    "cascade_mask_rcnn_vit_uwa_s_3x": 89.06,
    "atss_vit_uwa_s_3x": 40.10,
    "gfl_vit_uwa_s_3x": 40.24,
    "mask2former_beitv2_uwa_l_80k": 582.86,
    "upernet_vit_uwa_t_160k": 38.25,
    "upernet_vit_uwa_s_160k": 62.10,
    "upernet_vit_uwa_b_160k": 142.72,
    "upernet_vit_uwa_l_160k": 375.95,
}


def count_millions(module):
    return sum(parameter.numel() for parameter in module.parameters()) / 1e6


def build_meta_model(cfg):
    with torch.device("meta"):
        return build_architecture(serialize_architecture(cfg.model))


@pytest.mark.parametrize("name", list_config_names())
def test_config_builds_from_registered_modules_without_data(name, monkeypatch, tmp_path):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    cfg = load_config(name)
    assert set(cfg) == {"model", "dataloader", "optimizer", "lr_multiplier", "train"}
    size = count_millions(build_meta_model(cfg))
    if expected := PUBLISHED_SIZES.get(name.split("/")[1]):
        assert round(size, 2 if "uwa" in name else 1) == expected


def test_published_sizes_have_configs():
    assert set(PUBLISHED_SIZES) <= {name.split("/")[1] for name in list_config_names()}


@pytest.mark.parametrize(
    ("size", "backbone", "detail", "interaction"),
    [
        ("t", 10.27, 3.47, 1.12),
        ("s", 32.10, 5.90, 3.93),
        ("b", 108.69, 10.77, 9.73),
        ("l", 339.23, 14.02, 17.27),
    ],
)
def test_backbone_parameter_counts(size, backbone, detail, interaction):
    model = build_meta_model(load_config(f"suim/upernet_vit_uwa_{size}_160k")).backbone
    actual = (
        count_millions(model),
        count_millions(model.detail),
        count_millions(model.injectors) + count_millions(model.extractors),
    )
    assert [round(count, 2) for count in actual] == [backbone, detail, interaction]


@pytest.mark.parametrize(
    ("name", "steps", "milestones"),
    [
        ("uiis/watermask_r50_1x", 23_628, (15_752, 21_659)),
        ("uiis/watermask_r50_3x", 70_884, (53_163, 64_977)),
    ],
)
def test_published_schedules(name, steps, milestones):
    cfg = load_config(name)
    cfg.dataloader.train.dataset = [0] * 3937
    assert (cfg.train.max_iter, cfg.optimizer.lr) == (steps, 0.0025)
    schedule = instantiate(cfg.lr_multiplier)
    probe_steps = [0, 250, 500, milestones[0] - 1, milestones[0], milestones[1] - 1, milestones[1]]
    assert [schedule(step / steps) for step in probe_steps] == pytest.approx(
        [0.001, 0.5005, 1, 1, 0.1, 0.1, 0.01]
    )


def test_schedule_scales_with_batch_size_and_max_iter(datasets):
    cfg = load_config("uiis/watermask_r50_1x", ["dataloader.train.total_batch_size=4"])
    assert (cfg.train.max_iter, cfg.train.eval_period, cfg.optimizer.lr) == (24, 2, 0.005)
    schedule = instantiate(load_config(cfg, ["train.max_iter=120"]).lr_multiplier)
    assert [schedule(step / 120) for step in (12, 79, 80, 110)] == pytest.approx([1, 1, 0.1, 0.01])


def get_hyperparameters(name):
    """Return each parameter's learning rate and weight decay, by name."""
    cfg = load_config(name, ["optimizer.fused=false"])
    model = cfg.optimizer.params.model = build_meta_model(cfg)
    groups = instantiate(cfg.optimizer).param_groups
    values_by_id = {
        id(parameter): (group["lr"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    return {
        key.removeprefix("backbone.").removeprefix("bottom_up."): values_by_id[id(parameter)]
        for key, parameter in model.named_parameters()
    }


def test_deit_weight_decay():
    hyperparameters = get_hyperparameters("uiis/mask_rcnn_vit_uwa_t_3x")
    for key in (
        "vit.pos_embed",
        "level_embed",
        "norms.0.weight",
        "vit.blocks.0.norm1.weight",
        "up.bias",
    ):
        assert hyperparameters[key] == (1e-4, 0)
    for key in (
        "injectors.0.gamma",
        "detail.levels.1.norm.weight",
        "vit.blocks.0.ls1.gamma",
        "up.weight",
    ):
        assert hyperparameters[key] == (1e-4, 0.05)


def test_layer_decay():
    hyperparameters = get_hyperparameters("uiis/mask_rcnn_vit_uwa_b_in22k_3x")
    assert hyperparameters["vit.pos_embed"] == pytest.approx((1e-4 * 0.65**13, 0.05))
    assert hyperparameters["vit.blocks.11.mlp.fc1.weight"] == pytest.approx((1e-4 * 0.65, 0.05))
    assert hyperparameters["vit.blocks.0.ls1.gamma"] == pytest.approx((1e-4 * 0.65**12, 0))
    assert hyperparameters["level_embed"] == pytest.approx((1e-4, 0.05))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_itre=5", "did you mean max_iter"),
        ("trian.max_iter=5", "did you mean train"),
        ("model.roi_heads.mask_head.patch=2", "did you mean patch_size"),
        ("train.ddp={fp16: true}", "no 'fp16'"),
        ("train.epochs.x=1", "no 'x'"),
        ("dataloader.train.mapper.augmentations.7.min_size=1", "no '7'"),
        ("train.epochs=twelve", "is now 12"),
        ("optimizer.lr=abc", "the text 'abc'"),
        ("train.max_iter", "key=value"),
        ("train.seed=[", "malformed"),
    ],
)
def test_invalid_override_raises(override, message):
    with pytest.raises(InputError, match=message):
        load_config("uiis/watermask_r50_1x", [override])


def test_override_sets_default_arguments():
    overrides = [
        "model.roi_heads.mask_head.boundary_loss=False",
        "model.roi_heads.proposal_append_gt=false",
    ]
    heads = build_meta_model(load_config("configs/uiis/watermask_r50_1x.py", overrides)).roi_heads
    assert heads.mask_head.boundary_loss is heads.proposal_append_gt is False


def test_unknown_config_error_suggests_names():
    with pytest.raises(InputError, match="did you mean uiis/watermask_r50_1x"):
        load_config("uiis/watermask_r50_1")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("num_stages=1", 123.2),
        ("num_stages=2", 125.1),
        ("num_stages=6", 132.9),
        ("differences=[central,angular]", 133.9),
    ],
)
def test_ablation_parameter_counts(override, expected):
    cfg = load_config("usis10k/mask_rcnn_vit_uwa_b_3x", [f"model.backbone.bottom_up.{override}"])
    assert round(count_millions(build_meta_model(cfg)), 1) == expected


def test_baseline_and_coco_parameter_counts():
    def count_parameters(name, *overrides):
        cfg = load_config(name, [f"model.backbone.bottom_up.{override}" for override in overrides])
        return round(1e6 * count_millions(build_meta_model(cfg)))

    full_count = count_parameters(name := "uiis/mask_rcnn_vit_uwa_t_3x")
    # Two 3×3 kernels and two biases are replaced by one 1×1 kernel and one bias, at each level.
    assert (
        full_count - count_parameters(name, "high_pass=null", "differences=null")
        == (17 * 704 + 4) * 192
    )

    backbone = build_meta_model(load_config(name)).backbone.bottom_up
    vit = timm.create_model("deit_tiny_patch16_224", num_classes=0)
    # The plain ViT has no class token or final norm, but has layer scales and output norms.
    plain_vit_count = round(1e6 * count_millions(vit)) + (-1 - 2 + 24 + 8) * 192
    assert (
        full_count - count_parameters(name, "high_pass=null", "detail_width=0")
        == round(1e6 * count_millions(backbone)) - plain_vit_count
    )

    # 73 more classes in the class, box and mask layers, and no layer scales.
    assert (
        count_parameters("coco/mask_rcnn_vit_uwa_t_1x") - full_count
        == 73 * (5 * 1025 + 257) - 24 * 192
    )


def test_mask2former_embeddings_use_lowest_learning_rate():
    hyperparameters = get_hyperparameters("suim/mask2former_beitv2_uwa_b_80k")
    for key in ("vit.cls_token", "head.query_feat.weight", "head.mask_embed.0.weight"):
        assert hyperparameters[key] == pytest.approx((2e-5 * 0.9**13, 0.05))
    assert hyperparameters["head.pixel_decoder.level_encoding.weight"] == pytest.approx(
        (2e-5, 0.05)
    )
