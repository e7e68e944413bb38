"""Run the bundled model's ViT on crops of animals, in OpenVINO.

The detector's graph interleaves the ViT with the adapter, so this builds a graph of the ViT alone
from the weights. It computes what ``modeling.joint.species_head.embed_crops`` does in torch.
"""

from typing import Any

import numpy as np
from PIL import Image

from ...fileio.checksums import compute_file_hash
from ...media.transforms import CROP_SIDE
from ...model_zoo.bundled import WEIGHTS_FILE
from ...model_zoo.weight_encoding import read_compressed_weights
from .openvino_compiler import get_compile_options
from .openvino_import import openvino, opset

_PREFIX = "backbone.vit."
_PIXEL_MEAN, _PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # DINOv2's, in RGB
_HEAD_WIDTH = 64
_NORM_EPSILON = 1e-6
_PATCH_WEIGHT_STD = 0.21  # of the Gaussian weights on the patches, as a fraction of a crop's side


class CropEmbedder:
    """Maps a BGR crop from ``crop_square`` to a unit vector. It is not thread-safe."""

    def __init__(self, precision: str = "auto") -> None:
        weights = {
            key.removeprefix(_PREFIX): array.astype(np.float32)
            for key, array in read_compressed_weights(WEIGHTS_FILE).items()
            if key.startswith(_PREFIX)
        }
        self._side = CROP_SIDE // weights["patch_embed.proj.weight"].shape[-1]  # in patches
        core = openvino.Core()
        options = get_compile_options(core, precision) | {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": "1",
        }
        self._request = core.compile_model(
            _build_vit(weights, self._side), "CPU", options
        ).create_infer_request()

    def __call__(self, crop: np.ndarray) -> np.ndarray:
        image = ((crop[..., ::-1] - _PIXEL_MEAN) / _PIXEL_STD).transpose(2, 0, 1)[None]
        tokens = self._request.infer(np.ascontiguousarray(image, np.float32))[0]
        offsets = (np.arange(self._side) + 0.5) / self._side - 0.5
        patch_weights = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * _PATCH_WEIGHT_STD**2))
        parts = tokens[0], patch_weights.ravel() @ tokens[1:]
        return np.concatenate([part / np.linalg.norm(part) for part in parts]) / 2**0.5


def get_embedder_digest() -> str:
    """Return a string that changes whenever the features do."""
    return compute_file_hash(WEIGHTS_FILE)


def _build_vit(weights: dict[str, np.ndarray], side: int) -> Any:
    """Return a model from a normalised image (1, 3, H, W) to its normalised tokens (T, C)."""
    kernel = weights["patch_embed.proj.weight"]
    width, token_count = len(kernel), side**2 + 1

    def apply_linear(x: Any, name: str) -> Any:
        return opset.add(
            opset.matmul(x, weights[f"{name}.weight"], False, True), weights[f"{name}.bias"]
        )

    def normalize_tokens(x: Any, name: str | None = None) -> Any:
        x = opset.mvn(x, np.array([-1]), True, _NORM_EPSILON, "inside_sqrt")
        return (
            opset.add(opset.multiply(x, weights[f"{name}.weight"]), weights[f"{name}.bias"])
            if name
            else x
        )

    def apply_attention(x: Any, name: str) -> Any:
        qkv = opset.reshape(
            apply_linear(x, f"{name}.qkv"), [token_count, 3, -1, _HEAD_WIDTH], False
        )
        parts = opset.split(opset.transpose(qkv, [1, 2, 0, 3]), np.int64(0), 3).outputs()
        heads = opset.transpose(opset.scaled_dot_product_attention(*parts), [0, 2, 1, 3])
        return apply_linear(opset.reshape(heads, [token_count, width], False), f"{name}.proj")

    image = opset.parameter([1, 3, CROP_SIDE, CROP_SIDE], np.float32)
    patches = opset.convolution(image, kernel, list(kernel.shape[2:]), [0, 0], [0, 0], [1, 1])
    patches = opset.transpose(opset.reshape(patches, [width, -1], False), [1, 0])
    patches = opset.add(patches, weights["patch_embed.proj.bias"])
    x = opset.concat([opset.constant(weights["cls_token"][0]), patches], 0)
    x = opset.add(x, _resample_positions(weights["pos_embed"][0], side))
    for index in range(sum(key.endswith("attn.qkv.weight") for key in weights)):
        block = f"blocks.{index}"
        update = apply_attention(normalize_tokens(x, f"{block}.norm1"), f"{block}.attn")
        x = opset.add(x, opset.multiply(update, weights[f"{block}.ls1.gamma"]))
        hidden = opset.gelu(
            apply_linear(normalize_tokens(x, f"{block}.norm2"), f"{block}.mlp.fc1"), "erf"
        )
        x = opset.add(
            x,
            opset.multiply(apply_linear(hidden, f"{block}.mlp.fc2"), weights[f"{block}.ls2.gamma"]),
        )
    return openvino.Model([normalize_tokens(x)], [image])


def _resample_positions(embedding: np.ndarray, side: int) -> np.ndarray:
    """Resize the position embedding of the patches, as timm does. Row 0 is the class token's."""
    old_side = round((len(embedding) - 1) ** 0.5)
    planes = np.ascontiguousarray(embedding[1:].T).reshape(-1, old_side, old_side)
    resized = [
        Image.fromarray(plane).resize((side, side), Image.Resampling.BICUBIC) for plane in planes
    ]
    return np.concatenate([embedding[:1], np.array(resized).reshape(len(planes), -1).T])
