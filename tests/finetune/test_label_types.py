"""Fine-tuning on boxes, points, masks and polygons, and the exclusion of training images."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from omegaconf import OmegaConf
from pycocotools import mask as rle

from helpers import label_writers
from helpers.benthic_scenes import save_quadrats, write_random_points
from helpers.label_writers import (
    NAMES,
    edit_json,
    make_scenes,
    write_labelme,
    write_masks,
    write_points,
    write_voc,
)
from undersea import Predictor
from undersea.checkpoint import read_weights
from undersea.data import Resize, SceneMapper, SemanticMapper
from undersea.data.mappers import read_record_image
from undersea.data.scenes.scene import EraseUnlabelled
from undersea.engine import SemanticEvaluator
from undersea.finetune.config_builder import register_split
from undersea.finetune.initial_model import load_initial_model
from undersea.finetune.pseudo_masks import add_pseudo_masks
from undersea.finetune.resized_image_cache import cache_resized_images
from undersea.finetune.run_settings import compute_crop_fraction, resolve_settings
from undersea.inference import ModelOptions, load_detector
from undersea.labels import LabelledData, convert_to_semantic, read_labels
from undersea.labels.label_maps import read_label_map
from undersea.media.duplicates import decode_hashes


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.slow
def test_train_on_boxes_gives_model_with_masks_and_no_cover(run_cli, joint_weights, tmp_path):
    write_voc(tmp_path / "data/train", tmp_path / "data/train", make_scenes(0, 8))
    write_voc(tmp_path / "data/val", tmp_path / "data/val", make_scenes(1, 4))
    run_cli("check", "data")
    run_cli(
        "train", "data", "--from", joint_weights, "--epochs", 30, "--rate", 4e-3, "--output", "a"
    )
    scores, info = read_json("a/scores.json"), read_weights("a/model.safetensors").info
    assert "segm" not in scores
    assert scores["bbox"]["AP50"] > 30
    assert len(info.count_thresholds) == len(info.maxn_thresholds) == 3
    run_cli("evaluate", "data", "--weights", "a/model.safetensors", "--output", "b")
    assert read_json("b/scores.json") == scores

    run_cli("predict", "data/val", "--weights", "a/model.safetensors", "--threshold", 0.3)
    assert all(
        annotation["segmentation"]
        for annotation in read_json("survey/annotations.json")["annotations"] or [{}]
    )
    # The starting model's cover came from its class map, so the area of masks must not replace it.
    header = Path("survey/counts.csv").read_text("utf-8").partition("\n")[0]
    assert ("count_fish" in header, "cover_" in header) == (True, False)
    assert not Path("survey/cover.csv").exists()
    report = Path("survey/report.html").read_text("utf-8")
    assert ("Percent cover" in report, "Cover is" in report) == (False, False)


@pytest.mark.slow
def test_mask_ap_ignores_box_only_annotations(run_cli, joint_weights, data_directory):
    def remove_fish_masks(coco):
        fish_id = next(
            category["id"] for category in coco["categories"] if category["name"] == "fish"
        )
        for annotation in coco["annotations"]:
            if annotation["category_id"] == fish_id:
                annotation.update(segmentation=[], bbox=[3, 4, 20, 30])

    for split in ("train", "val"):
        edit_json(data_directory / f"{split}.json", remove_fish_masks)
    run_cli("train", data_directory, "--from", joint_weights, "--epochs", 1, "--output", "a")
    scores = read_json("a/scores.json")
    assert scores["segm"]["AP-fish"] is None
    assert None not in (scores["bbox"]["AP-fish"], scores["segm"]["AP-récif"])


@pytest.mark.slow
def test_train_keeps_initial_model_if_it_scores_best(run_cli, joint_weights, data_directory):
    run_cli(
        "train",
        data_directory,
        "--from",
        joint_weights,
        "--epochs",
        12,
        "--rate",
        4e-3,
        "--output",
        "a",
    )
    options = "--epochs", 1, "--rate", 0.3, "--output", "b"
    run_cli("train", data_directory, "--from", "a/model.safetensors", *options)
    assert read_json("b/scores.json")["bbox"]["AP"] == read_json("a/scores.json")["bbox"]["AP"] > 0


@pytest.mark.parametrize("label_type", ["masks", "points", "outlines"])
@pytest.mark.slow
def test_semantic_model_trains_evaluates_and_predicts(
    label_type, run_cli, joint_weights, tmp_path, capsys
):
    scenes, names, options = make_scenes(0, 10), ["water", "=1+1", "${a_$", "fish"], []
    if label_type == "masks":
        write_masks(tmp_path / "reef/images", tmp_path / "reef/masks", scenes)
        (tmp_path / "reef/classes.txt").write_text("\n".join([*names, "coral"]))
    elif label_type == "points":
        write_points(tmp_path / "reef/points.csv", scenes, 100, names)
    else:
        write_labelme(tmp_path / "reef", scenes)
        options = ["--task", "semantic"]
    options += ["--epochs", 40, "--batch-size", 2, "--rate", 0.01, "--output", "a"]
    run_cli("train", "reef", "--from", joint_weights, *options)
    scores = read_json("a/scores.json")["sem_seg"]
    assert scores["mIoU"] > 40  # water alone scores 27
    assert ("and so not scored: " in capsys.readouterr().out) or label_type != "masks"
    assert Predictor("a/model.safetensors")(scenes[0].image)["sem_seg"].shape[1:] == (48, 64)

    run_cli("evaluate", "reef", "--weights", "a/model.safetensors", "--output", "b")
    assert read_json("b/scores.json")["sem_seg"] == scores
    run_cli("train", "reef", "--output", "a", "--resume")
    run_cli("predict", "reef", "--weights", "a/model.safetensors")
    assert Path("survey/cover.csv").read_text("utf-8").count("\n") > 4


def test_semantic_evaluator_scores_accuracy_and_cover_at_points(tmp_path):
    make_scenes(0)[0].save(tmp_path)
    points = [(2, "coral"), (9, "coral"), (40, "coral"), (50, "sand"), (60, "sand")]
    rows = (f"épave 0.png,5,{column},{name}" for column, name in points)
    (tmp_path / "a.csv").write_text("\n".join(["Name,Row,Column,Label", *rows]), "utf-8")
    data = read_labels(tmp_path)
    evaluator = SemanticEvaluator(register_split(data, "train"))
    logits = torch.eye(2)[:, None]  # coral on the left, sand on the right
    evaluator.process(data.splits["train"], [{"sem_seg": logits}])
    scores = evaluator.evaluate()["sem_seg"]
    assert (scores["pACC"], scores["cover_error"]) == pytest.approx((80, 20))


def test_pseudo_mask_lies_in_its_box_and_keeps_the_box(joint_weights, tmp_path, monkeypatch):
    def predict_left_part(_, boxes, *__):
        return torch.tensor([9.0, 9, 9, -9]).expand(len(boxes), 1, 4, 4)

    monkeypatch.setattr("watermask.WaterMaskHead._predict_masks", predict_left_part)
    write_voc(tmp_path, tmp_path, make_scenes(0)[1:2])
    data = read_labels(tmp_path)
    initial_model, settings = (
        load_initial_model(str(joint_weights), None, data),
        SimpleNamespace(short_side=64, config=None),
    )
    (record,) = add_pseudo_masks(data.splits["train"], initial_model, settings, "cpu", "float32")
    (annotation,), (x, y, width, height) = record["annotations"], record["annotations"][0]["bbox"]
    assert rle.toBbox(annotation["segmentation"]) == pytest.approx(
        [x, y, 0.75 * width, height], abs=1
    )
    box = SceneMapper([record], 1, (48, 64), (48, 48))(record)["instances"].gt_boxes.tensor[0]
    assert box[2] - box[0] >= width


def test_instance_model_rejects_point_labels(run_cli, initial_weights, tmp_path):
    write_points(tmp_path / "reef/points.csv", make_scenes(0), 5)
    for command, option in (("train", "--from"), ("evaluate", "--weights")):
        with pytest.raises(SystemExit, match=r"predicts instances, but .* labels points"):
            run_cli(command, "reef", option, initial_weights)


@pytest.mark.slow
def test_validation_excludes_training_images_and_their_copies(
    run_cli, joint_weights, tmp_path, capsys
):
    def run_training(weights, output, seed):
        run_cli(
            "train", "data", "--from", weights, "--epochs", 1, "--seed", seed, "--output", output
        )
        shutil.copy(
            f"{output}/model.safetensors", f"{output}.safetensors"
        )  # without its run directory
        return set(read_json(f"{output}/undersea.json")["validation"])

    scenes = make_scenes(0, 14)
    write_labelme(tmp_path / "data", scenes[:10])
    training_names = {f"{scene.name}.png" for scene in scenes[:10]} - run_training(
        joint_weights, "a", 0
    )
    write_labelme(tmp_path / "data", scenes[10:])
    assert run_training("a.safetensors", "b", 1).isdisjoint(training_names)
    run_cli("evaluate", "data", "--weights", "a.safetensors")
    assert "On the 6 images" in capsys.readouterr().out
    for path in Path("data").glob("*.png"):
        encoded = cv2.imencode(".jpg", cv2.imdecode(np.fromfile(path, np.uint8), 1))[1]
        cv2.imencode(".png", cv2.imdecode(encoded, 1))[1].tofile(path)
    run_cli("evaluate", "data", "--weights", "a.safetensors")
    assert "On the 6 images" in capsys.readouterr().out

    shutil.rmtree("data")
    write_labelme(tmp_path / "data/val", scenes[:12])
    write_labelme(tmp_path / "data/train", scenes[12:])
    assert run_training("a.safetensors", "c", 0) == {
        f"val/{scene.name}.png"
        for scene in scenes[:12]
        if f"{scene.name}.png" not in training_names
    }


def test_ignored_object_is_not_trained_as_background(tmp_path):
    scene = make_scenes(0)[2]
    write_labelme(tmp_path, [scene])
    edit_json(tmp_path / "épave 2.json", lambda content: content["shapes"][1].update(label=""))
    (record,) = read_labels(tmp_path).splits["train"]
    ignored_mask = label_writers.make_label_map(scene._replace(objects=scene.objects[1:])) > 0
    for effects in ([], [EraseUnlabelled()]):
        sample = SceneMapper([record], 1, (48, 64), (48, 48), effects=effects)(record)
        bright = sample["image"].amax(0) > 200
        background = bright & ~sample["unlabelled"][0] & ~sample["instances"].gt_masks.tensor[0]
        assert background.sum() < 0.2 * ignored_mask.sum()
        assert (bright.sum() > 1.5 * ignored_mask.sum()) != bool(effects)


@pytest.mark.parametrize("corner", [(0, 0), (152, 0), (0, 112), (152, 112), (70, 50)])
def test_object_centred_crop_contains_object_at_image_edge(corner, tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.png"), np.zeros((120, 160, 3), np.uint8))
    fish = {"bbox": [*corner, 8, 8], "bbox_mode": 1, "category_id": 0, "iscrowd": False}
    record = {"file_name": path, "height": 120, "width": 160, "annotations": [fish]}
    object_mapper, random_mapper = (
        SceneMapper([record], 1, (48, 64), (100, 150), object_probability=probability)
        for probability in (1, 0)
    )
    assert all(len(object_mapper(record)["instances"]) for _ in range(30))
    assert not all(len(random_mapper(record)["instances"]) for _ in range(30))


def make_boxes(label, length, count=1):
    return [{"category_id": label, "bbox": [0, 0, length, 5]}] * count


@pytest.mark.parametrize(("diver_count", "expected"), [(0, 0.5), (1, 0.5), (5, 0.8)])
def test_crop_fraction_follows_largest_class(diver_count, expected):
    record = {
        "height": 720,
        "width": 1280,
        "annotations": make_boxes(0, 60, 99) + make_boxes(1, 600, diver_count),
    }
    assert compute_crop_fraction(LabelledData(Path(), "", splits={"train": [record]})) == expected


@pytest.mark.parametrize(
    ("side", "length", "size"),
    [(200, 100, 224), (200, 10, 384), (2000, 500, 384), (200, 30, 320), (2000, 50, 384)],
)
def test_default_size_grows_for_small_objects(side, length, size):
    cfg = OmegaConf.create({"dataloader": {"test": {"mapper": {"min_size": 384}}}})
    initial_model = SimpleNamespace(cfg=cfg, is_semantic=False, trains_pretrained_backbone=False)
    record = {"height": side, "width": 2 * side, "annotations": make_boxes(0, length)}
    data = LabelledData(Path(), "", splits={"train": [record]})
    assert resolve_settings(data, initial_model, torch.device("cpu"), {}, False).short_side == size


@pytest.mark.parametrize("label_type", ["outlines", "painted", "points"])
def test_resized_image_keeps_labels_aligned(label_type, tmp_path):
    if label_type == "points":
        write_points(tmp_path / "data/a.csv", make_scenes(0), 300, ["0", "1", "2", "3"])
    else:
        label_writers.write_coco(tmp_path / "data/a.json", tmp_path / "data", make_scenes(0))
    data = read_labels(tmp_path / "data")
    if label_type == "painted":
        convert_to_semantic(data)
    with cache_resized_images(data.splits["train"][1:], 24, tmp_path) as records:
        for record in records:
            image, labels = read_record_image(record), record | {"background": len(NAMES)}
            labels = (
                (read_label_map(labels) + 1) % 4
                if label_type == "outlines"
                else read_label_map(record)
            )
            expected = np.where(image.max(2) > 128, image.argmax(2) + 1, 0)
            assert image.shape == (24, 32, 3)
            assert (expected == labels)[labels != 255].mean() > 0.9
            assert cv2.countNonZero(labels * (labels != 255)) > 10
    assert not (tmp_path / ".copies").exists()


def test_points_stay_aligned_after_augmentation(tmp_path):
    write_points(tmp_path / "a.csv", make_scenes(0), 200, ["0", "1", "2", "3"])
    record = read_labels(tmp_path).splits["train"][3]
    augmentations = [
        Resize(192, 999, [0.9, 1.1]),
        T.RandomCrop("absolute", (160, 200)),
        T.RandomFlip(),
    ]
    for _ in range(4):
        sample = SemanticMapper(augmentations)(record)
        brightest, channels = sample["image"].flip(0).max(0)
        expected, labels = torch.where(brightest > 128, channels + 1, 0), sample["sem_seg"]
        assert (expected == labels)[(labels > 0) & (labels < 255)].float().mean() > 0.85


@pytest.mark.slow
def test_point_model_stores_area_scale_and_images(run_cli, joint_weights, tmp_path):
    labels = save_quadrats(tmp_path / "reef", range(4))
    write_random_points(tmp_path / "reef/points.csv", labels, 100, margin=8)
    run_cli("train", "reef", "--from", joint_weights, "--epochs", 1, "--output", "run")
    info = load_detector(ModelOptions("run/model.safetensors")).info
    assert info.annotation_area == pytest.approx([10, 10, 90, 90], abs=1)
    assert (info.source_short_side, len(decode_hashes(info.point_image_hashes))) == (80, 3)
