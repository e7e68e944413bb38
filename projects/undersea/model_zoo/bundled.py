"""The files of the model that ships with the package. ``tools/bundle.py`` writes both."""

from pathlib import Path

BUNDLED = "bundled"  # selects this model wherever a path to weights is accepted
WEIGHTS_FILE = Path(__file__).with_name("bundled.safetensors")  # see `weight_encoding`
GRAPH_FILE = Path(__file__).with_name("graph.onnx")  # whose weights are inputs


def locate_weights(source: str | Path | None) -> Path:
    if source is None or (str(source) == BUNDLED and not Path(source).is_file()):
        return WEIGHTS_FILE
    return Path(source).expanduser()
