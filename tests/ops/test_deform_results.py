"""The outputs and gradients of every implementation: see the `device` fixture."""

import ctypes
import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from vit_uwa.ops import kernels, ms_deform_attn, portable
from vit_uwa.ops.reference import ms_deform_attn_reference

PRECISIONS = pytest.mark.parametrize("dtype", [torch.float64, *kernels.DTYPES], ids=str)
RESULTS = ("output", "grad_value", "grad_locations", "grad_weights")
ONE_LEVEL, THREE_LEVELS = [(5, 7)], [(6, 8), (3, 4), (2, 2)]


def compute_results(function, value, shapes, locations, weights, grad_output):
    inputs = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    output = function(inputs[0], shapes, *inputs[1:])
    return output.detach(), *torch.autograd.grad(output, inputs, grad_output.to(output))


def compute_reference_results(value, shapes, locations, weights, grad_output):
    value, *other_inputs = (
        tensor.cpu().double() for tensor in (value, locations, weights, grad_output)
    )
    return compute_results(ms_deform_attn_reference, value, shapes, *other_inputs)


def make_random_grad(value, shapes, locations, weights):
    size = *weights.shape[:2], value.shape[2] * value.shape[3]
    return torch.randn(size, generator=torch.Generator().manual_seed(1)).to(value)


def assert_results_close(actual, expected, tolerances):
    """Compare results. Those in half precision may also differ by one final rounding."""
    for name, result, reference, atol in zip(RESULTS, actual, expected, tolerances, strict=True):
        rtol = torch.finfo(result.dtype).eps / 2 if result.element_size() == 2 else 0
        assert_close({name: result.cpu().double()}, {name: reference}, rtol=rtol, atol=atol)


def assert_matches_reference(arguments, reference_arguments=None):
    grad = make_random_grad(*arguments)
    expected = compute_reference_results(*(reference_arguments or arguments), grad)
    actual = compute_results(ms_deform_attn, *arguments, grad)
    value, _, locations, weights = arguments
    dtypes = [result.dtype for result in actual]
    assert dtypes == [value.dtype, value.dtype, locations.dtype, weights.dtype]
    assert_results_close(
        actual, expected, [3e-6 * max(1, tensor.abs().max()) for tensor in expected]
    )


@pytest.fixture(params=["three_levels", "one_level", "odd"])
def parity(request, shared):
    """Return a case's inputs, with the output's gradient last, and its expected results."""
    with np.load(shared / "parity/ms_deform_attn/expected.npz") as arrays:
        value, shapes, locations, weights, grad, *expected = (
            torch.from_numpy(arrays[f"{request.param}_{name}"])
            for name in ("value", "shapes", "locations", "weights", "grad_output", *RESULTS)
        )
    return (value, shapes.tolist(), locations, weights, grad), expected


def test_reference_matches_fixture(parity):
    inputs, expected = parity
    assert_results_close(compute_reference_results(*inputs), expected, [1e-10] * 4)


@PRECISIONS
def test_operator_matches_fixture(parity, device, dtype):
    (value, shapes, locations, weights, grad), expected = parity
    value, grad = value.to(device, dtype), grad.to(device, dtype)
    sum_dtype = torch.promote_types(dtype, torch.float32)
    inputs = value, shapes, locations.to(device, sum_dtype), weights.to(device, sum_dtype), grad
    if dtype != sum_dtype:
        expected = compute_reference_results(*inputs)  # for the rounded inputs
    tolerances = [1e-10] * 4 if dtype == torch.float64 else [1e-5, 1e-5, 2e-4, 2e-4]
    assert_results_close(compute_results(ms_deform_attn, *inputs), expected, tolerances)


def test_operator_returns_known_values(device):
    value = torch.tensor([1.0, 2, 3, 4], device=device).view(1, 4, 1, 1)
    cases = {(0.25, 0.25): 1, (0.75, 0.25): 2, (0.5, 0.5): 2.5, (1, 1): 1, (1.25, 0.5): 0}
    locations = value.new_tensor(list(cases)).view(1, -1, 1, 1, 1, 2)
    output = ms_deform_attn(value, [(2, 2)], locations, torch.ones_like(locations[..., 0]))
    assert output.flatten().tolist() == list(cases.values())


@PRECISIONS
@pytest.mark.parametrize(
    "sizes",
    [
        *(
            {"shapes": shapes, "channels": count}
            for shapes in (ONE_LEVEL, THREE_LEVELS)
            for count in (32, 64)
        ),
        {"channels": 1, "heads": 1, "points": 1, "batch": 1, "queries": 1},
        {"channels": 24, "batch": 5},  # idle lanes
        {"channels": 37, "points": 3},  # scalar lanes that loop
        {"channels": 264, "queries": 2},  # vector lanes that loop
        {"shapes": [(1, 1)], "heads": 1},  # more samples than cells
        {"shapes": [(1, 5), (4, 1), (3, 3), (1, 1)], "channels": 32},
        {"shapes": [(2, 3)] * kernels.MAX_LEVELS, "queries": 2},
        {"shapes": [(2, 3)] * (kernels.MAX_LEVELS + 1), "queries": 2},
        {"shapes": [(200, 300)], "heads": 1, "channels": 2},  # rows beyond int16
        {"shapes": [(260, 300)], "heads": 1, "channels": 2},  # and beyond uint16
    ],
)
def test_operator_matches_reference_for_all_shapes(make_inputs, device, dtype, sizes):
    assert_matches_reference(make_inputs(**sizes, device=device, dtype=dtype))


@pytest.mark.cuda
@PRECISIONS
@pytest.mark.parametrize("channels", [32, 64])
@pytest.mark.parametrize(
    ("queries", "shapes"), [(1024, [(64, 64), (32, 32), (16, 16)]), (5376, [(32, 32)])]
)
def test_full_size_on_side_stream(make_inputs, dtype, channels, queries, shapes):
    with torch.cuda.stream(torch.cuda.Stream()):
        sizes = {"queries": queries, "heads": 6, "channels": channels}
        assert_matches_reference(make_inputs(shapes, **sizes, device="cuda", dtype=dtype))


def test_output_supports_inplace_operations(make_inputs, device):
    arguments = make_inputs(device=device)
    grad = make_random_grad(*arguments)
    doubled = compute_results(lambda *inputs: ms_deform_attn(*inputs).mul_(2), *arguments, grad)
    actual = [result / 2 for result in doubled]
    assert_results_close(actual, compute_reference_results(*arguments, grad), [2e-4] * 4)


def test_deterministic_mode_avoids_atomics(make_inputs, device, monkeypatch, request):
    monkeypatch.delattr(kernels.Kernels, "backward")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert_matches_reference(make_inputs(device=device))


@pytest.mark.parametrize("samples", [1, 100, 150])
def test_results_are_independent_of_block_size(make_inputs, monkeypatch, samples):
    monkeypatch.setattr(portable, "CPU_BLOCK_SIZE", samples)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert_matches_reference(make_inputs())


def test_gradient_at_cell_centre_uses_next_cell(make_inputs, device):
    value, shapes, locations, weights = make_inputs([(4, 8)], queries=40, device=device)
    size = locations.new_tensor([8, 4])
    assert_matches_reference((value, shapes, ((locations * size).floor() + 0.5) / size, weights))


@PRECISIONS
@pytest.mark.parametrize("channels", [5, 32])
def test_extreme_locations_count_as_outside(make_inputs, device, dtype, channels):
    value, shapes, locations, weights = make_inputs(
        THREE_LEVELS, channels=channels, device=device, dtype=dtype
    )
    extremes = [math.nan, math.inf, -math.inf, 3e38, -3e38, 3e9, -3e9]
    pairs = locations.new_tensor(list(itertools.product([*extremes, 0.5], repeat=2))[:-1])
    outside = locations.clone()
    locations.view(-1, 2)[::5][: len(pairs)] = pairs
    outside.view(-1, 2)[::5][: len(pairs)] = 9
    assert_matches_reference((value, shapes, locations, weights), (value, shapes, outside, weights))


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 0}, {"queries": 0}, {"heads": 0}, {"channels": 0}, {"points": 0}, {"shapes": []}],
)
def test_empty_inputs_give_zeros(make_inputs, device, sizes):
    value, _, locations, weights = arguments = make_inputs(**sizes, device=device)
    grad = make_random_grad(*arguments)
    zeros = [torch.zeros_like(tensor) for tensor in (grad, value, locations, weights)]
    assert_close(compute_results(ms_deform_attn, *arguments, grad), zeros)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda x: x[:1].expand_as(x), id="expanded"),
        pytest.param(lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x), id="unaligned"),
    ],
)
@pytest.mark.parametrize("index", [0, 2, 3, 4])
def test_results_are_independent_of_memory_layout(make_inputs, device, layout, index):
    arguments = make_inputs(THREE_LEVELS, channels=32, device=device)
    inputs = [*arguments, make_random_grad(*arguments)]
    inputs[index] = layout(inputs[index])
    assert_results_close(
        compute_results(ms_deform_attn, *inputs), compute_reference_results(*inputs), [2e-4] * 4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_locations_and_weights(make_inputs, device, dtype):
    value, shapes, locations, weights = make_inputs(device=device, dtype=dtype)
    assert_matches_reference((value, shapes, locations.to(dtype), weights.to(dtype)))


@pytest.mark.parametrize(("dtype", "vector"), [(torch.float32, 4), (torch.bfloat16, 8)], ids=str)
@pytest.mark.parametrize("shapes", [ONE_LEVEL, THREE_LEVELS])
@pytest.mark.parametrize("channels", [32, 64])
def test_vit_uwa_shapes_select_specialized_kernels(
    make_inputs, host_library, dtype, vector, shapes, channels
):
    value, _, locations, weights = make_inputs(shapes, channels=channels, dtype=dtype)
    kernels.Kernels(host_library()).forward(value, np.ravel(shapes).tolist(), locations, weights)
    last_launch = ctypes.CDLL(host_library()).deform_attn_last_launch
    last_launch.restype = ctypes.c_char_p
    assert f"Shape<{vector}, {channels}, {len(shapes)}, 4>" in last_launch().decode()
