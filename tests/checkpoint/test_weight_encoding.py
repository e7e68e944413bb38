"""Compressed model files, and the tool that bundles one."""

import json

import numpy as np
import pytest
import safetensors
import torch
from detectron2.config import instantiate

import bundle
from helpers import tiny_configs
from helpers.synthetic_media import zero_out
from undersea import InputError, load_config
from undersea.checkpoint import describe_config, load_model, save_model
from undersea.model_zoo.weight_encoding import (
    compress_weights,
    decompress_weights,
    quantize_rows,
    read_compressed_weights,
)

LINEAR_KEY = "backbone.vit.blocks.0.mlp.fc1.weight"


def make_random_array(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def trained_model(tmp_path):
    """A model with an unfrozen ViT and BatchNorm layers, and the path of its uncompressed file."""
    name, overrides = tiny_configs.JOINT
    overrides = [*overrides, "model.backbone.vit.frozen=false", "model.backbone.batch_norm=true"]
    cfg = load_config(name, overrides)
    model, path = instantiate(cfg.model), tmp_path / "trained.safetensors"
    for key, buffer in model.named_buffers():
        if key.endswith("running_var"):
            buffer.uniform_(1e-9, 1e6)
    save_model(model, describe_config(cfg, cfg.dataloader.class_names), path)
    return model, path


def test_quantization_scales_rows_separately():
    matrix = np.float32([[127, -63.4, 0.6], [-0.254, 0.1, 0], [0, 0, 0]])
    stored = compress_weights({LINEAR_KEY: matrix})
    assert stored[LINEAR_KEY].tolist() == [[127, -63, 1], [-127, 50, 0], [0, 0, 0]]
    expected = [[127, -63, 1], [-0.254, 0.1, 0], [0, 0, 0]]
    np.testing.assert_allclose(decompress_weights(stored)[LINEAR_KEY], expected, rtol=1e-6)


def test_requantizing_decoded_weights_is_lossless():
    matrix = make_random_array(512, 384) * np.logspace(-6, 2, 512, dtype=np.float32)[:, None]
    decoded = decompress_weights(compress_weights({LINEAR_KEY: matrix}))[LINEAR_KEY]
    for actual, expected in zip(quantize_rows(decoded), quantize_rows(matrix), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("key", "array", "expected_dtype"),
    [
        ("head.conv.weight", make_random_array(32, 32, 3, 3), np.float16),
        ("head.overflowing.weight", 1e5 * make_random_array(128, 128), np.float32),
        ("head.underflowing.weight", 1e-7 * make_random_array(128, 128), np.float32),
        ("head.calibration", make_random_array(7, 2), np.float32),
        ("backbone.vit.blocks.0.norm1.weight", make_random_array(8192), np.float32),
        ("species_head.weight", make_random_array(128, 128), np.float32),
    ],
)
def test_float16_is_used_only_where_safe(key, array, expected_dtype):
    stored = compress_weights({key: array})
    assert stored[key].dtype == expected_dtype
    assert decompress_weights(stored)[key].dtype == np.float32


def test_compress_weights_rejects_nan():
    with pytest.raises(InputError, match=f"{LINEAR_KEY} has values that are not finite"):
        compress_weights({LINEAR_KEY: np.float32([[1, np.nan]])})


def test_bundle_freezes_vit_and_decodes_equally_in_both_runtimes(trained_model, tmp_path):
    original, source_path = trained_model
    bundle.write_bundle(source_path, tmp_path / "bundle", same_graph=True)
    path = tmp_path / "bundle/bundled.safetensors"
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["undersea"])["format_version"] == 4

    model, _ = load_model(path)
    assert not any(weight.requires_grad for weight in model.backbone.vit.parameters())
    state, expected_state = model.state_dict(), original.state_dict()
    arrays = {key: torch.from_numpy(array) for key, array in read_compressed_weights(path).items()}
    torch.testing.assert_close(arrays, dict(state), rtol=0, atol=0)
    assert not torch.equal(state[LINEAR_KEY], expected_state[LINEAR_KEY])
    assert any(key.endswith("running_var") for key in state)
    for key, expected in expected_state.items():
        tolerance = expected.abs().max().item() / 253 if expected.ndim > 1 else 0
        torch.testing.assert_close(state[key], expected, rtol=0, atol=tolerance)

    zero_out(path, 0.8, 0.9)
    for read in (load_model, read_compressed_weights):
        with pytest.raises(InputError, match=r"bundled\.safetensors is damaged"):
            read(path)


def test_oversized_bundle_is_not_written(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match=r"the limit is 0\.1 MB"):
        bundle.write_bundle(trained_model[1], tmp_path / "bundle", same_graph=True)
    assert not (tmp_path / "bundle").exists()
