"""Tracing a model, and writing it as one ONNX file with its metadata."""

import gc
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnxscript.optimizer
import torch
from onnx.helper import make_tensor_value_info
from onnx.numpy_helper import from_array
from torch import Tensor, nn
from torch.export import Dim

from ..checkpoint import describe_model, load_model
from ..errors import InputError
from ..fileio.checksums import CHECKSUM_PLACEHOLDER, embed_checksum
from ..inference.detector import MAX_DETECTIONS, METADATA_KEY, ONNX_FORMAT
from ..media.transforms import CROP_SIDE
from ..model_zoo.metadata import ModelInfo, deserialize_sizing, serialize_sizing
from ..modeling import RCNN, CoverHead, Segmentor, UperNetHead
from ..modeling.introspection import limit_detections
from ..modeling.tensor_detector import find_unsupported_part
from ..serialization import to_stored
from .graphs import DetectorGraph, SegmentorGraph
from .operators import OPSET, TRANSLATIONS
from .verification import compare_with_torch

_MIN_SCORE = 0.05  # default of the graph's `min_score` input
_GC_THRESHOLD = 100_000  # allocations between collections during tracing


def export_model(weights: str | Path | None, output: Path, config: str | None = None) -> str:
    """Write the ONNX file if its outputs match torch's, and return a summary of the comparison."""
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output} must end in .onnx")
    if output.exists():
        raise InputError(f"{output} exists already")
    model, description = load_model(weights, config)
    graph = _attach_weights(
        build_weightless_graph(model, description, weights, sha256=CHECKSUM_PLACEHOLDER), model
    )

    output.parent.mkdir(parents=True, exist_ok=True)
    unverified_path = output.with_name(f".{output.name}.partial")
    try:
        unverified_path.write_bytes(embed_checksum(graph.SerializeToString()))
        summary = compare_with_torch(unverified_path, model, description)
        unverified_path.replace(output)
    finally:
        unverified_path.unlink(missing_ok=True)
    return summary


def build_weightless_graph(
    model: nn.Module, description: ModelInfo, weights: str | Path | None, **extra_metadata: str
) -> onnx.ModelProto:
    """Return a model's graph with its metadata. The weights are still inputs of the graph."""
    if component := _find_unsupported(model, description):
        raise InputError(
            f"{weights} cannot be exported, because of its {component}. Export supports the R-CNN "
            "models with either mask head, and UperNet"
        )
    limit_detections(model, None, MAX_DETECTIONS)
    metadata = {
        "format_version": ONNX_FORMAT,
        "model": to_stored(describe_model(model, description, weights)),
        "preprocessing": serialize_sizing(deserialize_sizing(description.preprocessing)),
    }
    with _defer_garbage_collection():
        graph = _trace_model(model)
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(metadata | extra_metadata)})
    return graph


def _find_unsupported(model: nn.Module, description: ModelInfo) -> str | None:
    """Return the name of the first component of ``model`` that cannot be exported."""
    is_supported_segmentor = isinstance(model, Segmentor) and isinstance(
        model.head, UperNetHead | CoverHead
    )
    if not is_supported_segmentor and (part := find_unsupported_part(model)):
        return part
    if getattr(model, "flip", False) or description.preprocessing.get("scales"):
        return "testing with flips or several scales"
    return None


def _trace_model(model: nn.Module) -> onnx.ModelProto:
    """Trace a model that is in evaluation mode. Its weights become named inputs."""
    graph: DetectorGraph | SegmentorGraph
    if isinstance(model, Segmentor):
        # Several windows along each axis, so that no count is traced as a constant.
        size = (model.window_size + n * model.window_stride + 5 for n in (1, 2))
        graph, inputs = SegmentorGraph(model), {"image": torch.zeros(1, 3, *size)}
    else:
        assert isinstance(model, RCNN)
        graph, inputs = DetectorGraph(model), {"image": torch.zeros(1, 3, 487, 709)}
        inputs["min_score"] = torch.tensor(_MIN_SCORE)
        inputs["max_detections"] = torch.tensor(MAX_DETECTIONS)
        if "species_scores" in graph.output_names:
            inputs["crop"] = torch.zeros(1, 3, CROP_SIDE, CROP_SIDE)
    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}, *[None] * (len(inputs) - 1)]

    with _suppress_warnings(), torch.no_grad():
        program = torch.export.export(
            graph.eval(),
            tuple(inputs.values()),
            dynamic_shapes=shapes,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=graph.output_names,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # it would fold weights into tensors with other names
            verbose=False,
        )
    assert exported is not None
    proto = exported.model_proto
    # As inputs, the weights keep their names, and the optimizer cannot fold them into constants.
    weights = _get_weights(model)
    for weight in [tensor for tensor in proto.graph.initializer if tensor.name in weights]:
        proto.graph.input.append(make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        proto.graph.initializer.remove(weight)
    proto = onnxscript.optimizer.optimize(proto)
    _strip_trace_metadata(proto)
    # An input that also has an initializer is optional.
    for name in list(inputs)[1:]:
        proto.graph.initializer.append(from_array(inputs[name].numpy(), name))
    return proto


def _attach_weights(proto: onnx.ModelProto, model: nn.Module) -> onnx.ModelProto:
    """Replace the weight inputs of a traced graph with initializers from ``model``."""
    weights, used = _get_weights(model), {name for node in proto.graph.node for name in node.input}
    for value in [value for value in proto.graph.input if value.name in weights]:
        proto.graph.input.remove(value)
        if value.name in used:
            proto.graph.initializer.append(from_array(weights[value.name].numpy(), value.name))
    return proto


def _get_weights(model: nn.Module) -> dict[str, Tensor]:
    return model.state_dict(prefix="model.")


def _strip_trace_metadata(proto: onnx.ModelProto) -> None:
    """Remove the tracer's shape assumptions, and its debug metadata, which has local paths."""
    graph = proto.graph
    del graph.value_info[:]
    del proto.metadata_props[:]
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del element.metadata_props[:]
    for value in (graph.input[0], *graph.output):
        dimensions = value.type.tensor_type.shape.dim
        if value.name in ("image", "class_logits"):
            dimensions[-2].dim_param, dimensions[-1].dim_param = "height", "width"
        elif value.name != "species_scores":
            dimensions[0].dim_param = "detections"


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Collect less often. At the default threshold, collection takes a tenth of tracing time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
