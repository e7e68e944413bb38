#!/usr/bin/env python
"""Compress a trained model and trace its graph, as the model that ships with the package."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from undersea.checkpoint import load_model, save_model
from undersea.errors import InputError, exit_on_user_error
from undersea.export.onnx_export import build_weightless_graph
from undersea.model_zoo.bundled import GRAPH_FILE, WEIGHTS_FILE

MAX_BYTES = 35_000_000  # of the weights and the graph together


def write_bundle(weights: Path, output_directory: Path, same_graph: bool = False) -> int:
    """Write the weights and the graph into ``output_directory``, and return their total bytes."""
    model, description = load_model(weights)
    # `undersea train` then trains only the adapter and the heads, however this ViT was trained.
    description.architecture["backbone"]["vit"]["frozen"] = True
    description.architecture["backbone"]["frozen_statistics"] = True  # its batches are small
    description.architecture["cover_head"]["exclusive_classes"] = []  # labels of the mixture
    with TemporaryDirectory() as staging_directory:
        weights_path = Path(staging_directory, WEIGHTS_FILE.name)
        graph_path = Path(staging_directory, GRAPH_FILE.name)
        save_model(model, description, weights_path, compress=True)
        model, description = load_model(weights_path)
        if same_graph:
            shutil.copyfile(GRAPH_FILE, graph_path)
        else:
            graph_path.write_bytes(
                build_weightless_graph(model, description, weights_path).SerializeToString()
            )
        byte_count = weights_path.stat().st_size + graph_path.stat().st_size
        if byte_count > MAX_BYTES:
            raise InputError(
                f"{weights} compresses to {byte_count / 1e6:.1f} MB with its graph, and the limit "
                f"is {MAX_BYTES / 1e6:g} MB. No file was written"
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        for path in (weights_path, graph_path):
            shutil.copyfile(path, output_directory / path.name)
    return byte_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a model file")
    parser.add_argument("--same-graph", action="store_true", help="only the weights have changed")
    parser.add_argument(
        "--output", type=Path, default=WEIGHTS_FILE.parent, help="(default: the package's)"
    )
    args = parser.parse_args()
    with exit_on_user_error():
        total_bytes = write_bundle(args.weights, args.output, args.same_graph)
    print(f"Wrote {WEIGHTS_FILE.name} and {GRAPH_FILE.name}: {total_bytes / 1e6:.1f} MB")
