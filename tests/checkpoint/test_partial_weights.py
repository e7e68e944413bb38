"""Initial weights that cover only a part of the model, in the formats that users have."""

import argparse
import os
import pickle

import numpy as np
import pytest
import timm
import torch
from detectron2.config import instantiate
from detectron2.utils.file_io import PathHandler, PathManager
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from helpers import tiny_configs
from undersea import InputError, Predictor, load_config
from undersea.checkpoint import describe_config, load_pretrained, read_weights, save_model
from undersea.engine import train
from vit_uwa import Injector


def build_model(source):
    return instantiate(load_config(*source).model)


def test_run_starts_from_model_with_other_layers_and_classes(datasets, tmp_path):
    class GatedInjector(Injector):
        def __init__(self, *args):
            super().__init__(*args)
            self.gate = nn.Linear(2, 2)

    source_cfg, path = load_config(*tiny_configs.VIT_MASK_RCNN), tmp_path / "source.safetensors"
    source_cfg.model.roi_heads.box_head.fc_dims = [32, 32]
    source_cfg.model.proposal_generator.anchor_generator.aspect_ratios = [1.0]
    source_cfg.model.proposal_generator.head.num_anchors = 1
    source = instantiate(source_cfg.model)
    save_model(source, describe_config(source_cfg, [*"abcdef", "fish"]), path)

    cfg = load_config(*tiny_configs.WATERMASK_VIT)
    cfg.model.backbone.bottom_up.injector = GatedInjector
    cfg.train.update(init_checkpoint=str(path), output_dir=str(tmp_path), max_iter=1)
    cfg.optimizer.lr = 1e-12
    del cfg.dataloader.evaluator
    train(cfg)
    trained, initial = read_weights(tmp_path / "model.safetensors").tensors, source.state_dict()
    key = "backbone.bottom_up.vit.blocks.3.mlp.fc1.weight"
    torch.testing.assert_close(trained[key], initial[key])
    key = "roi_heads.box_predictor.cls_score.weight"
    torch.testing.assert_close(trained[key][0], initial[key][6])
    log = (tmp_path / "log.txt").read_text()
    assert "missing: backbone.bottom_up.injectors.0.gate.*" in log
    assert "missing: roi_heads.mask_head.*" in log
    assert "unexpected: roi_heads.mask_head.*" in log
    assert (
        "of another shape: proposal_generator.rpn_head.anchor_deltas.bias is (4,), not (12,)" in log
    )
    assert "another setting: the anchors" in log
    with pytest.raises(InputError, match="does not fit"):
        Predictor(path, cfg)


@pytest.mark.parametrize("entry", ["model", "state_dict", None])
def test_local_deit_is_resampled_to_grid(entry, tmp_path):
    state = VisionTransformer(img_size=64, embed_dim=32, depth=4, num_heads=2).state_dict()
    state["pos_embed"] = torch.cat([torch.randn(1, 2, 32), torch.ones(1, 16, 32)], 1)  # distilled
    content = {entry: state, "args": argparse.Namespace(lr=1)} if entry else state
    torch.save(content, tmp_path / "deit.pth")
    model = build_model(tiny_configs.WATERMASK_VIT)
    report = load_pretrained(model, str(tmp_path / "deit.pth"))
    vit = model.backbone.bottom_up.vit
    assert vit.blocks[3].attn.qkv.weight.equal(state["blocks.3.attn.qkv.weight"])
    torch.testing.assert_close(vit.pos_embed[:, 1:], torch.ones(1, 196, 32))
    assert "missing: roi_heads.*" in report


@pytest.mark.parametrize("features_only", [False, True])
def test_timm_swin_loads_into_wrapping_backbone(features_only, tmp_path):
    options = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1), "num_classes": 2}
    source = timm.create_model("swin_tiny_patch4_window7_224", **options)
    torch.save(source.state_dict(), tmp_path / "swin.pth")
    swin = timm.create_model("swin_tiny_patch4_window7_224", features_only=features_only, **options)
    model = nn.ModuleDict({"backbone": nn.ModuleDict({"net": swin}), "head": nn.Linear(8, 8)})
    assert "missing: head.*" in load_pretrained(model, str(tmp_path / "swin.pth"))
    for actual, expected in zip(swin.parameters(), source.parameters(), strict=False):
        assert actual.equal(expected)


def test_detector_backbone_loads_into_segmentor(tmp_path):
    source, model = build_model(tiny_configs.WATERMASK_VIT), build_model(tiny_configs.UPERNET)
    torch.save({"model": source.state_dict()}, tmp_path / "a.pth")
    load_pretrained(model, str(tmp_path / "a.pth"))
    torch.testing.assert_close(model.backbone.state_dict(), source.backbone.bottom_up.state_dict())


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_zoo_pickle_loads_from_url(protocol, tmp_path, monkeypatch):
    class LocalHandler(PathHandler):
        def _get_supported_prefixes(self):
            return ["zoo://"]

        def _get_local_path(self, path, **_):
            return str(tmp_path / path.removeprefix("zoo://"))

    monkeypatch.setitem(PathManager._path_handlers, "zoo://", LocalHandler())
    source, model = build_model(tiny_configs.WATERMASK_VIT), build_model(tiny_configs.WATERMASK_VIT)
    arrays = {key: tensor.numpy() for key, tensor in source.state_dict().items()}
    content = {"model": arrays, "__author__": "Detectron2 Model Zoo", "lr": np.float32(1)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    load_pretrained(model, "zoo://a.pkl?matching_heuristics=True")
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_caffe2_pickle_gets_detectron2_keys(tmp_path):
    blobs = {name: np.ones(2, "f") for name in ("conv1_w", "res2_0_branch2a_bn_s", "a_momentum")}
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    weights = read_weights(tmp_path / "R-50.pkl")
    assert set(weights.tensors) == {"stem.conv1.weight", "res2.0.conv1.norm.weight"}
    assert weights.is_caffe_style


def test_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (Payload(), np.array([None])):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": {"a": value}}))
        with pytest.raises(InputError, match=r"a\.pkl is not a checkpoint of only arrays"):
            read_weights(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_weights_that_match_almost_nothing_are_refused(tmp_path):
    model = build_model(tiny_configs.WATERMASK_VIT)
    key = "roi_heads.box_head.fc1.bias"
    wider_vit = VisionTransformer(img_size=64, embed_dim=48, depth=4, num_heads=2)
    for state in ({key: model.state_dict()[key]}, wider_vit.state_dict()):
        torch.save(state, tmp_path / "a.pth")
        with pytest.raises(InputError, match=r"(?s)a\.pth does not fit.*It matches only"):
            load_pretrained(model, str(tmp_path / "a.pth"))
