"""Points, crops, conversion to semantic labels, and near-duplicates across splits."""

from itertools import product

import cv2
import numpy as np
import pytest

from helpers import label_writers
from helpers.label_writers import (
    NAMES,
    edit_json,
    make_scenes,
    write_coco,
    write_labelme,
    write_points,
)
from undersea import InputError
from undersea.labels import LabelType, convert_to_semantic, read_labels, split_validation_set
from undersea.labels.label_maps import IGNORE, read_label_map


def reorder_columns(text):
    rows = (line.split(",") for line in text.splitlines()[1:])
    lines = [f"{label};2020;{x};{name};Zoë;{y}" for name, y, x, label in rows]
    header = "LABEL CODE;Date;column;name;Annotator; Row"
    return "\r\n".join(["\ufeffReef 3", header, *lines, ";;", header, "sand;;1;gone.png;Robot;1"])


@pytest.mark.parametrize("transform", [str, reorder_columns])
def test_coralnet_returns_written_points(transform, tmp_path):
    path, names = tmp_path / "annotations.csv", ["sand", *NAMES]
    expected = write_points(path, make_scenes(0), 40)
    path.write_text(transform(path.read_text("utf-8")), "utf-8")
    data = read_labels(tmp_path)
    assert (data.label_type, data.problems) == (LabelType.POINTS, [])
    for points, record in zip(expected, data.splits["train"], strict=True):
        actual = [(y, x, data.classes[label]) for y, x, label in record["points"].tolist()]
        assert actual == [(y, x, names[label]) for y, x, label in points]


def test_coralnet_reports_invalid_points(tmp_path):
    write_points(path := tmp_path / "a.csv", make_scenes(0), 3)
    rows = "épave 0.png,1.234,5,sand", "épave 1.png,49,5,sand", "gone.png,1,1,sand"
    rows += "épave 2.png,1,1,sand", "épave 2.png,1,1,fish", "épave 3.png,48,64.0,fish"
    path.write_text("\n".join([path.read_text("utf-8"), *rows]), "utf-8")
    data = read_labels(path)
    causes = ["is missing", "row 14 of a.csv, whose row", "may have been resized", "two labels"]
    assert all(cause in problem.cause for cause, problem in zip(causes, data.problems, strict=True))
    assert [len(record["points"]) for record in data.splits["train"]] == [3, 3, 4]


@pytest.mark.parametrize(
    "layout", ["{split}/{name}", "{name}/{split}", "crops/{split}/{name}/track 7", "{name}"]
)
def test_crop_directories_name_species(layout, tmp_path):
    for seed, (split, name) in enumerate(product(("train", "val"), ("Eel", "ray"))):
        scene = make_scenes(seed)[1]._replace(name=split)
        scene.save(tmp_path / layout.format(split=split, name=name))
    make_scenes(9)[0]._replace(name="labels").save(tmp_path / "output/check", ".jpg")
    data = read_labels(tmp_path)
    assert (data.label_type, data.classes, data.problems) == (LabelType.CROPS, ["Eel", "ray"], [])
    assert len(data.splits["train"]) == (2 if "split" in layout else 4)
    for record in data.records:
        assert f"/{data.classes[record['label']]}/" in record["file_name"]


@pytest.mark.parametrize("directory", ["", "train", "train/images", "DCIM/100GOPRO"])
def test_unlabelled_photos_are_not_read_as_crops(directory, tmp_path):
    make_scenes(0)[0].save(tmp_path / directory)
    with pytest.raises(InputError, match="has no labels"):
        read_labels(tmp_path)


def test_instances_convert_to_label_maps(tmp_path):
    path = write_coco(tmp_path / "a.json", tmp_path, make_scenes(0))
    box = {"image_id": 0, "category_id": 0, "bbox": [2, 3, 4, 5]}
    edit_json(path, lambda coco: coco["annotations"].append(box))
    convert_to_semantic(data := read_labels(tmp_path))
    assert (data.classes, data.get_class_ids("train")[1:]) == (["background", *NAMES], [0, 1, 2])
    expected = [label_writers.make_label_map(scene) for scene in make_scenes(0)]
    expected[0][3:8, 2:6] = IGNORE
    assert np.array_equal([read_label_map(record) for record in data.splits["train"]], expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_splits", [True, False])
def test_near_duplicates_are_excluded_but_fixed_camera_frames_are_not(seed, has_splits, tmp_path):
    colours = np.random.default_rng(seed).integers(60, 200, (18, 24, 3), np.uint8)
    original = cv2.resize(colours, (480, 360), interpolation=cv2.INTER_CUBIC)
    later = cv2.ellipse(original.copy(), (200, 90), (7, 3), 0, 0, 360, (10, 10, 10), cv2.FILLED)
    recompressed = cv2.imdecode(
        cv2.imencode(".jpg", original, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], 1
    )
    resized = cv2.resize(original, (256, 256), interpolation=cv2.INTER_AREA)
    images = {"original": original, "later": later, "jpeg": recompressed, "small": resized}
    for name, image in images.items():
        directory = tmp_path / ("val" if has_splits and name == "original" else "train")
        write_labelme(directory, [label_writers.Scene(name, image, [])])
        edit_json(directory / f"{name}.json", lambda content: content.update(imageHeight=None))
    data = read_labels(tmp_path)
    if not has_splits:
        split_validation_set(
            data,
            {
                record["checksum"]
                for record in data.splits["train"]
                if "original" in record["image_id"]
            },
        )
    assert [record["image_id"] for record in data.splits["train"]] == ["train/later.png"]
    assert ["is a near-duplicate of" in problem.cause for problem in data.problems] == [True, True]


def read_named_points(source):
    data = read_labels(source)
    return [
        [(y, x, data.classes[label]) for y, x, label in record["points"].tolist()]
        for record in data.records
    ]


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("Label ID", ["84", "101"], ["84", "101"]),
        ("Label ID,Label code", ["84,Sand", "101,CCA"], ["Sand", "CCA"]),
        (
            "Label,Verified,Annotation Type",
            ["Sand,True,Patch", "Review,True,Patch", "CCA,False,Patch", "CCA,True,Polygon"],
            ["Sand"],
        ),
    ],
)
def test_point_tables_keep_only_confirmed_labels(header, rows, expected, tmp_path):
    make_scenes(0)[0]._replace(name="a").save(tmp_path)
    lines = [f"a.png,{index},7,{row}" for index, row in enumerate(rows)]
    (tmp_path / "a.csv").write_text("\n".join([f"Name,Row,Column,{header}", *lines]))
    assert read_named_points(tmp_path) == [[(y, 7, name) for y, name in enumerate(expected)]]


@pytest.mark.parametrize("units", [15, 12])
def test_cpce_files_in_transect_directories_are_points(units, tmp_path):
    for scene, transect in zip(make_scenes(0), ["T1", "T2"], strict=False):
        scene._replace(name="a").save(tmp_path / transect)
        lines = [f'"C:\\codes.txt","C:\\photos\\a.png",{64 * units},{48 * units},900,700']
        lines += [*["0,0"] * 4, "2", f"{20 * units},{30 * units}", "15,15"]
        lines += [f'"A","{transect}é","Notes",""', '"B","","Notes",""', '""']
        (path := tmp_path / transect / "a.cpc").write_text("\r\n".join(lines), "cp1252")
    assert read_named_points(tmp_path) == [[(30, 20, "T1é")], [(30, 20, "T2é")]]
    path.write_text("\n".join(lines[:-2]))
    with pytest.raises(InputError, match=r"a\.cpc is not a CPCe file, or is truncated"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("T1/a.roi", "", r"such as .*a\.roi"),
        ("export.json", '[{"file": "a.png", "x": 3, "y": 4}]', r"such as .*export\.json"),
        ("export.txt", "OpCode\tFilename\tImageCol\tImageRow\n", r"export\.txt .* EventMeasure"),
        ("T1/a.xmp", "", None),
        ("credits.csv", "file,author\na.png,Ana", None),
    ],
)
def test_photos_beside_an_unknown_label_file_are_not_crops(name, text, message, tmp_path):
    for scene, directory in zip(make_scenes(0), ["T1", "T2"], strict=False):
        scene._replace(name="a").save(tmp_path / directory)
    (tmp_path / name).write_text(text)
    if message is None:
        assert read_labels(tmp_path).label_type == LabelType.CROPS
    else:
        with pytest.raises(InputError, match=message):
            read_labels(tmp_path)
