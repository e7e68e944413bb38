"""Each excluded image or label is reported with its file and cause."""

import shutil
from pathlib import Path
from unittest.mock import ANY

import cv2
import numpy as np
import pytest
from PIL import Image

from helpers.label_writers import (
    edit_json,
    make_scenes,
    write_coco,
    write_labelme,
    write_masks,
    write_yolo,
)
from undersea import InputError
from undersea.cli import main
from undersea.labels import read_labels


def list_problems(data):
    return [(problem.split, Path(problem.file).name, problem.cause) for problem in data.problems]


@pytest.fixture
def coco(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_coco(tmp_path / f"data/{split}.json", tmp_path / "data" / split, make_scenes(seed, 6))
    return tmp_path / "data"


def test_invalid_images_are_reported(coco, tmp_path, capsys):
    (coco / "val/épave 0.png").unlink()  # train has a different image of that name
    (coco / "train/épave 1.png").write_bytes((coco / "train/épave 1.png").read_bytes()[:200])
    cv2.imencode(".png", np.zeros((9, 8), np.uint8))[1].tofile(coco / "train/épave 2.png")
    shutil.copy(coco / "val/épave 5.png", coco / "train/épave 3.png")
    data = read_labels(coco)
    assert list_problems(data) == [
        ("train", "épave 1.png", ANY),
        ("train", "épave 2.png", "is 8×9, but its labels are for 64×48"),
        ("train", "épave 3.png", f"is the same image as {coco}/val/épave 5.png in val"),
        ("val", "épave 0.png", "is missing"),
    ]
    assert "is damaged" in data.problems[0].cause
    assert [len(records) for records in data.splits.values()] == [3, 5]

    with pytest.raises(SystemExit, match="3"):
        main(["check", str(coco), "--output", str(tmp_path / "out")])
    assert len((tmp_path / "out/problems.csv").read_text("utf-8").splitlines()) == 5
    assert cv2.imread(str(tmp_path / "out/labels.jpg")).shape[1] > 1000
    assert capsys.readouterr().out.count("épave 0.png is missing") == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"segmentation": [[1, 1, 5, 5]]}, "fewer than three points"),
        ({"segmentation": [[1, 1, 5, 5, 9, 1, 3]]}, "odd number of coordinates"),
        ({"segmentation": [[1, 1, 5, 1, 9, 1]]}, "covers no pixel"),
        ({"segmentation": [[70, 1, 90, 1, 80, 20]]}, "covers no pixel"),
        ({"segmentation": [[1, 1, 5, None, 9, 1]]}, "coordinate nan"),
        ({"segmentation": [], "bbox": [70, 1, 5, 5]}, "covers no pixel"),
        ({"segmentation": {"size": [48, 64], "counts": [5, 5]}}, "do not sum to 3072"),
        (
            {"segmentation": {"size": [48, 64], "counts": "0PPPP1"}, "bbox": [0, 0, 9, 9]},
            "are damaged",
        ),
        ({"segmentation": {"size": [64, 48], "counts": [3072]}}, "size [64, 48]"),
        ({"category_id": 99}, "unlisted category_id 99"),
    ],
)
def test_invalid_label_becomes_ignored_region(coco, change, cause):
    edit_json(coco / "train.json", lambda content: content["annotations"][1].update(change))
    data = read_labels(coco)
    ((split, name, text),) = list_problems(data)
    assert (split, name) == ("train", "épave 2.png")
    assert cause in text
    assert [len(record["annotations"]) for record in data.splits["train"]] == [0, 1, 1, 2, 2, 2]
    assert [len(record.get("ignored", ())) for record in data.splits["train"]] == [0, 0, 1, 0, 0, 0]


def test_placeholder_box_is_replaced_by_mask_box(coco):
    expected = read_labels(coco).splits["train"][1]["annotations"][0]["bbox"]
    edit_json(
        coco / "train.json", lambda content: content["annotations"][0].update(bbox=[0, 0, 0, 0])
    )
    assert read_labels(coco).splits["train"][1]["annotations"][0]["bbox"] == expected


def test_missing_image_does_not_resolve_to_another_dive(tmp_path):
    write_coco(tmp_path / "a.json", tmp_path / "images/dive1", make_scenes(0), prefix="dive1/")
    (tmp_path / "images/dive2").mkdir()
    (tmp_path / "images/dive1/épave 2.png").rename(tmp_path / "images/dive2/épave 2.png")
    assert list_problems(read_labels(tmp_path)) == [("train", "épave 2.png", "is missing")]


def test_yolo_problems_are_reported(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", make_scenes(0))
    (tmp_path / "data.yaml").write_text("train: images\nval: images\nnames: [a, b, c]")
    lines = ["fish .5 .5 .2 .2", "7 0 0 .5 0 .5 1 0 1", "1 .5 .5 .2", "1 0 0 30 0 30 30"]
    (tmp_path / "labels/épave 0.txt").write_text("\n".join(lines))
    (tmp_path / "labels/épave 1.txt").write_bytes(b"1 0 0 1 0 1 \x81")
    (tmp_path / "labels/épave 2.txt").rename(tmp_path / "labels/orphan.txt")
    data = read_labels(tmp_path)
    causes = ["not UTF-8", "no image", "1 is not numbers", "class 7", "too few", "coordinate 30"]
    assert all(cause in str(problem) for cause, problem in zip(causes, data.problems, strict=True))
    invalid, valid = data.splits.pop("train")  # épave 2 is excluded, and not read as empty
    assert invalid["ignored"] == [[0, 0, 64, 48], [0, 0, 32, 48], *[[0, 0, 64, 48]] * 2]
    assert (invalid["annotations"], len(valid["annotations"])) == ([], 2)
    assert (data.splits, len(data.notes)) == ({}, 2)


def test_labelme_problems_are_reported(tmp_path):
    write_labelme(tmp_path, make_scenes(0))
    (tmp_path / "épave 1.json").write_text('{"shapes": [')
    (tmp_path / "épave 2.png").unlink()
    (tmp_path / "épave 3.json").unlink()
    data = read_labels(tmp_path)
    assert [row[1] for row in list_problems(data)] == ["épave 1.json", "épave 2.png"]
    assert len(data.splits["train"]) == 1
    assert "have no JSON file and are not used" in data.notes[0]


def test_mask_problems_are_reported(tmp_path):
    write_masks(tmp_path / "images", tmp_path / "masks", make_scenes(0, 5))
    (tmp_path / "classes.txt").write_text("water\na\nb\nc")
    (tmp_path / "masks/épave 0.png").unlink()
    cv2.imencode(".png", np.full((48, 64), 9, np.uint8))[1].tofile(tmp_path / "masks/épave 1.png")
    cv2.imencode(".png", np.eye(9, 8, dtype=np.uint8))[1].tofile(tmp_path / "masks/épave 2.png")
    # Roboflow does not resize an empty mask with its image.
    cv2.imencode(".png", np.zeros((9, 8), np.uint8))[1].tofile(tmp_path / "masks/épave 3.png")
    assert [row[2] for row in list_problems(read_labels(tmp_path))] == [
        "has no mask",
        "is 64×48, but its labels are for 8×9",
        "has value 9, which is not a listed class",
    ]


def test_reordered_palette_is_reported(tmp_path):
    write_masks(tmp_path / "images", tmp_path / "masks", make_scenes(0))
    (tmp_path / "classes.txt").write_text("water\na\nb\nc")
    for path in tmp_path.glob("masks/*"):
        mask = Image.open(path)
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
        (mask.remap_palette([3, 2, 1, 0]) if "2" in path.name else mask).save(path)
    assert [row[1] for row in list_problems(read_labels(tmp_path))] == ["épave 2.png"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"images": [', r"a\.json is not valid JSON"),
        ("a.json", '{"images": [], "annotations": []}', r"a\.json.*lacks 'categories'"),
        ("a.json", "[]", "has no labels"),
        ("a.xml", "<annotations><image", r"a\.xml is not valid XML"),
        ("a.xml", "<annotations><image/></annotations>", r"a\.xml cannot be read as CVAT"),
        ("a.csv", "Name,Row,Col,Label\na.jpg,1,1,sand", r"a\.csv needs one column named Column"),
        ("a.csv", "1,,0,1,1,5,5,1,-1,fish,1", r"a\.csv names no images"),
        ("a.csv", "1,a.jpg,0,1,1,5,5,1,-1\n2,a.jpg,0,x,1,5,5,1,-1", r"a\.csv: row 2 is not"),
        ("data.yaml", "names: [a", r"data\.yaml is not valid YAML"),
        ("data.yaml", "names: 3", r"data\.yaml needs `names`"),
        ("data.yaml", "names: [a]\ntrain: gone", r"data\.yaml lists no existing images"),
    ],
)
def test_unreadable_file_raises(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path)
