"""The model that ships, and files of format 3 that borrow their ViT from the hub."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from detectron2.config import instantiate

from helpers import tiny_configs
from helpers.synthetic_media import zero_out
from undersea import InputError, Predictor, load_config, predict
from undersea.checkpoint import describe_config, load_model
from undersea.checkpoint.header import encode_header
from undersea.cli import main
from undersea.fileio.checksums import compute_file_sha256
from undersea.geometry import compute_box_ious
from undersea.inference import ModelOptions, load_detector
from undersea.inference.backends.openvino_backend import OnnxDetector
from undersea.inference.backends.torch_backend import TorchDetector
from undersea.media.images import read_image
from undersea.model_zoo.bundled import GRAPH_FILE, WEIGHTS_FILE
from undersea.modeling.comparison import find_difference

CLASSES = list(load_config("uiis/watermask_r50_1x").dataloader.class_names)


@pytest.fixture(scope="module")
def predictor():
    return Predictor()


def write_file_with_external_vit(model, path, hub_path, name="timm/vit"):
    """Write a file of format 3 that borrows its whole ViT but for the class token."""
    prefix = "backbone.vit."
    keys = sorted(model.backbone.vit.state_dict().keys() - {"cls_token"})
    tensors = {x: y for x, y in model.state_dict().items() if x.removeprefix(prefix) not in keys}
    entry = {
        "name": name,
        "revision": "0" * 40,
        "sha256": compute_file_sha256(hub_path),
        "prefix": prefix,
    }
    header = {
        "undersea": encode_header(
            describe_config(load_config(*tiny_configs.SLIM), CLASSES), tensors
        ),
        "undersea.borrowed": json.dumps(entry | {"keys": keys}),
    }
    safetensors.torch.save_file(tensors, path, header)


@pytest.fixture
def external_vit(tmp_path, monkeypatch):
    """A tiny model, its file without the ViT, and the ViT's file on a stand-in for the hub."""
    hub, path = tmp_path / "hub.safetensors", tmp_path / "model.safetensors"
    model = instantiate(load_config(*tiny_configs.SLIM).model)
    safetensors.torch.save_file(model.backbone.vit.state_dict(), hub)
    monkeypatch.setattr("undersea.checkpoint.migration.download_weights", lambda *_: hub)
    model.backbone.vit.cls_token += 1  # no longer the hub's
    write_file_with_external_vit(model, path, hub)
    return model, path, hub


def test_bundled_model_size_and_classes(predictor):
    _, description = load_model()
    assert WEIGHTS_FILE.stat().st_size + GRAPH_FILE.stat().st_size <= 35e6
    assert description.architecture["backbone"]["vit"]["frozen"]
    assert predictor.metadata.thing_classes == CLASSES


@pytest.mark.slow
def test_bundled_model_detects_fish_in_video(predictor, shared, tmp_path):
    predict(shared / "data/video/fish.mp4", tmp_path, fps=0.2, classes=["fish"], progress=False)
    actual = json.loads((tmp_path / "annotations.json").read_bytes())
    assert {x["image_id"] for x in actual["annotations"]} == {1, 2, 3, 4, 5}


@pytest.mark.slow
def test_bundled_graph_matches_torch(predictor, shared):
    choice = ModelOptions(device="cpu", precision="float32")
    exported, original = load_detector(choice), TorchDetector(choice)
    assert isinstance(exported, OnnxDetector)
    assert exported.info == original.info
    photo = read_image(shared / "data/UIIS/UDW/val/XL_2411.jpg")
    for image in (photo, np.ascontiguousarray(photo[:, 100:430])):
        expected = original(image, 0.25)
        assert len(expected.scores) > 5
        assert find_difference(exported(image, 0.2)._asdict(), expected._asdict(), 0.01) is None


@pytest.mark.slow
def test_default_precision_matches_float32_and_corrupt_cache_is_rebuilt(
    predictor, shared, tmp_path, monkeypatch
):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    photo = read_image(shared / "data/UIIS/UDW/val/XL_2411.jpg")
    actual = load_detector(ModelOptions(device="cpu"))(photo, 0.1)
    expected = TorchDetector(ModelOptions(device="cpu", precision="float32"))(photo, 0.4)
    ious = compute_box_ious(expected.boxes, actual.boxes)
    assert np.median(ious.max(1)) > 0.93
    assert np.median(np.abs(actual.scores[ious.argmax(1)] - expected.scores)) < 0.04
    assert np.mean(actual.class_logits.argmax(0) == expected.class_logits.argmax(0)) > 0.97

    (cached,) = tmp_path.iterdir()
    zero_out(cached, 0.3, 0.31)
    assert load_detector(ModelOptions(device="cpu"))(photo, 0.1).scores == pytest.approx(
        actual.scores
    )


@pytest.mark.slow
def test_bundled_model_ap_on_real_images(predictor, real_datasets, tmp_path):
    coco = json.loads((real_datasets / "UIIS/UDW/annotations/val.json").read_bytes())
    coco["images"] = coco["images"][::10]
    image_ids = {x["id"] for x in coco["images"]}
    coco["annotations"] = [x for x in coco["annotations"] if x["image_id"] in image_ids]
    (tmp_path / "val.json").write_text(json.dumps(coco))
    (tmp_path / "val").symlink_to(real_datasets / "UIIS/UDW/val")
    main(["evaluate", str(tmp_path / "val.json"), "--output", str(tmp_path / "out")])
    scores = json.loads((tmp_path / "out/scores.json").read_bytes())["segm"]
    assert scores["AP50-fish"] == pytest.approx(71.4, abs=4)  # the precision differs between CPUs
    assert scores["AP50-reefs"] == pytest.approx(54.4, abs=4)


def test_convert_embeds_external_tensors(external_vit, tmp_path):
    model, path, hub = external_vit
    stored = safetensors.torch.load_file(path)
    assert [key for key in stored if ".vit." in key] == ["backbone.vit.cls_token"]
    main(["convert", str(path), str(tmp_path / "whole.safetensors")])
    hub.unlink()
    whole = load_model(tmp_path / "whole.safetensors")[0]
    torch.testing.assert_close(whole.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_external_tensors_with_wrong_checksum_raise(external_vit):
    _, path, hub = external_vit
    hub.write_bytes(hub.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match="is not the timm/vit that this model was trained on"):
        load_model(path)


def test_external_tensors_outside_timm_raise(external_vit):
    model, path, hub = external_vit
    write_file_with_external_vit(model, path, hub, "someone/vit")
    with pytest.raises(InputError, match="not one of timm's models"):
        load_model(path)
