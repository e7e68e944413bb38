"""The built-in data sets, and the strict readers that load them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image
from pycocotools import mask as rle

from helpers.label_writers import write_json
from undersea import InputError
from undersea.data import class_names, load_dataset
from undersea.geometry import to_rle
from undersea.labels.class_names import match_classes
from undersea.labels.formats.coco import read_coco
from undersea.labels.label_maps import read_label_map
from undersea.labels.records import make_box_annotation

LAYOUTS = {
    "uiis_train": ("UIIS/UDW/annotations/train.json", "UIIS/UDW/train"),
    "uiis_val": ("UDW/annotations/val.json", "UDW/val"),
    "usis10k_test": (
        "USIS10K/multi_class_annotations/multi_class_test_annotations.json",
        "USIS10K/test",
    ),
    "usis10k_foreground_val": (
        "USIS10K/foreground_annotations/foreground_val_annotations.json",
        "USIS10K/val",
    ),
    "uiis10k_test": ("UIIS10K/annotations/multiclass_test.json", "UIIS10K/img"),
}


def make_coco(**annotation):
    square = {"image_id": 0, "category_id": 0, "segmentation": [[1, 1, 5, 1, 5, 5, 1, 5]]}
    return {
        "images": [{"id": 0, "file_name": "a.jpg", "height": 8, "width": 10}],
        "categories": [{"id": 9, "name": "récif"}, {"id": 0, "name": "fish"}],
        "annotations": [square | annotation],
    }


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["undersea, detectron2.data", "detectron2.data, undersea"])
def test_import_registers_datasets_without_reading_files(imports, tmp_path):
    code = f"import {imports}; print(*detectron2.data.DatasetCatalog)"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert {*LAYOUTS, "suim_train", "suim_test"} <= set(result.stdout.split()), result.stderr


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layout_loads(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=f"{tmp_path}.*huggingface.co/datasets"):
        DatasetCatalog.get(name)

    labels, images = (tmp_path / relative_path for relative_path in LAYOUTS[name])
    labels.parent.mkdir(parents=True)
    labels.write_text(json.dumps(make_coco(), ensure_ascii=False), "utf-8-sig")
    with pytest.raises(FileNotFoundError, match=r"a\.jpg"):
        load_dataset(name)

    images.mkdir()
    (images / "a.jpg").touch()
    (instance,) = load_dataset(name)[0]["annotations"]
    assert class_names(name) == ["récif", "fish"]
    assert MetadataCatalog.get(name).thing_dataset_id_to_contiguous_id == {9: 0, 0: 1}
    assert (instance["category_id"], instance["bbox"], instance["area"]) == (1, [1, 1, 4, 4], 16)


@pytest.mark.parametrize("seed", range(5))
def test_read_coco_accepts_compressed_and_uncompressed_rle(seed, tmp_path):
    mask = np.asfortranarray(np.random.default_rng(seed).random((8, 10)) < 0.5, np.uint8)
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    for counts in (
        np.diff(edges, prepend=0, append=80).tolist(),
        rle.encode(mask)["counts"].decode(),
    ):
        path = tmp_path / "labels.json"
        path.write_text(json.dumps(make_coco(segmentation={"size": [8, 10], "counts": counts})))
        (instance,) = read_coco(path, tmp_path).records[0]["annotations"]
        assert (rle.decode(to_rle(instance["segmentation"], 8, 10)) == mask).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "cannot be read"),
        ("[]", "cannot be read"),
        ('{"images": []}', "lacks 'categories'"),
        (json.dumps(make_coco(category_id=4)), "unlisted category_id 4"),
        (json.dumps(make_coco(segmentation=[[1, 1, 5, 1, None, 5]])), r"a\.jpg has the coordinate"),
        (json.dumps(make_coco(bbox=[1, 1, 1e9, 4])), r"a\.jpg has the coordinate"),
        (json.dumps(make_coco() | {"categories": [{"id": 0, "name": None}]}), "no name"),
        (json.dumps(make_coco(image_id=4)), "unlisted image_id 4"),
        (json.dumps(make_coco(segmentation=[])), "has no masks"),
        (json.dumps(make_coco(segmentation={"size": [2, 2], "counts": [4]})), r"size \[2, 2\]"),
        (json.dumps(make_coco() | {"images": make_coco()["images"] * 2}), "2 images have the id 0"),
    ],
)
def test_read_coco_error_names_file_and_cause(content, cause, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(InputError, match=rf"bad\.json.*{cause}"):
        read_coco(tmp_path / "bad.json", tmp_path)


def test_read_coco_skips_maskless_annotation_with_warning(tmp_path):
    content = make_coco()
    content["annotations"] += make_coco(id=7, segmentation=[[1, 1, 5, 5]])["annotations"]
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match=r"a\.json: 1 annotations have no mask.*\[7\]"):
        assert len(read_coco(tmp_path / "a.json", tmp_path).records[0]["annotations"]) == 1


def test_box_dataset_keeps_boxes_unclipped(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    write_json(tmp_path / "Kelp/train.json", make_coco(bbox=[-2, 1, 20, 0.5]))
    (record,) = DatasetCatalog.get("kelp_train")
    assert record["file_name"] == str(tmp_path / "Kelp/train/a.jpg")
    assert record["annotations"] == [make_box_annotation(1, [-2, 1, 20, 0.5])]
    assert class_names("kelp_train") == ["récif", "fish"]


def test_aquarium_reads_yolo_boxes_and_rejects_invalid_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for name in ("images", "labels"):
        (tmp_path / "Aquarium/valid" / name).mkdir(parents=True)
    (tmp_path / "Aquarium/data.yaml").write_text("names: [fish, shark]")
    Image.new("RGB", (40, 20)).save(tmp_path / "Aquarium/valid/images/a.jpg")
    (label_file := tmp_path / "Aquarium/valid/labels/a.txt").write_text("1 0 .5 .5 .25")
    assert load_dataset("aquarium_val")[0]["annotations"] == [
        make_box_annotation(1, [-10, 7.5, 20, 5])
    ]
    assert class_names("aquarium_val") == ["fish", "shark"]

    label_file.write_text("2 0 .5 .5 .25")
    with pytest.raises(InputError, match=r"a\.txt line 1 has the class 2"):
        load_dataset("aquarium_val")


def test_match_classes_prefers_exact_names():
    target_names = ["Fish", "wrecks-ruins", "fish", "crab"]
    assert match_classes(["wrecks/ruins", "fish", "eel"], target_names) == [1, 2, None]


def test_real_uiis_has_expected_class_counts(real_datasets):
    labels = [
        item["category_id"] for image in load_dataset("uiis_val") for item in image["annotations"]
    ]
    assert np.bincount(labels).tolist() == [487, 412, 56, 19, 27, 8, 44]
    assert class_names("uiis_val")[3] == "wrecks/ruins"


@pytest.mark.parametrize(
    ("name", "images_with_class"),
    [("suim_train", [68, 21, 11, 14, 5, 54, 51, 30]), ("suim_test", [19, 12, 5, 9, 2, 18, 13, 15])],
)
def test_real_suim_has_expected_class_counts(real_datasets, name, images_with_class):
    present = [np.unique(read_label_map(record)) for record in load_dataset(name)]
    assert np.bincount(np.concatenate(present)).tolist() == images_with_class


def test_tall_suim_mask_keeps_top_rows(real_datasets):
    (record,) = (
        record for record in load_dataset("suim_train") if record["image_id"] == "f_r_1058_"
    )
    (mask_path,) = real_datasets.glob("SUIM/train_val/masks/f_r_1058_.*")
    red, green, blue = (np.array(Image.open(mask_path).convert("RGB")) > 127).T
    assert red.shape[1] == record["height"] + 55
    assert (read_label_map(record) == (4 * red + 2 * green + blue).T[:-55]).all()


def test_metadata_is_available_before_loading(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for name in ("uiis_val", "kelp_train"):
        monkeypatch.delitem(vars(MetadataCatalog.get(name)), "thing_classes", raising=False)
    assert MetadataCatalog.get("uiis_val").thing_classes[3] == "wrecks/ruins"  # without the data
    assert MetadataCatalog.get("kelp_train").get("thing_classes") is None

    write_json(tmp_path / "UIIS/annotations/val.json", make_coco())  # the layout without UDW
    assert MetadataCatalog.get("uiis_val").thing_classes == ["récif", "fish"]
    assert MetadataCatalog.get("uiis_val").image_root == str(tmp_path / "UIIS/val")
