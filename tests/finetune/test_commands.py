"""End-to-end tests of the check, train, evaluate and predict commands."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from detectron2.config import LazyConfig, instantiate
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from helpers import label_writers, tiny_configs
from helpers.label_writers import NAMES, edit_json, make_scenes, write_labelme
from undersea import Predictor, load_config
from undersea.checkpoint import read_weights
from undersea.checkpoint.key_mapping import PUBLISHED_RULES, translate_key
from undersea.geometry import to_rle

CLASSIFIER_KEY = "roi_heads.box_predictor.cls_score.weight"


def save_config(cfg):
    cfg.train.update(max_iter=9, eval_period=0)  # which would otherwise be computed from UIIS
    LazyConfig.save(cfg, "own.yaml")


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.slow
def test_train_evaluate_and_predict_agree_with_pycocotools(
    run_cli, data_directory, initial_weights
):
    # Add an EXIF rotation and a crowd to the empty image and the mixed mask formats.
    photo, exif = data_directory / "train/épave 1.png", Image.Exif()
    exif[0x0112] = 6
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).save(photo, exif=exif)
    edit_json(data_directory / "val.json", lambda coco: coco["annotations"][0].update(iscrowd=1))

    run_cli("check", data_directory)
    run_cli(
        "train",
        data_directory,
        "--from",
        initial_weights,
        "--epochs",
        25,
        "--rate",
        4e-3,
        "--size",
        64,
    )
    run_directory = Path("output/train")
    assert {"curves.png", "predictions.jpg", "confusion.png"} < {
        path.name for path in run_directory.iterdir()
    }
    lines = map(json.loads, (run_directory / "metrics.json").read_text().splitlines())
    best_ap = max(line["segm/AP"] for line in lines if "segm/AP" in line)
    assert read_json(run_directory / "scores.json")["segm"]["AP"] == pytest.approx(best_ap)
    assert read_json(run_directory / "scores.json")["segm"]["AP50"] > 20

    run_cli("evaluate", data_directory, "--weights", run_directory / "model.safetensors")
    scores = read_json("output/evaluate/scores.json")
    assert scores == read_json(run_directory / "scores.json")

    ground_truth = COCO(data_directory / "val.json")
    for annotation_id, annotation in enumerate(ground_truth.dataset["annotations"], 1):
        encoded_mask = to_rle(annotation["segmentation"], label_writers.HEIGHT, label_writers.WIDTH)
        annotation.update(
            id=annotation_id, area=rle.area(encoded_mask), iscrowd=annotation.get("iscrowd", 0)
        )
    ground_truth.dataset["info"] = {}
    ground_truth.createIndex()
    coco_eval = COCOeval(
        ground_truth, ground_truth.loadRes("output/evaluate/predictions.json"), "segm"
    )
    coco_eval.evaluate()
    coco_eval.accumulate()
    expected_aps = 100 * coco_eval.eval["precision"][..., 0, -1].mean((0, 1))
    assert [
        scores["segm"][f"AP-{name}"] for name in ("fish", "wrecks/ruins", "récif")
    ] == pytest.approx(expected_aps)

    run_cli(
        "predict",
        data_directory / "val",
        "--weights",
        run_directory / "model.safetensors",
        "--threshold",
        0.1,
    )
    categories = read_json("survey/annotations.json")["categories"]
    assert [(category["id"], category["name"]) for category in categories] == list(
        enumerate(NAMES, 1)
    )
    run_cli("check", "survey")  # a survey is read as labels of its photos, excluding overlays
    run_cli("check", "survey/annotations.json")


@pytest.mark.slow
def test_train_keeps_weights_of_classes_with_matching_names(
    run_cli, data_directory, initial_weights
):
    run_cli(
        "train",
        data_directory,
        "--from",
        initial_weights,
        "--epochs",
        1,
        "--rate",
        1e-12,
        "--output",
        "a",
    )
    before, after = (
        read_weights(initial_weights).tensors,
        read_weights("a/model.safetensors").tensors,
    )
    torch.testing.assert_close(after.pop(CLASSIFIER_KEY)[1:], before.pop(CLASSIFIER_KEY)[[2, 0, 3]])
    torch.testing.assert_close(after, before)


@pytest.mark.slow
def test_generated_validation_split_is_stored_and_reused(
    run_cli, initial_weights, tmp_path, capsys
):
    write_labelme(tmp_path / "data", make_scenes(0, 10))
    run_cli("train", "data", "--from", initial_weights, "--epochs", 1, "--output", "a")
    validation_names = read_json("a/undersea.json")["validation"]
    write_labelme(tmp_path / "other", make_scenes(1, 10))
    with pytest.raises(SystemExit, match="began on the images of"):
        run_cli("train", "other", "--output", "a", "--resume")
    (tmp_path / "data").rename(tmp_path / "moved")
    run_cli("evaluate", "moved", "--weights", "a/model.safetensors", "--output", "b")
    assert len(validation_names) == 2
    assert {detection["image_id"] for detection in read_json("b/predictions.json")} == set(
        validation_names
    )
    run_cli("evaluate", "moved", "--weights", initial_weights)
    assert "On the 10 images" in capsys.readouterr().out


@pytest.mark.parametrize(
    "model", [tiny_configs.CASCADE_VIT, tiny_configs.GFL], ids=["cascade", "gfl"]
)
@pytest.mark.slow
def test_train_accepts_config_and_then_its_model_file(run_cli, model, data_directory, tmp_path):
    save_config(load_config(*model))
    run_cli("train", data_directory, "--from", "own.yaml", "--epochs", 1, "--output", "a")
    write_labelme(tmp_path / "other", make_scenes(0, 5, ["fish", "crab"]))
    run_cli("train", "other", "--from", "a/model.safetensors", "--epochs", 1, "--output", "b")
    assert Predictor("b/model.safetensors").metadata.thing_classes == ["crab", "fish"]


@pytest.mark.slow
def test_resume_keeps_optimizer_of_run_from_scratch(run_cli, data_directory, monkeypatch):
    save_config(load_config(*tiny_configs.WATERMASK))
    with monkeypatch.context() as patch:
        patch.setattr("undersea.engine.signals.StopRequest.is_pending", lambda _: True)
        with pytest.raises(SystemExit):
            run_cli("train", data_directory, "--from", "own.yaml", "--epochs", 1)
    run_cli("train", data_directory, "--resume", "--rate", 1e-4)
    assert torch.load("output/train/checkpoint.pth")["trainer"]["iteration"] == 3
    assert read_json("output/train/undersea.json")["optimizer"] == "Muon"


@pytest.mark.slow
def test_train_accepts_published_checkpoint(run_cli, data_directory):
    cfg = load_config(*tiny_configs.WATERMASK)
    save_config(cfg)
    state = instantiate(cfg.model).state_dict()
    torch.save(
        {
            "state_dict": {
                translate_key(key, PUBLISHED_RULES): tensor for key, tensor in state.items()
            }
        },
        "a.pth",
    )
    run_cli(
        "train",
        data_directory,
        "--from",
        "a.pth",
        "--config",
        "own.yaml",
        "--epochs",
        1,
        "--rate",
        1e-12,
    )
    after = read_weights("output/train/model.safetensors").tensors[CLASSIFIER_KEY]
    torch.testing.assert_close(after[1:], state[CLASSIFIER_KEY][[3, 0, 7]])


@pytest.mark.parametrize(
    "argument", [{"x": "${oc.env:HOME}"}, {"_target_": "os.mkdir", "path": "ran"}]
)
def test_train_rejects_code_in_model_header(run_cli, argument, data_directory, initial_weights):
    with safetensors.safe_open(initial_weights, "pt") as file:
        header = json.loads(file.metadata()["undersea"])
    header["architecture"]["input_format"] = argument  # which building the model only stores
    tensors = safetensors.torch.load_file(initial_weights)
    safetensors.torch.save_file(tensors, "a.safetensors", {"undersea": json.dumps(header)})
    with pytest.raises(SystemExit, match=r"a\.safetensors has the argument .*, which is code"):
        run_cli("train", data_directory, "--from", "a.safetensors")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_train_refuses_to_overwrite_run(run_cli, data_directory, initial_weights):
    Path("a").mkdir()
    arguments = "train", data_directory, "--from", initial_weights, "--epochs", 1
    run_cli(*arguments, "--output", "a")
    model_bytes = Path("a/model.safetensors").read_bytes()
    for extra_arguments, message in (
        (["--output", "a"], "contains a previous run"),
        (["--output", "a", "--resume", "--epochs", 2], "began with epochs=1, .* epochs=2"),
        (["--output", data_directory], "is not empty"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_cli(*arguments, *extra_arguments)
    with pytest.raises(SystemExit, match="is not empty"):
        run_cli("evaluate", data_directory, "--weights", initial_weights, "--output", "a")
    run_cli("train", data_directory, "--output", "a", "--resume")
    assert Path("a/model.safetensors").read_bytes() == model_bytes
