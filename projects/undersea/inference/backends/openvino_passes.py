"""Graph rewrites that speed up OpenVINO inference and keep boxes exact at low precision."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...model_zoo.weight_encoding import quantize_rows
from .openvino_import import openvino, opset

_LAYER_TYPES = "MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData"
_COORDINATE_INPUTS = {"ROIAlign": [1], "GridSample": [1], "NonMaxSuppression": [0, 1]}
_VIT_BLOCKS = "model.backbone.vit.blocks."


def pool_channels_last(model: Any) -> None:
    """Insert an identity convolution before each RoIAlign, which then inherits its layout.

    RoIAlign is ten times faster in the channels-last layout.
    """
    for node in _iterate_nodes(model, "ROIAlign"):
        features = node.input_value(0)
        ones = np.ones((features.get_partial_shape()[1].get_length(), 1, 1, 1, 1), np.float32)
        identity = opset.group_convolution(features, ones, [1, 1], [0, 0], [0, 0], [1, 1])
        node.input(0).replace_source_output(identity.output(0))


def quantize_vit(model: Any) -> None:
    """Quantize the linear layers of a model's ViT to int8."""
    for node in _iterate_nodes(model, "MatMul"):
        if (weight := _get_vit_weight(node)) is not None:
            node.output(0).replace(_build_int8_matmul(node.input_value(0), weight).output(0))


def supports_fast_int8(core: Any) -> bool:
    """Return whether the CPU has VNNI or AMX, which OpenVINO does not report.

    Without them, OpenVINO selects a slow kernel, or one that drops a bit to avoid overflow.
    """
    tokens, ones = opset.parameter([64, 64], np.float32), np.ones((64, 64), np.float32)
    probe = openvino.Model([_build_int8_matmul(tokens, ones)], [tokens])
    try:
        compiled = core.compile_model(probe, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except RuntimeError:  # no int8 kernel is available
        return False
    kernels = (op.get_rt_info()["primitiveType"] for op in compiled.get_runtime_model().get_ops())
    is_fast = any(re.fullmatch("brgemm.*_i8", kernel.astype(str)) for kernel in kernels)
    return is_fast and np.allclose(compiled(ones)[0], 64, rtol=1e-4)


def keep_coordinates_in_float32(model: Any) -> None:
    """Keep the sampling coordinates in float32 by making them outputs of the model.

    In bfloat16, a coordinate above 512 is a multiple of 4. OpenVINO keeps float32 only for the
    nodes between an output and the last layer before it.
    """
    coordinate_nodes = _find_coordinate_nodes(model)
    feature_nodes = {model.input("image").get_node().get_name()}
    for node in model.get_ordered_ops():
        inputs = node.input_values()
        non_features = [port for port in inputs if port.get_node().get_name() not in feature_nodes]
        takes_features = len(non_features) < len(inputs)
        if takes_features and node.get_name() not in coordinate_nodes and not _is_shape(node):
            feature_nodes.add(node.get_name())
            dynamic = (port for port in non_features if not port.get_partial_shape().is_static)
            model.add_outputs([port for port in dynamic if port.get_element_type().is_real()])


def _find_coordinate_nodes(model: Any) -> set[str]:
    """Return the names of the nodes between a layer and a box or sampling coordinate."""
    names: set[str] = set()
    for node in reversed(model.get_ordered_ops()):
        op_type = node.get_type_name()
        is_on_path = (
            node.get_name() in names and op_type not in _LAYER_TYPES and not _is_shape(node)
        )
        indices = (
            range(node.get_input_size()) if is_on_path else _COORDINATE_INPUTS.get(op_type, ())
        )
        names.update(_get_input_node(node, index).get_name() for index in indices)
    return names


def _is_shape(node: Any) -> bool:
    return node.get_type_name() == "ShapeOf"


def _build_int8_matmul(tokens: Any, weight: np.ndarray) -> Any:
    """Build an int8 MatMul. Scales are per token, since a few tokens have very large values."""
    integers, steps = quantize_rows(weight)
    low, high = np.float32(-128 / 127), np.float32(1)
    scales = opset.maximum(opset.reduce_max(opset.absolute(tokens), [-1], True), high / 2**20)
    levels = opset.fake_quantize(opset.divide(tokens, scales), low, high, low, high, 256)
    rounded = opset.multiply(opset.convert(opset.constant(integers), "f32"), steps)
    return opset.multiply(opset.matmul(levels, rounded, False, True), scales)


def _iterate_nodes(model: Any, op_type: str) -> Iterator[Any]:
    return (node for node in model.get_ordered_ops() if node.get_type_name() == op_type)


def _get_input_node(node: Any, index: int) -> Any:
    return node.input_value(index).get_node()


def _get_vit_weight(matmul: Any) -> np.ndarray | None:
    if (transposed := _get_input_node(matmul, 1)).get_type_name() != "Transpose":
        return None
    weight = _get_input_node(transposed, 0)
    return weight.data if weight.get_friendly_name().startswith(_VIT_BLOCKS) else None
