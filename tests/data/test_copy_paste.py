from collections import Counter

import numpy as np
import pytest
from detectron2.data import transforms as T

from helpers.label_writers import make_scenes, write_coco
from undersea.data import CopyPaste, InstanceMapper, Resize
from undersea.labels.formats.coco import read_coco


@pytest.fixture
def records(tmp_path):
    return read_coco(write_coco(tmp_path / "a.json", tmp_path, make_scenes(0, 8)), tmp_path).records


def test_copy_paste_masks_and_boxes_match_pixels(records):
    crop = InstanceMapper([T.RandomCrop("absolute", (32, 40))], refit_boxes=True)
    source = InstanceMapper([Resize(48, 99, [0.8, 1.5], antialias=True)], refit_boxes=True)
    mapper = CopyPaste(crop, source, records, probability=1)
    for record in 5 * records:
        sample = mapper(record)
        instances = sample["instances"]
        assert instances.gt_boxes.tensor.equal(instances.gt_masks.get_bounding_boxes().tensor)
        assert instances.gt_masks.tensor.sum(0).max() == 1
        for mask, label in zip(instances.gt_masks.tensor, instances.gt_classes, strict=True):
            assert sample["image"][2 - label][mask].float().mean() > 200  # a class is a colour


def test_copy_paste_oversamples_rare_classes(records):
    common, rare = records[3], records[1]
    dataset = [{**common, "annotations": common["annotations"][:1]}] * 9 + [rare]
    mapper = CopyPaste(InstanceMapper([]), InstanceMapper([]), dataset, probability=1)
    labels = Counter(int(mapper(records[0])["instances"].gt_classes) for _ in range(200))
    assert labels[1] / 200 == pytest.approx(0.75, abs=0.08)


def test_resize_with_antialias_averages_pixels():
    stripes = np.tile(np.array([[[0], [0], [255]]], np.uint8), (9, 3, 3))
    downscaled = Resize(3, 3, antialias=True).get_transform(stripes).apply_image(stripes)
    assert (downscaled == 85).all()
