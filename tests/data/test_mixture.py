"""Training on several sources, each of which labels only some classes."""

import json

import cv2
import numpy as np
import pytest
import torch

from helpers import tiny_configs
from helpers.synthetic_media import save_image
from undersea import load_config
from undersea.checkpoint import read_weights
from undersea.data import (
    DrawEquipment,
    DrawInvertebrates,
    PasteSchool,
    SceneMapper,
    Source,
    load_dataset,
    register_mixture,
)
from undersea.data.catalog import register_records
from undersea.data.scenes.scene import Scene
from undersea.engine import train
from undersea.labels.records import convert_instance, make_box_annotation, make_image_record

CLASSES = ["fish", "reefs", "human divers"]


def make_texture(seed):
    noise = np.random.default_rng(seed).integers(100, size=(12, 16, 3), dtype=np.uint8)
    return cv2.resize(noise, (160, 120))


@pytest.fixture
def mixture(tmp_path):
    """One image of each kind of label, with its fish in white, and a copy of a held-out image."""
    records = []
    for index in range(5):
        image = make_texture(min(index, 3))
        image[40:64, 50:110] = 255 if index < 3 else image[40:64, 50:110]
        records.append(
            make_image_record(save_image(tmp_path / f"{index}.png", image), index, 120, 160)
        )
    masks, boxes, pixels, copy, held_out = records
    polygon = {"segmentation": [[50, 40, 110, 40, 110, 64, 50, 64]]}
    masks["annotations"] = [convert_instance(0, polygon, masks)]
    object_boxes = [[0, 0, 9, 9], [50, 40, 60, 24], [0, 90, 30, 30]]
    boxes["annotations"] = [
        make_box_annotation(label, box) for label, box in enumerate(object_boxes)
    ]
    labels = np.zeros((120, 160), np.uint8)
    labels[40:64, 50:110] = labels[90:, :4] = labels[90:94, :40] = 1  # and a bent line of fish
    pixels["sem_seg_file_name"] = str(save_image(tmp_path / "labels.png", labels))
    del pixels["annotations"]
    for name, subset, classes in (
        ("masks", [masks, copy], ["fish", "reefs"]),
        ("boxes", [boxes], ["jellyfish", "shark", "penguin"]),
        ("pixels", [pixels], ["BW", "FV"]),
        ("held_out", [held_out], ["fish"]),
    ):
        register_records(name, subset.copy, validation=False, thing_classes=classes)
    sources = [
        Source("masks"),
        Source("boxes", class_mapping={"shark": "fish"}, ambiguous_classes={"penguin": "fish"}),
        Source(
            "pixels", class_mapping={"BW": "water", "FV": "fish"}, min_solidities={"fish": 0.75}
        ),
    ]
    register_mixture("mixed", sources, CLASSES, ["water"], held_out=["held_out"])
    return load_dataset("mixed")


def test_mixture_maps_labels_and_excludes_near_duplicates(mixture):
    assert [record["image_id"] for record in mixture] == [0, 1, 2]
    assert [record["labelled"] for record in mixture] == [[0, 1], [0], [0]]
    objects = [
        [(item["category_id"], item["iscrowd"]) for item in record["annotations"]]
        for record in mixture
    ]
    assert objects == [[(0, 0)], [(0, 0), (0, 1)], [(0, 0), (0, 1)]]


@pytest.mark.parametrize("seed", range(12))
def test_scene_mapper_aligns_labels_in_crops_and_mosaics(mixture, seed):
    np.random.seed(seed)
    mapper = SceneMapper(mixture, 3, (96, 128), (100, 140), mosaic_probability=seed % 2)
    sample = mapper(mixture[seed % 3])
    white, instances = sample["image"].amin(0) > 177, sample["instances"]
    explained = sample["unlabelled"][0].clone()
    for index, (x1, y1, x2, y2) in enumerate(instances.gt_boxes.tensor.round().int().tolist()):
        assert white[y1:y2, x1:x2].float().mean() > 0.75
        explained[y1:y2, x1:x2] = True
        mask = instances.gt_masks.tensor[index]
        assert mask.any() == instances.gt_has_mask[index]
        assert (mask & ~white).sum() <= 0.15 * mask.sum()
    assert (white & ~explained).sum() <= 0.1 * white.sum()  # no fish is background
    assert sample["unlabelled"][2].all()  # no source labels divers
    if "sem_seg" in sample:
        assert (white & (sample["sem_seg"] == 3)).sum() <= 0.1 * white.sum()


@pytest.mark.parametrize("seed", range(8))
def test_paste_school_adds_visible_labelled_animals(mixture, seed):
    np.random.seed(seed)
    scene = Scene.create_empty(160, 224, 3)
    scene.image[...], scene.sem_seg[...] = 60, 3
    PasteSchool(mixture, label=0, probability=1, lengths=(14, 30))(scene)
    masks = scene.to_input()["instances"].gt_masks.tensor.numpy()
    changed = np.abs(scene.image.astype(int) - 60).max(2)
    assert all(changed[mask].mean() > 5 for mask in masks)
    assert (changed > changed.max() * 0.7)[~masks.any(0)].sum() <= 0.05 * masks.sum()
    assert masks.sum(0).max() <= 1
    assert ((scene.sem_seg == 0) == masks.any(0)).all()


def test_box_datasets_have_documented_sizes(real_datasets):
    datasets = {name: load_dataset(name) for name in ("deepfish_val", "aquarium_val")}
    assert [len(records) for records in datasets.values()] == [144, 127]
    assert sum(len(record["annotations"]) for record in datasets["deepfish_val"]) == 366


def test_training_saves_and_resumes_weight_average(mixture, tmp_path):
    def run_training(steps, resume=False):
        overrides = [f"train.max_iter={steps}", f"train.output_dir={tmp_path}/run"]
        overrides += ["dataloader.train.dataset.names=mixed", "dataloader.test.dataset.names=masks"]
        cfg = load_config(
            tiny_configs.JOINT[0], [*tiny_configs.JOINT[1], *overrides, "train.average_decay=0.1"]
        )
        cfg.dataloader.train.mapper.num_classes = 3
        cfg.model.cover_head.exclusive_classes = [2]
        train(cfg, resume, ["train.max_iter"])
        paths = tmp_path / "run/checkpoint.pth", tmp_path / "run/model.safetensors"
        return [read_weights(path).tensors["cover_head.scene.weight"] for path in paths]

    _, previous = run_training(2)
    latest, average = run_training(3, resume=True)
    assert not latest.equal(average)
    torch.testing.assert_close(average, 0.1 * previous + 0.9 * latest)
    assert "segm" in json.loads((tmp_path / "run/scores.json").read_bytes())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("effect", [DrawInvertebrates(0, 1, (8, 20)), DrawEquipment([0], 1)])
def test_distractors_are_negatives_without_cover_label(effect, seed):
    np.random.seed(seed)
    scene = Scene.create_empty(120, 160, 3)
    scene.image[...], scene.sem_seg[...] = make_texture(seed) + 100, 3
    original = scene.image.astype(int)
    for _ in range(2):  # a string may miss the scene
        effect(scene)
    difference = np.abs(scene.image - original).max(2)
    is_opaque = difference > 0.7 * difference.max()
    assert is_opaque.any()
    assert not scene.objects
    assert not scene.unlabelled[0, is_opaque].any()
    assert (scene.sem_seg[is_opaque] == 255).mean() > 0.9
    assert scene.unlabelled[0, difference == 0].mean() > 0.95
