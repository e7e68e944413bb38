import math

import pytest
import timm
import torch
import torch.nn.functional as F

from helpers.parity_assertions import record_outputs
from vit_uwa import BEiT, DINOv2, ViT, ViTUWA
from vit_uwa.detail import DifferenceConv
from vit_uwa.high_frequency import extract_high_frequencies


def make_backbone(vit=None, **options):
    torch.manual_seed(0)
    return ViTUWA(vit or ViT(32, 4, 2, window_size=3), num_heads=2, detail_width=8, **options)


@pytest.mark.parametrize("size", [(32, 48), (33, 47), (16, 101), (64, 64)])
@pytest.mark.parametrize("ratio", [0.1, 0.25, 1, 2])
def test_clamped_high_pass_matches_full_fft(size, ratio):
    images, radius = torch.randn(2, 3, *size), int(math.sqrt(math.prod(size) * ratio) / 2)
    u, v = (torch.fft.fftfreq(side, 1 / side).round() for side in size)
    low = ((-radius <= u) & (u < radius))[:, None] & (-radius <= v) & (v < radius)
    expected = torch.fft.ifft2(torch.fft.fft2(images) * ~low).real.abs()
    torch.testing.assert_close(extract_high_frequencies(images, ratio, wrap=False), expected)


@pytest.mark.parametrize("difference", ["angular", "central"])
def test_difference_conv_is_zero_on_constant_image(difference):
    conv, flat = DifferenceConv(3, 4, [difference], theta=1), torch.ones(1, 3, 5, 5)
    expected = conv.ordinary(flat) + conv.differences[difference].bias[:, None, None]
    torch.testing.assert_close(conv(flat)[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])
    assert not torch.allclose(conv(flat), expected)  # at the border, the padding is an edge


@pytest.mark.parametrize("size", [(1, 1), (33, 70), (64, 96), (20, 300)])
@pytest.mark.parametrize("fusion", ["last", "staged"])
def test_map_shapes_for_arbitrary_image_sizes(size, fusion):
    backbone = make_backbone(fusion=fusion).eval()
    maps = backbone(torch.randn(2, 3, *size))
    for name, spec in backbone.output_shape().items():
        expected_size = [math.ceil(side / spec.stride) for side in size]
        assert maps[name].shape == (2, spec.channels, *expected_size)


@pytest.mark.parametrize(
    ("size", "token_counts"), [((1, 1), [4, 1]), ((90, 160), [40, 8]), ((384, 683), [665, 180])]
)
def test_token_strides_change_token_counts_but_not_map_sizes(size, token_counts):
    options = {"token_strides": [20, 20, 20, 40], "finest_width": 4, "detail_blocks": 1}
    backbone, lengths = make_backbone(DINOv2(32, 4, 2), **options).eval(), []
    for block in backbone.vit.blocks[2:]:
        block.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1] - 1))
    maps = backbone(torch.randn(1, 3, *size))
    assert lengths == token_counts
    for name, channels, stride in [("res2", 4, 4), ("res3", 32, 8), ("res5", 32, 32)]:
        assert maps[name].shape[1:] == (channels, *(math.ceil(side / stride) for side in size))


def test_frozen_statistics_stay_unchanged_in_training():
    backbone = make_backbone(frozen_statistics=True).train()
    expected = [buffer.clone() for buffer in backbone.buffers()]
    backbone(torch.randn(2, 3, 64, 64))["res3"].square().sum().backward()
    torch.testing.assert_close(list(backbone.buffers()), expected)
    assert backbone.norms[1].weight.grad.any()


def test_checkpointing_preserves_gradients_and_saves_fewer_tensors():
    images, results = torch.randn(2, 3, 64, 64), []
    for checkpointing in (False, True):
        backbone, saved = make_backbone(drop_path=0.3, checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=saved: s.append(x) or x, lambda x: x
        ):
            sum(level.pow(3).mean() for level in backbone(images).values()).backward()
        results.append((len(saved), [parameter.grad for parameter in backbone.parameters()]))
    assert results[1][0] < results[0][0] / 2
    torch.testing.assert_close(results[1][1], results[0][1])


def test_mixed_precision_is_close_to_float32():
    backbone, images = make_backbone().eval(), torch.randn(1, 3, 64, 64)
    exact = backbone(images)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = backbone(images)
    for name, expected in exact.items():
        assert (mixed[name] - expected).norm() < 0.03 * expected.norm()


@torch.no_grad()
def test_initial_dinov2_backbone_matches_timm():
    name = "vit_small_patch14_dinov2"
    reference = timm.create_model(name, embed_dim=32, depth=4, num_heads=2, dynamic_img_size=True)
    for parameter in reference.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    vit = DINOv2(32, 4, 2, drop_path=0.5, frozen=True)
    vit.load_timm_weights(reference.state_dict())

    images = torch.randn(2, 3, 64, 96)
    with record_outputs(actual=vit.blocks[-1], expected=reference.blocks[-1]) as recorded:
        make_backbone(vit).train()(images)
        reference.eval().forward_features(F.interpolate(images, (56, 84), mode="bilinear"))
    torch.testing.assert_close(recorded["actual"], recorded["expected"], rtol=1e-4, atol=1e-4)


def test_frozen_vit_trains_only_high_pass_gate():
    backbone = make_backbone(DINOv2(32, 4, 2, frozen=True))
    sum(level.pow(3).mean() for level in backbone(torch.randn(2, 3, 64, 64)).values()).backward()
    trained = [name for name, weight in backbone.vit.named_parameters() if weight.grad is not None]
    assert trained == ["high_pass_gate"]
    assert backbone.injectors[0].gamma.grad.abs().sum() > 0


@torch.no_grad()
def test_vit_loads_deit_weights():
    reference = timm.create_model(
        "deit_tiny_patch16_224", embed_dim=32, depth=4, num_heads=2
    ).eval()
    vit, tokens = ViT(32, 4, 2).eval(), torch.randn(1, 6, 32)
    vit.load_timm_weights(reference.state_dict())
    assert vit.pos_embed.equal(reference.pos_embed)
    torch.testing.assert_close(vit.blocks[3](tokens, (2, 3)), reference.blocks[3](tokens))
    with pytest.raises(RuntimeError, match=r"blocks\.4\."):
        ViT(32, 8, 2).load_timm_weights(reference.state_dict())


@torch.no_grad()
def test_beit_matches_timm():
    options = {"img_size": 64, "embed_dim": 32, "depth": 4, "num_heads": 2}
    reference = timm.models.Beit(
        **options, use_abs_pos_emb=False, use_rel_pos_bias=True, init_values=1
    )
    for parameter in reference.eval().parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    vit, images = BEiT(64, width=32, depth=4, num_heads=2).eval(), torch.randn(2, 3, 64, 64)
    vit.load_timm_weights(reference.state_dict())

    tokens = vit.embed(images, None, (4, 4))
    for block in vit.blocks:
        tokens = block(tokens, (4, 4))
    torch.testing.assert_close(tokens, reference.forward_features(images), rtol=1e-4, atol=1e-4)
