"""`undersea train` stops on faulty labels before it creates a run. These tests import torch."""

import pytest

from helpers.label_writers import edit_json, make_scenes, write_coco, write_yolo
from undersea.cli import main


def test_train_stops_on_missing_images(tmp_path, capsys):
    write_coco(tmp_path / "data/train.json", tmp_path / "data/train", make_scenes(0, 6))
    (tmp_path / "data/train/épave 0.png").unlink()
    with pytest.raises(SystemExit, match=r"1 of the 6 images of train.*--skip-problems"):
        main(["train", str(tmp_path / "data"), "--output", str(tmp_path / "run")])
    assert "épave 0.png is missing" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_train_lists_all_invalid_labels(tmp_path, capsys):
    path = write_coco(tmp_path / "data/train.json", tmp_path / "data/train", make_scenes(0, 6))
    invalid = {"image_id": 1, "category_id": 0, "segmentation": [[1, 1]]}
    edit_json(path, lambda content: content["annotations"].extend([invalid] * 2000))
    with pytest.raises(SystemExit, match="--skip-problems"):
        main(["train", str(tmp_path / "data"), "--output", str(tmp_path / "run")])
    assert capsys.readouterr().out.count("fewer than three points") == 2000


def test_train_does_not_use_val_when_train_is_missing(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", make_scenes(0, 8))
    (tmp_path / "data.yaml").write_text("train: tarin\nval: images\nnames: [a, b, c]")
    with pytest.raises(SystemExit, match="no labelled image to train on"):
        main(["train", str(tmp_path), "--output", str(tmp_path / "run")])
