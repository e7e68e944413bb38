"""The operator's registration with PyTorch, and the validation of its arguments."""

import re

import pytest
import torch
from torch.testing import assert_close

from vit_uwa.ops import ms_deform_attn

DEVICES = pytest.mark.parametrize(
    "device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_operators_pass_opcheck(make_inputs, device_type, dtype):
    value, _, locations, weights = make_inputs([(4, 6), (2, 3)], device=device_type, dtype=dtype)
    arguments = value.mT.contiguous().mT, [4, 6, 2, 3], locations, weights
    grad = torch.ones_like(torch.ops.vit_uwa.ms_deform_attn(*arguments))
    report = torch.library.opcheck(torch.ops.vit_uwa.ms_deform_attn_backward, (grad, *arguments))
    assert set(report.values()) == {"SUCCESS"}
    for tensor in arguments[0], locations, weights:
        tensor.requires_grad_()
    report = torch.library.opcheck(torch.ops.vit_uwa.ms_deform_attn, arguments)
    assert set(report.values()) == {"SUCCESS"}


@DEVICES
def test_compile_with_dynamic_sizes_does_not_recompile(make_inputs, device_type):
    def run_attention(feature_map, locations, weights):
        shapes = [feature_map.shape[1:3]]
        return ms_deform_attn(feature_map.flatten(1, 2), shapes, locations, weights)

    torch.compiler.reset()
    compiled = torch.compile(run_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, queries, stance in ((5, 6), 7, "default"), ((9, 11), 13, "fail_on_recompile"):
        value, _, locations, weights = make_inputs([shape], queries=queries, device=device_type)
        feature_map = value.unflatten(1, shape).clone()
        inputs = [tensor.requires_grad_() for tensor in (feature_map, locations, weights)]
        with torch.compiler.set_stance(stance):
            outputs = compiled(*inputs), run_attention(*inputs)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(output.sum(), inputs) for output in outputs))


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_only_value(make_inputs, device_type, dtype, compiled):
    torch.compiler.reset()
    run_attention = torch.compile(
        ms_deform_attn, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    value, shapes, locations, weights = make_inputs(device=device_type)
    with torch.autocast(device_type, dtype):
        output = run_attention(value.requires_grad_(), shapes, locations, weights)
        assert run_attention(value.double(), shapes, locations, weights).dtype == torch.float64
    expected = ms_deform_attn(value.to(dtype), shapes, locations, weights)
    assert_close(output, expected, rtol=0, atol=0)
    grads = (torch.autograd.grad(result.sum(), value)[0].to(dtype) for result in (output, expected))
    assert_close(*grads)


@pytest.mark.cuda
def test_cuda_graph_replay_reads_updated_value(make_inputs):
    value, *other_inputs = make_inputs(device="cuda")
    expected = ms_deform_attn(2 * value, *other_inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = ms_deform_attn(value, *other_inputs)
    value *= 2
    graph.replay()
    assert_close(output, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_traced_operator_matches_eager(make_inputs):
    value, shapes, locations, weights = make_inputs()
    traced = torch.jit.trace(lambda x: ms_deform_attn(x, shapes, locations, weights), value)
    assert_close(traced(2 * value), ms_deform_attn(2 * value, shapes, locations, weights))


def test_spatial_shapes_accepts_tensor(make_inputs):
    value, shapes, *other_inputs = make_inputs()
    expected = ms_deform_attn(value, shapes, *other_inputs)
    assert_close(ms_deform_attn(value, torch.tensor(shapes), *other_inputs), expected)


@pytest.mark.parametrize("device_type", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("index", "corrupt", "error", "message"),
    [
        (0, lambda x: x.flatten(2), ValueError, "(N, S, M, D), got (2, 30, 24)"),
        (0, lambda x: x.long(), TypeError, "floating point, got [torch.int64,"),
        (1, lambda _: [(4, 6), (2, 4)], ValueError, "[(4, 6), (2, 4)] have 32 cells"),
        (1, lambda _: [(4, 6), (-2, -3)], ValueError, "positive, got [(4, 6), (-2, -3)]"),
        (1, lambda _: [(4, 6, 2), (3,)], ValueError, "pairs, got [(4, 6, 2), (3,)]"),
        (1, lambda _: (5, 6), ValueError, "pairs, got (5, 6)"),
        (1, lambda _: [(5, 6)], ValueError, "(N=2, Q, M=3, L=1, P, 2), got (2, 7, 3, 2, 4, 2)"),
        (2, lambda x: x[0], ValueError, "got (7, 3, 2, 4, 2)"),
        (2, lambda x: x[:1], ValueError, "got (1, 7, 3, 2, 4, 2)"),
        (3, lambda x: x.flatten(3), ValueError, "must be (2, 7, 3, 2, 4), got (2, 7, 3, 8)"),
    ],
)
def test_invalid_argument_error_includes_received_value(
    make_inputs, device_type, index, corrupt, error, message
):
    arguments = list(make_inputs(device=device_type))
    arguments[index] = corrupt(arguments[index])
    with pytest.raises(error, match=re.escape(message)):
        ms_deform_attn(*arguments)


def test_mismatched_devices_raise(make_inputs):
    value, shapes, locations, weights = make_inputs()
    with pytest.raises(ValueError, match=re.escape("['cpu', 'meta', 'cpu']")):
        ms_deform_attn(value, shapes, locations.to("meta"), weights)
