"""Boxes survive a round trip through each format."""

import json

import numpy as np
import pytest
from pycocotools import mask as rle

from helpers.label_writers import (
    HEIGHT,
    NAMES,
    WIDTH,
    compute_box,
    edit_json,
    make_scenes,
    write_coco,
    write_labelme,
    write_voc,
)
from helpers.synthetic_media import encode_video, save_image, write_video
from undersea import InputError
from undersea.labels import read_labels
from undersea.labels.records import xywh_to_xyxy
from undersea.media.images import read_image

SPLITS = {
    "train": make_scenes(1)[1:],
    "val": make_scenes(2)[1:],
}  # different images with equal names


def write_coco_boxes(root, split, split_scenes):
    def replace_masks_by_boxes(content):
        shapes = (points for scene in split_scenes for _, points in scene.objects)
        for annotation, points in zip(content["annotations"], shapes, strict=True):
            annotation.update(
                segmentation=[], bbox=[*compute_box(points)[:2], *np.ptp(points, 0).tolist()]
            )

    edit_json(
        write_coco(root / f"{split}.json", root / split, split_scenes), replace_masks_by_boxes
    )


def write_yolo_boxes(root, split, split_scenes, row="{} {} {} {} {}"):
    (root / split / "labels").mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(NAMES), "utf-8")
    for scene in split_scenes:
        scene.save(root / split / "images")
        boxes = [
            (NAMES.index(name), np.reshape(compute_box(points), (2, 2)) / (WIDTH, HEIGHT))
            for name, points in scene.objects
        ]
        rows = [row.format(label, *box.mean(0), *np.ptp(box, 0)) for label, box in boxes]
        name = scene.name.replace("é", "%C3%A9")  # as Label Studio writes it
        (root / split / f"labels/{name}.txt").write_text("\n".join(2 * rows))


def write_yolo_poses(root, split, split_scenes):
    write_yolo_boxes(root, split, split_scenes, "{} {} {} {} {} .3 .5 .7 .5")
    (root / "data.yaml").write_text("train: train\nval: val\nnc: 3\nkpt_shape: [2, 2]")


def write_yolo_as_csv(root, split, split_scenes):
    write_yolo_boxes(
        root, split, split_scenes, "{},{},{},{},{},0.9" if split == "val" else "{};{};{};{};{}"
    )
    for path in root.glob("train/labels/*"):
        path.write_text(path.read_text().replace(".", ","))


def write_labelme_boxes(root, split, split_scenes):
    write_labelme(root / split, split_scenes)
    for path in (root / split).glob("*.json"):
        content = json.loads(path.read_bytes())
        for shape, kind in zip(content["shapes"], ("rectangle", "rotation"), strict=False):
            shape.update(
                shape_type=kind, points=np.reshape(compute_box(shape["points"]), (2, 2)).tolist()
            )
        path.write_text(json.dumps(content))


def write_voc_boxes(root, split, split_scenes):
    write_voc(root / split / "JPEGImages", root / split / "Annotations", split_scenes)


def write_cvat_boxes(root, split, split_scenes):
    images = []
    for scene in split_scenes:
        scene.save(root / "images" / split)
        boxes = (
            '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(
                name, *compute_box(points)
            )
            for name, points in scene.objects
        )
        images.append(f'<image name="{scene.name}.png" subset="{split}">{"".join(boxes)}</image>')
    path = root / "annotations.xml"
    previous = path.read_text("utf-8") if path.exists() else "<annotations></annotations>"
    path.write_text(previous.replace("</ann", "".join(images) + "</ann"), "utf-8")


def make_viame_rows(split_scenes, with_names=True, step=1):
    return [
        ",".join(
            map(str, [0, f"{scene.name}.png" * with_names, step * index, *compute_box(points)])
        )
        + f",1,-1,eel,0.1,{name},0.9,(atr) size big"
        for index, scene in enumerate(split_scenes)
        for name, points in scene.objects
    ]


def write_viame_boxes(root, split, split_scenes):
    for scene in split_scenes:
        scene.save(root / split)
    text = "\n".join(
        ["# 1: Detection or Track-id", *make_viame_rows(split_scenes, with_names=split == "val")]
    )
    (root / split / "labels.csv").write_text(text, "utf-8")


def write_viame_with_semicolons(root, split, split_scenes):
    write_viame_boxes(root, split, split_scenes)
    path = root / split / "labels.csv"
    text = (
        path.read_text("utf-8").replace(",", ";").replace("0.", "0,").replace("\n", ";;\r\n;\r\n")
    )
    path.write_text(text, "utf-8-sig")


def assert_boxes(data, record, scene):
    assert [data.classes[annotation["category_id"]] for annotation in record["annotations"]] == [
        name for name, _ in scene.objects
    ]
    for actual, (_, points) in zip(record["annotations"], scene.objects, strict=True):
        assert "segmentation" not in actual
        assert xywh_to_xyxy(actual["bbox"]) == pytest.approx(compute_box(points))


@pytest.mark.parametrize(
    "write",
    [
        write_coco_boxes,
        write_yolo_boxes,
        write_yolo_poses,
        write_yolo_as_csv,
        write_labelme_boxes,
        write_voc_boxes,
        write_cvat_boxes,
        write_viame_boxes,
        write_viame_with_semicolons,
    ],
)
def test_read_labels_returns_written_boxes(write, tmp_path):
    for split, split_scenes in SPLITS.items():
        write(tmp_path, split, split_scenes)
    data = read_labels(tmp_path)
    assert data.problems == []
    for split, split_scenes in SPLITS.items():
        for scene, record in zip(split_scenes, data.splits[split], strict=True):
            assert (read_image(record["file_name"]) == scene.image).all()
            assert_boxes(data, record, scene)


def test_yolo_without_names_uses_class_ids(tmp_path):
    write_yolo_boxes(tmp_path, "train", SPLITS["train"][:1])
    (tmp_path / "classes.txt").unlink()
    data = read_labels(tmp_path)
    assert (data.classes, data.get_class_ids("train")) == (["class 1"], [1])


@pytest.mark.parametrize("label_format", ["viame", "cvat"])
def test_video_labels_match_extracted_frames(label_format, tmp_path):
    frames = [np.full((HEIGHT, WIDTH, 3), 10 * index, np.uint8) for index in range(20)]
    encode_video(tmp_path / "dive.mp4", frames, rate=10)
    split_scenes = SPLITS["train"]
    if label_format == "viame":
        rows = [
            "# metadata,fps: 5",
            *make_viame_rows(split_scenes, with_names=False, step=3),
            "9,,99,1,1,5,5,1,-1",
        ]
        (tmp_path / "dive.csv").write_text("\n".join(rows), "utf-8")
    else:
        track = '<track label="{}"><box frame="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>{}</track>'
        tracks = [
            track.format(name, 6 * index, *compute_box(points), '<box frame="19" outside="1"/>')
            for index, scene in enumerate(split_scenes)
            for name, points in scene.objects
        ]
        text = "".join([*tracks, track.format("fish", 99, 1, 1, 5, 5, "")])
        (tmp_path / "annotations.xml").write_text(f"<annotations>{text}</annotations>", "utf-8")
    data = read_labels(tmp_path)
    assert "the video ends before it" in str(*data.problems)
    for index, (scene, record) in enumerate(zip(split_scenes, data.splits["train"], strict=True)):
        assert read_image(record["file_name"]).mean() == pytest.approx(60 * index, abs=4)
        assert record["image_id"].split("/")[0] == "dive.mp4"
        assert_boxes(data, record, scene)


def test_viame_labels_never_resolve_to_another_dive(tmp_path):
    for split, split_scenes in SPLITS.items():
        write_viame_boxes(tmp_path / split, "val", split_scenes)
    (tmp_path / "train/val/épave 2.png").unlink()
    assert [problem.cause for problem in read_labels(tmp_path).problems] == ["is missing"]

    (videos := tmp_path / "videos").mkdir()
    encode_video(videos / "dive1.mp4", [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * 3, rate=10)
    for name in ("dive1", "dive2"):
        (videos / f"{name}.csv").write_text("1,00:00:00.200000,1,1,1,5,5,1,-1,eel,1")
    with pytest.raises(InputError, match=r"dive2\.csv names no images"):
        read_labels(videos)
    (record,) = read_labels(videos / "dive1.csv").splits["train"]
    assert record["image_id"] == "dive1.mp4/frame000002.jpg"  # by its time


def test_viame_reads_semicolons_and_rejects_score_without_class(tmp_path):
    save_image(tmp_path / "a.jpg", np.zeros((60, 80, 3), np.uint8))
    (tmp_path / "a.csv").write_text("sep=;\n1;a.jpg;0;10;20;40,5;50;1;-1;cod;0,9\n")
    assert read_labels(tmp_path).splits["train"][0]["annotations"][0]["bbox"] == [10, 20, 30.5, 30]

    with (tmp_path / "a.csv").open("a") as file:
        file.write("2;a.jpg;0;10;20;40;50;1;-1;;0,9\n")
    with pytest.raises(InputError, match=r"row 3 .* confidence 0,9, but no class"):
        read_labels(tmp_path)


def test_coco_rotated_cvat_box_becomes_upright(tmp_path):
    rotated_box = {"segmentation": [], "bbox": [12, 22, 40, 4], "attributes": {"rotation": 90}}
    path = write_coco(tmp_path / "a.json", tmp_path, SPLITS["train"])
    edit_json(path, lambda content: content["annotations"][0].update(rotated_box))
    actual = read_labels(path).splits["train"][0]["annotations"][0]
    assert actual["bbox"] == pytest.approx([30, 4, 4, 40])


def test_unknown_label_table_prevents_reading_as_crops(tmp_path):
    make_scenes(0)[0].save(tmp_path / "dive1")
    (tmp_path / "sites.csv").write_text("site,depth\nrécif,3", "cp1252")
    assert read_labels(tmp_path).classes == ["dive1"]
    (tmp_path / "boxes.csv").write_text("filename,class,xmin,ymin,xmax,ymax")
    with pytest.raises(InputError, match=r"such as .*boxes\.csv"):
        read_labels(tmp_path)


def test_cvat_reads_ellipses_masks_and_groups(tmp_path):
    make_scenes(0)[0].save(tmp_path / "images")
    shapes = """
        <box label="eel" xtl="10" ytl="18" xbr="30" ybr="22" rotation="90"/>
        <ellipse label="eel" cx="30" cy="24" rx="20" ry="2" rotation="45"/>
        <mask label="eel" rle="1, 2, 2, 1" left="5" top="7" width="3" height="2"/>
        <polygon label="fish" points="0,0;4,0;4,4;0,4" group_id="1"/>
        <polygon label="fish" points="10,0;14,0;14,4;10,4" group_id="1"/>
        <polyline label="eel" points="1,1;5,5"/> <tag label="murky"/>"""
    text = f'<annotations><image name="épave 0.png">{shapes}</image></annotations>'
    (tmp_path / "annotations.xml").write_text(text, "utf-8")
    data = read_labels(tmp_path)
    box, ellipse, mask, group = data.splits["train"][0]["annotations"]
    assert box["bbox"] == pytest.approx([18, 10, 4, 20])
    assert ellipse["segmentation"][0][:2] == pytest.approx(
        np.add([30, 24], 20 / 2**0.5)
    )  # clockwise
    assert np.argwhere(rle.decode(mask["segmentation"])).tolist() == [[7, 6], [7, 7], [8, 7]]
    assert (group["area"], data.classes) == (32, ["eel", "fish"])
    assert "is a polyline" in str(*data.problems)


def test_voc_reads_image_sets_and_difficult_objects(tmp_path):
    write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations", make_scenes(0))
    (lists := tmp_path / "ImageSets/Main").mkdir(parents=True)
    (lists / "val.txt").write_text("épave 1\n", "utf-8")
    (lists / "fish_test.txt").write_text("épave 2\n", "utf-8")
    path = tmp_path / "Annotations/épave 1.xml"
    path.write_bytes(path.read_bytes().replace(b"<bndbox>", b"<difficult>1</difficult><bndbox>"))
    data = read_labels(tmp_path)
    assert [len(records) for records in data.splits.values()] == [3, 1]
    assert data.splits["val"][0]["annotations"][0]["iscrowd"]


@pytest.mark.parametrize(
    ("case", "images", "masks", "boxes"),
    [
        ("cvat_xml", 6, 6, 0),
        ("masks_with_yaml", 6, 0, 0),
        ("percent_encoded_names", 6, 6, 0),
        ("rotated_boxes", 6, 0, 12),
        ("yolo_pose", 2, 0, 2),
        ("yolo_repeated_rows", 2, 2, 0),
        ("yolo_without_names", 2, 2, 0),
        ("yolo_without_yaml", 6, 12, 0),
    ],
)
def test_shared_cases_read_without_problems(shared, case, images, masks, boxes):
    data = read_labels(shared / "cases/labels" / case)
    records = data.records
    has_mask = [
        "segmentation" in annotation
        for record in records
        for annotation in record.get("annotations", ())
    ]
    assert (len(records), sum(has_mask), len(has_mask), data.problems) == (
        images,
        masks,
        masks + boxes,
        [],
    )


def test_cvat_frames_are_counted_as_decoded(tmp_path):
    milliseconds = [0, 100, 200, 900, 1000, 1500, 1600]  # the camera dropped frames
    frames = [np.full((HEIGHT, WIDTH, 3), 30 * index, np.uint8) for index in range(7)]
    write_video(tmp_path / "dive.mp4", frames, milliseconds)
    boxes = "".join(f'<box frame="{n}" xtl="1" ytl="1" xbr="9" ybr="9"/>' for n in range(2, 7))
    text = f'<annotations><track label="eel">{boxes}</track></annotations>'
    (tmp_path / "annotations.xml").write_text(text)
    data = read_labels(tmp_path)
    levels = [read_image(record["file_name"]).mean() for record in data.records]
    assert levels == pytest.approx([60, 90, 120, 150, 180], abs=4)


def test_viame_video_labels_without_rate_are_rejected(tmp_path):
    encode_video(tmp_path / "dive.mp4", [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * 6, rate=10)
    (tmp_path / "dive.csv").write_text("1,,2,1,1,5,5,1,-1,eel,1")
    with pytest.raises(InputError, match=r"dive\.csv does not give the rate.*# metadata,fps: 5"):
        read_labels(tmp_path)


def test_yolo_oriented_boxes_are_not_masks(tmp_path):
    save_image(tmp_path / "images/a.png", np.zeros((100, 100, 3), np.uint8))
    (tmp_path / "labels").mkdir()
    (label_file := tmp_path / "labels/a.txt").write_text("0 .2 .4 .3 .3 .6 .6 .5 .7\n")
    (annotation,) = read_labels(tmp_path).records[0]["annotations"]
    assert annotation["bbox"] == pytest.approx([20, 30, 40, 40])
    assert not annotation.get("segmentation")

    label_file.write_text(label_file.read_text() + "0 .1 .1 .9 .1 .5 .3\n")
    assert all(item["segmentation"] for item in read_labels(tmp_path).records[0]["annotations"])
