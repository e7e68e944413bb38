"""Each fast kernel against the library code that it replaces."""

import copy

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.layers.mask_ops import _do_paste_mask
from detectron2.structures import Boxes
from torch import nn
from torchvision.ops import roi_align

from undersea.modeling import RoIAlignPooler
from undersea.modeling.masks import paste_masks_by_matmul
from undersea.modeling.resnet import FixedStatsBatchNorm
from undersea.speed import prepare_for_inference, prepare_for_training, winograd
from undersea.speed.cpu_convolution import SparseGradientConv2d
from undersea.speed.cpu_linear import FastLinear
from undersea.speed.mask_targets import SharedMasks
from undersea.speed.masking_pooler import MaskingPooler
from undersea.speed.roi_align import GatherPooler

SEEDS = range(8)


def assert_same_with_gradients(actual, expected, inputs, upstream=None):
    upstream = torch.randn_like(expected) if upstream is None else upstream
    pairs = zip(
        (actual, *torch.autograd.grad(actual, inputs, upstream, materialize_grads=True)),
        (expected, *torch.autograd.grad(expected, inputs, upstream, materialize_grads=True)),
        strict=True,
    )
    for result, reference in pairs:
        torch.testing.assert_close(
            result, reference, rtol=0, atol=3e-5 * reference.abs().max().item()
        )


def make_random_boxes(count, height, width):
    """Return boxes from under a pixel to beyond the image's size; some are outside or empty."""
    corners = (torch.rand(count, 2) * 1.4 - 0.3) * torch.tensor([width, height])
    sides = 2 ** (torch.rand(count, 2) * 11 - 1)
    sides[:1, 0] = 0
    return torch.cat([corners, corners + sides], dim=1)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 4, 8), (2, 5, 7), (45, 14, 14), (2, 81, 90), (1, 3, 1400)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_winograd_matches_conv2d(shape, layout):
    x = torch.randn(shape[0], 5, *shape[1:]).to(memory_format=layout)
    inputs = [tensor.requires_grad_() for tensor in (x, torch.randn(7, 5, 3, 3), torch.randn(7))]
    actual = winograd.conv3x3(*inputs).relu_()
    assert_same_with_gradients(actual, F.conv2d(*inputs, padding=1) * (actual > 0), inputs)


@pytest.mark.parametrize("density", [0, 0.05, 1])
def test_sparse_gradient_conv_matches_conv2d(density):
    conv = SparseGradientConv2d(4, 6, 3, padding=1)
    x = torch.randn(2, 4, 9, 11, requires_grad=True)
    upstream = torch.randn(2, 6, 9, 11) * (torch.rand(2, 1, 9, 11) < density)
    expected = F.conv2d(x, conv.weight, conv.bias, padding=1)
    assert_same_with_gradients(conv(x), expected, [x, conv.weight, conv.bias], upstream)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pooler", [GatherPooler, MaskingPooler])
def test_pooler_matches_roi_align(pooler, seed):
    torch.manual_seed(seed)
    size = (7, 14)[seed % 2]
    levels = [torch.randn(3, 4, 96 >> i, 128 >> i, requires_grad=True) for i in range(4)]
    boxes = [Boxes(make_random_boxes(count, 384, 512)) for count in (60, 0, 25)]
    expected = RoIAlignPooler(size)(levels, boxes)
    assert_same_with_gradients(pooler(size)(levels, boxes), expected, levels)


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul_pasting_matches_detectron2(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr("undersea.modeling.masks._BLOCK_PIXELS", 20_000 * seed)
    masks, boxes = torch.rand(3 * seed, 14, 14), make_random_boxes(3 * seed + 10, 60, 90)[10:]
    with torch.autocast("cpu"):
        pasted = paste_masks_by_matmul(masks, boxes, (60, 90))
    expected = _do_paste_mask(masks[:, None], boxes, 60, 90, skip_empty=False)[0] >= 0.5
    assert pasted.shape == expected.shape
    assert (pasted != expected).sum() <= 2  # pixels within rounding of the threshold


@pytest.mark.parametrize("seed", SEEDS)
def test_shared_masks_crop_matches_roi_align(seed):
    torch.manual_seed(seed)
    size = (14, 28, 56)[seed % 3]
    masks = F.interpolate(torch.randn(4, 1, 6, 8), (150, 211), mode="bicubic") > 0
    index, boxes = torch.randint(4, (40,)), make_random_boxes(40, 150, 211)
    actual = SharedMasks(masks[:, 0], torch.arange(4))[index].crop_and_resize(boxes, size)

    rois = torch.cat([index[:, None], boxes], 1)
    means = roi_align(masks.float(), rois, size, aligned=True)[:, 0]
    is_unambiguous = (means - 0.5).abs() > 1e-4  # an exact half rounds either way
    assert is_unambiguous.float().mean() > 0.99
    assert actual[is_unambiguous].equal(means[is_unambiguous] >= 0.5)


@pytest.mark.parametrize("norm", [FixedStatsBatchNorm, nn.BatchNorm2d])
@pytest.mark.parametrize("bias", [False, True])
def test_folded_norm_preserves_output_and_gradients(norm, bias):
    conv = Conv2d(3, 4, 3, bias=bias, norm=norm(4), activation=F.relu).eval()
    for value in conv.norm.state_dict().values():
        value.copy_(torch.rand(value.shape) + 0.5)
    x = torch.randn(2, 3, 8, 8)
    expected = conv(x)

    folded = prepare_for_inference(copy.deepcopy(conv))
    assert folded.norm is None
    torch.testing.assert_close(folded(x), expected.detach())
    assert_same_with_gradients(prepare_for_training(conv)(x), expected, list(conv.parameters()))


@torch.no_grad()
@pytest.mark.parametrize("shape", [(3, 5), (2000, 5), (2, 600, 5), (30, 40, 1, 5)])
def test_fast_linear_matches_linear(shape):
    layer, x = FastLinear(5, 3), torch.randn(shape).transpose(0, -2)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("size", [2, 3, (2, 3)])
def test_disjoint_patch_conv_matches_torch(layer, size):
    conv, x = layer(4, 5, size, stride=size), torch.randn(2, 4, 7, 11, requires_grad=True)
    expected = conv(x)
    assert_same_with_gradients(prepare_for_training(conv)(x), expected, [x, *conv.parameters()])
