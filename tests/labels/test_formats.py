"""Masks survive a round trip through each layout of each format."""

import base64
import re
import shutil
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from helpers import label_writers
from helpers.label_writers import (
    NAMES,
    edit_json,
    make_scenes,
    write_coco,
    write_labelme,
    write_masks,
    write_yolo,
)
from undersea import InputError
from undersea.geometry import to_rle
from undersea.labels import read_labels
from undersea.labels.file_index import parse_split
from undersea.labels.label_maps import read_label_map
from undersea.media.images import read_image

SPLITS = {"train": make_scenes(1), "val": make_scenes(2)}  # different images with equal names
YAML_NAMES = "names: [récif, wrecks/ruins, fish]\n"


def make_coco_writer(labels, images, prefix="", val="val"):
    def write_layout(root):
        for split, split_scenes in SPLITS.items():
            name = val if split == "val" else split
            paths = (root / pattern.format(name) for pattern in (labels, images))
            write_coco(*paths, split_scenes, prefix=prefix.format(name))

    return write_layout


def make_yolo_writer(images, labels, config_text, val="val"):
    def write_layout(root):
        for split, split_scenes in SPLITS.items():
            name = val if split == "val" else split
            write_yolo(root / images.format(name), root / labels.format(name), split_scenes)
            listing = (f"data/{images.format(name)}/{scene.name}.png\n" for scene in split_scenes)
            (root / f"{name}.txt").write_text("".join(listing), "utf-8")
        (root / "data.yaml").write_text(config_text, "utf-8")

    return write_layout


def make_labelme_writer(labels, images, prefix=""):
    def write_layout(root):
        for split, split_scenes in SPLITS.items():
            directories = root / labels.format(split), root / images.format(split)
            write_labelme(directories[0], split_scenes, directories[1], prefix)

    return write_layout


LAYOUTS = {
    "roboflow": make_coco_writer("{}/_annotations.coco.json", "{}", val="valid"),
    "cvat": make_coco_writer("annotations/instances_{}.json", "images/{}", val="Validation"),
    "trashcan": make_coco_writer("version/instances_{}_trashcan.json", "version/{}"),
    "uiis": make_coco_writer("UDW/annotations/{}.json", "UDW/{}"),
    "coco": make_coco_writer("annotations/instances_{}2017.json", "{}2017"),
    "coco with directories": make_coco_writer("{}.json", "img/{}", prefix="img\\{}\\"),
    "coco from windows": make_coco_writer(
        "{}.json", "{}/images", prefix="C:\\Users\\Zoë\\{}\\images\\"
    ),
    "yolo from roboflow": make_yolo_writer(
        "{}/images",
        "{}/labels",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{YAML_NAMES}",
        val="valid",
    ),
    "yolo from windows": make_yolo_writer(
        "images/{}",
        "labels/{}",
        "path: D:\\reef\ntrain: Images\\Train\nval: [images\\val]\ntest: images\\test\n"
        "names:\n  2: fish\n  0: récif\n  1: wrecks/ruins\n",
    ),
    "yolo with lists": make_yolo_writer(
        "images/{}", "labels/{}", f"path: .\ntrain: train.txt\nval: val.txt\n{YAML_NAMES}"
    ),
    "labelme": make_labelme_writer("{}", "{}"),
    "labelme apart": make_labelme_writer("{}/json", "{}/photos", prefix="..\\photos\\"),
    "labelme moved": make_labelme_writer("{}", "{}", prefix="E:\\dive\\"),
}


def simulate_windows(root):
    for path in root.rglob("*"):
        if path.suffix in (".json", ".txt", ".yaml"):
            text = f"\n{path.read_text('utf-8')}\n \n".replace("\n", " \r\n")
            path.write_bytes(text.encode("utf-8-sig"))
        elif path.suffix == ".png":
            path.rename(path.with_name(path.name.upper()))


def simulate_macos_zip(root):
    for path in list(root.rglob("*.png")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name)))
    shutil.copytree(root, root / "__MACOSX")


def assert_contains_scenes(data, splits):
    assert data.problems == []
    assert {split: len(records) for split, records in data.splits.items()} == dict.fromkeys(
        splits, 4
    )
    for split, split_scenes in splits.items():
        for scene, record in zip(split_scenes, data.splits[split], strict=True):
            assert (read_image(record["file_name"]) == scene.image).all()
            for (name, points), actual in zip(scene.objects, record["annotations"], strict=True):
                actual_rle = to_rle(actual["segmentation"], record["height"], record["width"])
                assert data.classes[actual["category_id"]] == name
                assert (
                    rle.decode(actual_rle) == rle.decode(label_writers.encode_polygon(points))
                ).all()


@pytest.mark.parametrize("transform", [str, simulate_windows, simulate_macos_zip])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_returns_written_scenes(layout, transform, tmp_path):
    root = tmp_path / "test [set]"  # the root's name does not select a split
    LAYOUTS[layout](root)
    transform(root)
    assert_contains_scenes(read_labels(root), SPLITS)


def test_single_annotation_file_resolves_images(tmp_path):
    LAYOUTS["uiis"](tmp_path)
    assert_contains_scenes(
        read_labels(tmp_path / "UDW/annotations/val.json"), {"val": SPLITS["val"]}
    )


def test_classes_match_by_name_and_keep_ids_per_split(tmp_path):
    write_coco(tmp_path / "train.json", tmp_path / "train", SPLITS["train"])
    ids = {"fish": 0, "eel": 1, "wrecks/ruins": 7, "récif": 3}
    val = write_coco(tmp_path / "val.json", tmp_path / "val", SPLITS["val"], ids)
    text = val.read_text("utf-8").replace("wrecks/ruins", "Wrecks-Ruins")
    val.write_text(text.replace("récif", "RE\u0301CIF"), "utf-8")
    data = read_labels(tmp_path)
    assert_contains_scenes(data, SPLITS)
    assert data.classes == [*NAMES, "eel"]
    assert (data.get_class_ids("train"), data.get_class_ids("val")) == ([0, 1, 2, 3], [3, 7, 0, 1])


def test_roboflow_project_category_is_not_class(tmp_path):
    def add_project(coco):
        for category in coco["categories"]:
            category["supercategory"] = "fish"
        coco["categories"].insert(0, {"id": 9, "name": "fish", "supercategory": "none"})

    edit_json(write_coco(tmp_path / "a.json", tmp_path, SPLITS["train"]), add_project)
    data = read_labels(tmp_path)
    assert (data.classes, data.get_class_ids("train")) == (NAMES, [0, 1, 2])


def test_coco_files_of_several_videos_are_merged(tmp_path):
    for task, split_scenes in zip("ab", SPLITS.values(), strict=True):
        labels = tmp_path / task / "annotations/instances_default.json"
        write_coco(labels, tmp_path / task / "images/default", split_scenes)
    records = read_labels(tmp_path).splits["train"]
    assert [record["image_id"] for record in records[3:5]] == [
        "a/images/default/épave 3.png",
        "b/images/default/épave 0.png",
    ]


def test_coco_file_resolves_directory_from_file_stem(tmp_path):
    for dive, split_scenes in zip(("dive1", "dive10"), SPLITS.values(), strict=True):
        write_coco(tmp_path / f"{dive}_labels.json", tmp_path / dive, split_scenes)
    (tmp_path / "metrics.json").write_text('{"loss": 1}\n{"loss": 0}')
    for record in read_labels(tmp_path).splits["train"]:
        assert record["labels_file"].name == f"{Path(record['file_name']).parent.name}_labels.json"


def test_splits_share_directory_but_not_images(tmp_path):
    split_scenes = make_scenes(0, 8)
    write_coco(tmp_path / "train.json", tmp_path / "train", split_scenes[:4])
    write_coco(tmp_path / "val.json", tmp_path / "train", split_scenes[4:])
    assert_contains_scenes(
        read_labels(tmp_path), {"train": split_scenes[:4], "val": split_scenes[4:]}
    )

    write_coco(tmp_path / "val.json", tmp_path / "val", SPLITS["val"])
    shutil.rmtree(tmp_path / "val")
    for source in (tmp_path, tmp_path / "val.json"):
        assert [(problem.split, problem.cause) for problem in read_labels(source).problems] == [
            ("val", "is missing")
        ] * 4


def test_coco_accepts_cvat_crowds_and_missing_sizes(tmp_path):
    def add_tool_fields(coco):
        coco["images"][0].update(width=None, height=None)
        coco["annotations"][1].update(iscrowd=1, attributes={"occluded": False})
        coco["annotations"][3].update(iscrowd=1)

    edit_json(write_coco(tmp_path / "a.json", tmp_path, SPLITS["train"]), add_tool_fields)
    data = read_labels(tmp_path)
    assert_contains_scenes(data, {"train": SPLITS["train"]})
    assert [len(data.get_labels(record)) for record in data.splits["train"]] == [0, 1, 2, 1]


def test_yolo_config_follows_existing_relative_path(tmp_path):
    for site, split_scenes in zip("ab", SPLITS.values(), strict=True):
        write_yolo(tmp_path / site / "images", tmp_path / site / "labels", split_scenes)
    make_scenes(3)[0].save(tmp_path / "a/unlabelled")
    config_text = f"Train: images\nValidation: ../b/images\ntest: unlabelled\n{YAML_NAMES}"
    (tmp_path / "a/data.yaml").write_text(config_text, "utf-8")
    assert_contains_scenes(read_labels(tmp_path / "a"), SPLITS)


def test_labelme_resolves_renamed_images(tmp_path):
    write_labelme(tmp_path, SPLITS["val"])
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(f"b {path.name}"))
    write_labelme(tmp_path, SPLITS["train"])
    data = read_labels(tmp_path)
    data.splits = {"val": data.splits["train"][:4], "train": data.splits["train"][4:]}
    assert_contains_scenes(data, SPLITS)


@pytest.mark.parametrize(
    ("name", "split"),
    [("TrainSet", "train"), ("val set", "val"), ("Val Verde", None), ("interval", None)],
)
def test_parse_split(name, split):
    assert parse_split([name]) == split


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        (["reef", "pool_test", "field-test-2023"], {"train": 12}),
        (["reef_train", "reef_val", "pool_test"], {"train": 8, "val": 4}),
        (["train_800", "val_fixed", "test_200"], {"train": 4, "val": 4, "test": 4}),
        (["dive", "Test Set", "val2017"], {"train": 4, "val": 4, "test": 4}),
    ],
)
def test_split_detection_ignores_site_names(directories, sizes, tmp_path):
    for seed, name in enumerate(directories):
        write_labelme(tmp_path / name, make_scenes(seed))
    assert {split: len(records) for split, records in read_labels(tmp_path).splits.items()} == sizes


def test_coco_files_with_same_images_raise(tmp_path):
    for name in ("species", "foreground_train"):
        write_coco(tmp_path / f"{name}.json", tmp_path / "images", SPLITS["train"])
    with pytest.raises(InputError, match=r"train\.json and .*species\.json label the same"):
        read_labels(tmp_path)
    (tmp_path / "species.json").rename(tmp_path / "multi_class_train.json")
    assert len(read_labels(tmp_path).splits["train"]) == 4


def test_labelme_reads_groups_circles_and_masks(tmp_path):
    patch = base64.b64encode(cv2.imencode(".png", np.ones((3, 5), np.uint8))[1]).decode()
    shapes = [
        {"label": "Fish", "points": [[10, 10], [2, 10], [2, 4], [10, 4]], "group_id": 0},
        {"label": "Fish", "shape_type": "rectangle", "points": [[40, 40], [2, 4]], "group_id": 0},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[9, 8], [5, 6]]},
        {"label": "fish ", "shape_type": "mask", "points": [[20, 5]], "mask": patch, "group_id": 0},
        {"label": "fish", "shape_type": "circle", "points": [[30, 30], [36, 38]]},
        {"label": "fish", "shape_type": "point", "points": [[1, 1]]},
    ]
    write_labelme(tmp_path, make_scenes(0, 1))
    edit_json(tmp_path / "épave 0.json", lambda content: content.update(shapes=shapes))
    data = read_labels(tmp_path)
    areas = [record["area"] for record in data.splits["train"][0]["annotations"]]
    assert data.classes == ["Fish"]
    assert areas == pytest.approx([8 * 6 + 3 * 5, np.pi * 10**2], abs=3)
    assert "is a point, which has no area" in str(*data.problems)
    assert data.splits["train"][0]["ignored"] == [[5, 6, 4, 2], [0, 0, 4.2, 4.2]]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_yolo_polygons_follow_exif_orientation(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 20)).save(tmp_path / f"a{suffix}", exif=exif)
    (tmp_path / "a.txt").write_text("0 0 0 1 0 1 0.5 0 0.5")
    (tmp_path / "data.yaml").write_text("train: .\nnames: [no]")
    data = read_labels(tmp_path)
    assert data.classes == ["no"]
    assert data.splits["train"][0]["annotations"][0]["bbox"] == [0, 0, 20, 30]


COLOURS = np.array([[0, 0, 0], [0, 0, 255], [9, 9, 9], [255, 128, 0]], np.uint8)  # BGR
LEGENDS = {
    "classes.txt": ("\ufeffwater\r\n\r\nrécif\r\nwrecks/ruins\r\nfish", {}),
    "_classes.csv": (
        "Pixel Value, Class\n0, water\n10, récif\n20, wrecks/ruins\n30, fish\n",
        {"paint": lambda labels: np.dstack([10 * labels] * 3), "suffix": "_mask"},
    ),
    "labelmap.txt": (
        "# label:color_rgb:parts:actions\nwater:0,0,0::\nrécif:255,0,0::\n"
        "wrecks/ruins:9,9,9::\nfish:0,128,255::\n",
        {"paint": lambda labels: COLOURS[labels]},
    ),
}


@pytest.mark.parametrize(
    ("legend", "images", "masks"),
    [
        ("classes.txt", "{}/images", "{}/masks"),
        ("classes.txt", "Images/{}", "Annotations/{}"),
        ("_classes.csv", "{}", "{}"),
        ("labelmap.txt", "{}/JPEGImages", "{}/SegmentationClass"),
    ],
)
def test_masks_with_legend_return_label_maps(legend, images, masks, tmp_path):
    text, options = LEGENDS[legend]
    for split, split_scenes in SPLITS.items():
        write_masks(
            tmp_path / images.format(split), tmp_path / masks.format(split), split_scenes, **options
        )
    (tmp_path / legend).write_text(text, "utf-8")
    data = read_labels(tmp_path)
    assert (data.classes, data.problems) == (["water", *NAMES], [])
    for split, split_scenes in SPLITS.items():
        for scene, record in zip(split_scenes, data.splits[split], strict=True):
            assert (read_label_map(record) == label_writers.make_label_map(scene)).all()


@pytest.mark.parametrize(
    ("paint", "classes"),
    [
        (lambda labels: 255 * np.sign(labels), ["background", "foreground"]),
        (
            lambda labels: np.where(labels == 3, 255, labels).astype(np.uint8),
            ["value 0", "value 1", "value 2"],
        ),
        (lambda labels: COLOURS[labels], ["value 0", "value 9", "colour 0080ff", "colour ff0000"]),
    ],
)
def test_masks_without_legend_get_default_names(paint, classes, tmp_path):
    write_masks(tmp_path / "images", tmp_path / "masks", SPLITS["train"], paint)
    assert read_labels(tmp_path).classes == classes


def test_voc_masks_with_reordered_palettes_use_colours(tmp_path):
    root = tmp_path / "TEST"  # SUIM's directory name, for masks that are not SUIM's
    write_masks(
        root / "JPEGImages", root / "SegmentationClass", make_scenes(0), COLOURS.__getitem__
    )
    for path in root.glob("SegmentationClass/*"):
        Image.open(path).quantize(4).save(path)
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("épave 3\n", "utf-8")
    data = read_labels(root)
    assert data.classes == ["value 0", "value 9", "colour 0080ff", "colour ff0000"]
    assert [list(record["pixels"]) for record in data.splits["val"]] == [[0, 1, 3]]


@pytest.mark.parametrize(
    ("directory", "classes", "sizes"),
    [
        ("TrashCan", 22, {"train": (75, 124), "val": (25, 58)}),
        ("exports/roboflow_yolo", 7, {"train": (3, 5), "val": (2, 5)}),
        ("UIIS/UDW/annotations/val.json", 7, {"val": (200, 1053)}),
    ],
)
def test_real_exports_have_expected_counts(shared, directory, classes, sizes):
    data = read_labels(shared / "data" / directory)
    actual = {
        split: (len(records), sum(map(len, map(data.get_labels, records))))
        for split, records in data.splits.items()
    }
    assert (len(data.classes), actual, data.problems) == (classes, sizes, [])


def test_real_suim_duplicate_is_reported(shared):
    data = read_labels(shared / "data/SUIM")
    assert {split: len(records) for split, records in data.splits.items()} == {
        "train": 79,
        "test": 24,
    }
    assert re.search(r"d_r_587_\.jpg is the same image as .*n_l_29_", str(*data.problems))


@pytest.mark.parametrize(
    ("directory", "classes", "ids", "images"),
    [
        ("labelme", ["butterflyfish"], [1], 3),
        ("labelme_coco", ["butterflyfish"], [1], 8),
        ("fishid_coco", ["bream", "luderick"], [0, 1], 5),
    ],
)
def test_real_exports_report_missing_images(shared, directory, classes, ids, images):
    data = read_labels(shared / "data/exports" / directory)
    assert (data.classes, data.get_class_ids("train")) == (classes, ids)
    assert [(Path(problem.file).suffix, problem.cause) for problem in data.problems] == [
        (".jpg", "is missing")
    ] * images
