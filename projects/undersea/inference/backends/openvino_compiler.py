"""Compile an ONNX graph with OpenVINO, and cache the result on disk."""

import hashlib
import io
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from ...errors import InputError
from ...fileio.atomic_write import write_atomically
from ...fileio.checksums import compute_file_hash, verify_embedded_checksum
from ..detector import METADATA_KEY
from . import openvino_passes
from .openvino_import import openvino

# Each precision's name in INFERENCE_PRECISION_HINT and in OPTIMIZATION_CAPABILITIES.
_PRECISIONS = {"bfloat16": ("bf16", "BF16"), "float16": ("f16", "FP16"), "float32": ("f32", "FP32")}
_MAX_STREAMS = 8  # each stream allocates the activations of one image
_MAX_CACHED_MODELS = 4
_OPTIONAL_INPUTS = "min_score", "max_detections", "crop"


def read_graph(path: Path, weights: dict[str, np.ndarray] | None = None) -> Any:
    """Read an ONNX file, and replace the inputs named in ``weights`` with constants."""
    data = path.read_bytes()
    try:
        # A model that is read from bytes cannot load other files as external data.
        model = openvino.Core().read_model(data)
    except RuntimeError as error:
        raise InputError(f"{path} is not an ONNX model, or is corrupt or truncated") from error
    if weights is None:
        if (checksum := _read_metadata(model).get("sha256")) is None:
            raise InputError(
                f"{path} does not describe its model: create it with `undersea export`"
            )
        verify_embedded_checksum(data, checksum, path)
    for parameter in model.get_parameters():
        if (array := (weights or {}).get(parameter.get_friendly_name())) is not None:
            constant = openvino.op.Constant(array)
            constant.set_friendly_name(parameter.get_friendly_name())
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    # OpenVINO reads an input that has a default as a constant.
    for default in [op for op in model.get_ops() if op.get_friendly_name() in _OPTIONAL_INPUTS]:
        parameter = openvino.op.Parameter(
            default.get_element_type(), default.get_output_partial_shape(0)
        )
        default.output(0).replace(parameter.output(0))
        parameter.set_friendly_name(default.get_friendly_name())
        parameter.output(0).set_names({default.get_friendly_name()})
        model.add_parameters([parameter])
    return model


def compile_graph(
    read_model: Callable[[], Any], precision: str, model_key: str | None, species_only: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return a compiled model and its metadata.

    Args:
        read_model: returns the ``openvino.Model``. It is called only on a cache miss.
        model_key: identifies the graph and its weights in the cache. ``None`` bypasses the cache.
        species_only: compile only the species classifier. By default, it is excluded.
    """
    core = openvino.Core()
    options = get_compile_options(core, precision)
    if species_only:  # its large weights cancel, which needs full precision
        options["INFERENCE_PRECISION_HINT"] = "f32"
    use_int8 = precision == "auto" and openvino_passes.supports_fast_int8(core)
    machine = openvino.get_version(), core.get_property("CPU", "FULL_DEVICE_NAME")
    passes_digest = compute_file_hash(Path(openvino_passes.__file__))
    cache_key = model_key, species_only, options, use_int8, machine, passes_digest
    if model_key is not None and (cached := _read_cache(cache_key)):
        header, _, blob = cached.partition(b"\n")
        with suppress(RuntimeError):
            return core.import_model(io.BytesIO(blob), "CPU", options), json.loads(header)

    model = read_model()
    metadata = _read_metadata(model)
    _select_subgraph(model, species_only)
    openvino_passes.pool_channels_last(model)
    if options["INFERENCE_PRECISION_HINT"] != "f32":
        openvino_passes.keep_coordinates_in_float32(model)
    # The int8 accuracy loss was measured only for detectors on the bundled model's backbone.
    if use_int8 and metadata["model"]["object_classes"]:
        openvino_passes.quantize_vit(model)
    compiled = core.compile_model(model, "CPU", options)
    if model_key is not None:
        header = json.dumps(metadata).encode()
        _write_cache(cache_key, b"\n".join([header, compiled.export_model().getbuffer()]))
    return compiled, metadata


def _select_subgraph(model: Any, species_only: bool) -> None:
    for result in model.get_results():
        if ("species_scores" in result.output(0).get_names()) != species_only:
            model.remove_result(result)
    for parameter in model.get_parameters():
        if (parameter.get_friendly_name() == "crop") != species_only:
            model.remove_parameter(parameter)


def _read_metadata(model: Any) -> dict[str, Any]:
    keys = ["framework", METADATA_KEY]
    return json.loads(model.get_rt_info(keys).astype(str)) if model.has_rt_info(keys) else {}


def get_compile_options(core: Any, precision: str) -> dict[str, Any]:
    if precision not in ("auto", *_PRECISIONS):
        raise InputError(f"precision must be auto, {', '.join(_PRECISIONS)}; got {precision!r}")
    hint, capability = _PRECISIONS["bfloat16" if precision == "auto" else precision]
    is_native = capability in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # One image per core has a higher throughput than all cores on one image.
    _, core_count = core.get_property("CPU", "RANGE_FOR_STREAMS")
    return {
        "INFERENCE_PRECISION_HINT": hint if is_native else "f32",
        "PERFORMANCE_HINT": "THROUGHPUT",
        "NUM_STREAMS": str(min(core_count, _MAX_STREAMS)),
        "ENABLE_CPU_PINNING": False,
    }


def _read_cache(key: object) -> bytes | None:
    """Return the cache entry for ``key``, or ``None`` if it is missing or corrupt."""
    with suppress(OSError), _get_cache_path(key).open("rb") as file:
        checksum, data = file.read(4), file.read()
        if zlib.crc32(data).to_bytes(4) == checksum:
            return data
    return None


def _write_cache(key: object, data: bytes) -> None:
    with suppress(OSError):  # without a cache, the next start is only slower
        with write_atomically(path := _get_cache_path(key)) as file:
            file.writelines([zlib.crc32(data).to_bytes(4), data])
        for evicted in sorted(path.parent.glob("*.blob"), key=os.path.getmtime)[
            :-_MAX_CACHED_MODELS
        ]:
            evicted.unlink()


def _get_cache_path(key: object) -> Path:
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    return platformdirs.user_cache_path("undersea", appauthor=False) / f"{name}.blob"
