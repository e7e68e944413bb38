"""Run an exported model, or the bundled one, in OpenVINO without torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from ...errors import InputError
from ...fileio.checksums import compute_file_hash
from ...model_zoo.bundled import GRAPH_FILE, WEIGHTS_FILE
from ...model_zoo.metadata import deserialize_sizing
from ...model_zoo.weight_encoding import read_compressed_weights
from ...score_scale import shift_thresholds
from ...serialization import from_stored
from ..detector import MAX_DETECTIONS, ONNX_FORMAT, ModelInfo, ModelOptions, Prediction
from ..postprocessing import predict_shifted
from .openvino_compiler import compile_graph, read_graph


class OnnxDetector:
    """A detector for an ONNX graph. ``use_cache`` enables the disk cache of compiled models."""

    def __init__(self, path: Path, options: ModelOptions, use_cache: bool = True) -> None:
        file_digest, is_bundled = compute_file_hash(path), path == WEIGHTS_FILE
        cache_key = file_digest + compute_file_hash(GRAPH_FILE) if is_bundled else file_digest
        read_model = _read_bundled_graph if is_bundled else partial(read_graph, path)
        compile_subgraph = partial(
            compile_graph, read_model, options.precision, cache_key if use_cache else None
        )
        try:
            compiled, metadata = compile_subgraph()
            if metadata["format_version"] > ONNX_FORMAT:
                raise InputError(
                    f"{path} has format version {metadata['format_version']}, but this release "
                    f"reads up to {ONNX_FORMAT}: upgrade undersea"
                )
            self.sizing = deserialize_sizing(metadata["preprocessing"])
            info = from_stored(ModelInfo, metadata["model"])
            thresholds = shift_thresholds(info.count_thresholds, info.maxn_thresholds)
            self._classifier = compile_subgraph(species_only=True)[0] if info.species else None
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} has invalid metadata ({error}): export it again") from error
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"OpenVINO cannot run {path} on this computer: {cause}") from error
        self.sizing = self.sizing.override_sizes(options.min_size, options.max_size)
        # The bundled graph does not shift its scores. One that does has `count_thresholds` of 0.5.
        self._graph_thresholds = info.count_thresholds
        # An exported file has the digest of its source, so that a survey can continue with either.
        self.info = replace(
            info,
            name=path.name,
            digest=file_digest if is_bundled else info.digest,
            short_side=self.sizing.min_size,
            count_thresholds=thresholds["count_thresholds"],
            maxn_thresholds=thresholds["maxn_thresholds"],
        )
        self.workers = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(self.workers):
            self._requests.put(compiled.create_infer_request())

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        return predict_shifted(self._predict, image, min_score, self._graph_thresholds)

    def _predict(self, image: np.ndarray, min_score: float) -> Prediction:
        resized = self.sizing.apply(image)
        outputs = self.run_graph(
            resized, min_score=np.float32(min_score), max_detections=np.int64(MAX_DETECTIONS)
        )
        if "boxes" in outputs:
            outputs["boxes"] *= np.tile(np.divide(image.shape[1::-1], resized.shape[1::-1]), 2)
        return Prediction(**outputs)

    def run_graph(self, image: np.ndarray, **limits: Any) -> dict[str, np.ndarray]:
        """Return the graph's outputs, by name, for a BGR image, without resizing it."""
        inputs = {"image": _to_input(image)}
        if self.info.object_classes:
            inputs |= {name: np.asarray(value) for name, value in limits.items()}
        request = self._requests.get()
        try:
            results = request.infer(inputs)
        finally:
            self._requests.put(request)
        return {
            name: array
            for output, array in results.items()
            for name in output.get_names() & set(Prediction._fields)
        }

    def name_species(self, crops: Sequence[np.ndarray]) -> list[int]:
        return [
            self.info.species[int(scores.argmax())] for scores in self.compute_species_scores(crops)
        ]

    def compute_species_scores(self, crops: Sequence[np.ndarray]) -> list[np.ndarray]:
        assert self._classifier is not None
        request = self._classifier.create_infer_request()  # a request is not thread-safe
        return [request.infer(_to_input(crop))[0] for crop in crops]


def _to_input(image: np.ndarray) -> np.ndarray:
    """Convert BGR (H, W, 3) to float32 RGB (1, 3, H, W)."""
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None, ::-1], np.float32)


def _read_bundled_graph() -> Any:
    weights = read_compressed_weights(WEIGHTS_FILE)
    return read_graph(GRAPH_FILE, {f"model.{key}": array for key, array in weights.items()})
