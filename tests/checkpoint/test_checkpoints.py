import json
import os
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from torch import nn

from helpers import tiny_configs
from undersea import InputError, Predictor, load_config
from undersea.checkpoint import (
    describe_config,
    load_model,
    load_pretrained,
    read_weights,
    save_model,
)
from undersea.checkpoint.key_mapping import PUBLISHED_RULES, select_published_rules, translate_key
from undersea.checkpoint.transfer import transfer_weights
from undersea.cli import main
from undersea.config.loading import set_num_classes
from watermask import WaterMaskHead

NAMES = ["fish", "${oc.env:HOME}", "récif", "a", "b", "c", "d"]
KEY = "roi_head.mask_head.stages.0.fuse_conv.0.weight"


@pytest.fixture(scope="module")
def cfg():
    return load_config(*tiny_configs.WATERMASK_VIT)


@pytest.fixture(scope="module")
def model(cfg):
    return instantiate(cfg.model)


@pytest.fixture
def model_file(cfg, model, tmp_path):
    save_model(model, describe_config(cfg, NAMES), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def save_published_checkpoint(model, path, change=dict, meta=None):
    state = {
        translate_key(key, PUBLISHED_RULES): value for key, value in model.state_dict().items()
    }
    torch.save({"state_dict": change(state), "meta": meta or {}}, path)
    return path


def rewrite_header(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["undersea"])
    change(header)
    path.write_bytes(
        safetensors.torch.save(safetensors.torch.load_file(path), {"undersea": json.dumps(header)})
    )


def test_model_file_round_trip(model, model_file):
    loaded, description = load_model(model_file)
    assert description.class_names == NAMES
    assert description.preprocessing == {"min_size": 64, "max_size": 1333}
    assert repr(loaded) == repr(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {key: state[key] for key in state if key != KEY}, f"missing: {KEY}"),
        (lambda state: state | {"backbone.eam.x": state[KEY]}, "unexpected: backbone.eam.x"),
        (
            lambda state: state | {KEY: state[KEY][:3]},
            rf"wrong shape: {KEY} is \(3, 33, 1, 1\), not .*",
        ),
    ],
)
def test_mismatched_key_is_reported(cfg, model, change, message, tmp_path):
    with pytest.raises(
        InputError, match=rf"a\.pth does not fit the model:\n  .*{message}\nKeys: 1 "
    ):
        load_model(save_published_checkpoint(model, tmp_path / "a.pth", change), cfg)


def test_published_checkpoint_metadata_is_accepted(cfg, model, tmp_path):
    meta = {"CLASSES": tuple("abcdefg"), "config": "exit()", "hook_msgs": {"best": np.float64(0.2)}}
    assert load_model(save_published_checkpoint(model, tmp_path / "a.pth", meta=meta), cfg)[
        1
    ].class_names == list("abcdefg")
    meta["CLASSES"] = ("person",) * 80
    assert (
        load_model(save_published_checkpoint(model, tmp_path / "a.pth", meta=meta), cfg)[
            1
        ].class_names[0]
        == "fish"
    )


def test_checkpoint_cannot_run_code(cfg, model, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="only tensors and built-in types"):
        load_model(save_published_checkpoint(model, tmp_path / "a.pth", meta={"x": Payload()}), cfg)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("field", ["part", "_target_"])
def test_model_file_cannot_run_code(model_file, field, tmp_path):
    call = {field: "os.mkdir", "path": str(tmp_path / "ran")}
    rewrite_header(model_file, lambda header: header["architecture"].update(backbone=call, x=1))
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_model(model_file)
    assert not (tmp_path / "ran").exists()


def test_newer_format_raises(model_file):
    rewrite_header(model_file, lambda header: header.update(format_version=99))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        load_model(model_file)


@pytest.mark.parametrize("byte_count", [0, 5, 100, -100])
def test_truncated_file_raises_single_line_error(model, model_file, byte_count, tmp_path):
    for path in (model_file, save_published_checkpoint(model, tmp_path / "a.pth")):
        path.write_bytes(path.read_bytes()[:byte_count])
        with pytest.raises(InputError, match=rf"\A{path} is not [^\n]*\Z"):
            load_model(path)


def test_custom_part_loads_with_config(cfg, tmp_path):
    class CustomHead(WaterMaskHead):
        pass

    cfg = cfg.copy()
    cfg.model.roi_heads.mask_head._target_ = L(CustomHead)()._target_
    path = tmp_path / "own.safetensors"
    save_model(instantiate(cfg.model), describe_config(cfg, NAMES), path)
    with pytest.raises(InputError, match=r"CustomHead.*give the config"):
        load_model(path)
    assert isinstance(load_model(path, cfg)[0].roi_heads.mask_head, CustomHead)


@pytest.mark.slow
def test_convert_command_preserves_scores(parity, tmp_path):
    (checkpoint, expected), output = parity("watermask_r50_2heads"), tmp_path / "m.safetensors"
    with pytest.raises(SystemExit, match=r"name its config; it fits uiis/watermask_r50_3x"):
        main(["convert", str(checkpoint), str(output)])
    arguments = ["convert", str(checkpoint), str(output), "--config", "uiis/watermask_r50_3x"]
    main(arguments)
    with pytest.raises(SystemExit, match="exists already"):
        main(arguments)

    threshold = float(expected["scores"][2:4].mean())
    predictor = Predictor(output, min_size=200, score_threshold=threshold, precision="float32")
    scores = predictor(expected["image"])["instances"].scores
    np.testing.assert_allclose(scores.cpu(), expected["scores"][:3], atol=1e-4)
    assert predictor.metadata.thing_classes[3] == "wrecks/ruins"


@torch.no_grad()
def test_hub_resnet_matches_timm(monkeypatch, tmp_path):
    reference = timm.create_model("resnet50", zero_init_last=False)
    reference(torch.randn(4, 3, 64, 64))  # gives the norms non-default statistics
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "hub")
    monkeypatch.setattr(
        "undersea.checkpoint.transfer.download_weights", lambda *_: tmp_path / "hub"
    )

    model = nn.Module()
    model.backbone = instantiate(load_config("uiis/watermask_r50_1x").model.backbone)
    load_pretrained(model, "timm/resnet50.tv_in1k")
    image = torch.randn(1, 3, 64, 64)
    expected = reference.eval().forward_features(image)
    torch.testing.assert_close(
        model.backbone.bottom_up(image)["res5"], expected, rtol=1e-4, atol=1e-3
    )


def test_transfer_copies_rows_of_matching_classes(cfg, model, model_file):
    cfg, names = cfg.copy(), ["eel", "Récif", "fish"]
    cfg.model.roi_heads.box_predictor.num_classes = "${model.roi_heads.num_classes}"
    set_num_classes(cfg.model, len(names))
    new_model = instantiate(cfg.model)
    eel = new_model.roi_heads.box_predictor.cls_score.weight[0].clone()
    transfer_weights(read_weights(model_file), new_model, cfg, names)

    target, source = new_model.roi_heads.box_predictor, model.roi_heads.box_predictor
    assert target.cls_score.weight[0].equal(eel)
    assert target.cls_score.weight[1:].equal(source.cls_score.weight[[2, 0, 7]])
    assert target.bbox_pred.weight[4:].equal(source.bbox_pred.weight[[8, 9, 10, 11, 0, 1, 2, 3]])
    target, source = new_model.roi_heads.mask_head, model.roi_heads.mask_head
    assert target.stages[1].predictor.weight[1:].equal(source.stages[1].predictor.weight[[2, 0]])
    torch.testing.assert_close(new_model.backbone.state_dict(), model.backbone.state_dict())


def test_published_rules_translate_vit_adapter_keys():
    rules = select_published_rules(
        ["backbone.spm.fc1.weight", "interactions.3.extra_extractors.0.x"]
    )
    keys = [
        "detail.outputs.0.bias",
        "injectors.1.gamma",
        "extractors.2.mlp_norm.bias",
        "extractors.5.mlp.conv.bias",
    ]
    assert [translate_key(f"backbone.{key}", rules).removeprefix("backbone.") for key in keys] == [
        "spm.fc1.bias",
        "interactions.1.injector.gamma",
        "interactions.2.extractor.ffn_norm.bias",
        "interactions.3.extra_extractors.1.ffn.dwconv.dwconv.bias",
    ]


@pytest.mark.parametrize(
    ("version", "ids", "scores", "areas"),
    [
        (1, [1, 2], [0.6058, 0.5759, 0.5248], [170, 156, 182]),
        (2, [0, 7], [0.7866, 0.6829, 0.6273], [17, 33, 5]),
    ],
)
def test_old_format_reproduces_recorded_outputs(version, ids, scores, areas):
    path = Path(__file__).with_name(f"format_{version}.safetensors")
    predictor = Predictor(path, precision="float32")
    image = np.random.RandomState(0).randint(256, size=(64, 96, 3), dtype=np.uint8)
    best = predictor(image)["instances"][:3]
    assert predictor.metadata.thing_classes == ["fish", "récif"]
    assert predictor.metadata.class_ids == ids
    assert best.scores.tolist() == pytest.approx(scores, abs=1e-3)
    assert best.pred_masks.sum((1, 2)).tolist() == pytest.approx(areas, abs=3)


def test_zeroed_weights_fail_checksum(model_file):
    data = model_file.read_bytes()
    model_file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match="does not match its checksum"):
        load_model(model_file)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("architecture.roi_heads.num_classes", 8, "names 7 classes, but predicts 8"),
        ("architecture.backbone.bottom_up.depth", 10**6, "depth is 1000000, and the limit"),
        ("architecture.backbone.out_channels", 900_000, "tensors are of the wrong shape"),
        ("architecture.roi_heads.mask_pooler.output_size", 9999, "output_size is 9999"),
        ("architecture.roi_heads.mask_in_features", ["p9"] * 4, r"names \['p9'\]"),
        ("architecture.proposal_generator.nms_thresh", "high", "cannot be built"),
        ("preprocessing.min_size", 10**6, "min_size must be .*1000000"),
        ("preprocessing.min_size", "384", "min_size must be .*'384'"),
        ("preprocessing.mirror", True, r"unknown keys \['mirror'\]"),
        ("author", "", r"unknown keys \['author'\]"),
        ("class_ids", [1], "1 ids for 7 classes"),
        ("count_thresholds", [0.5], r"count_thresholds is \[0\.5\]"),
    ],
)
def test_invalid_header_raises(model_file, key, value, message):
    *parents, leaf = key.split(".")
    rewrite_header(
        model_file, lambda header: reduce(dict.get, parents, header).update({leaf: value})
    )
    with pytest.raises(InputError, match=f"{model_file.name} .*{message}"):
        load_model(model_file)


def test_explicit_min_size_removes_max_size(model_file):
    request = Predictor(model_file, min_size=1080).mapper.prepare(
        np.zeros((1080, 1920, 3), np.uint8)
    )
    assert request["image"].shape == (3, 1080, 1920)
