import cv2
import numpy as np
import pytest
import torch
from detectron2.config import instantiate
from detectron2.data import transforms as T
from detectron2.structures import BoxMode

from undersea import InputError, load_config
from undersea.data import ColourJitter, InferenceMapper, InstanceMapper, Resize, load_dataset


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (800, 1067)),
        ((1080, 1920), (750, 1333)),
        ((1536, 2048), (800, 1067)),
        ((1, 9000), (1, 1333)),
    ],
)
def test_inference_mapper_resizes_with_opencv_to_published_size(size, expected):
    image = np.random.randint(256, size=(*size, 3), dtype=np.uint8)
    resized = InferenceMapper(800, 1333).prepare(image)["image"].permute(1, 2, 0).flip(2)
    assert (resized.numpy() == cv2.resize(image, expected[::-1])).all()


def test_inference_mapper_rounds_sides_up_to_multiple():
    mapper = InferenceMapper(512, 2048, size_multiple=32)
    assert mapper.prepare(np.zeros((480, 640, 3), np.uint8))["image"].shape == (3, 512, 704)


def test_instance_mapper_transforms_instances_and_drops_crowds(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((30, 40, 3), np.uint8))
    square = {
        "bbox": [2, 4, 10, 6],
        "bbox_mode": BoxMode.XYWH_ABS,
        "segmentation": [[2, 4, 12, 4, 12, 10, 2, 10]],
        "category_id": 3,
    }
    annotations = [square | {"iscrowd": 1}, square, square | {"bbox": [2, 4, 0.5, 6]}]
    record = {
        "file_name": tmp_path / "a.png",
        "height": 30,
        "width": 40,
        "annotations": annotations,
    }
    mapper = InstanceMapper([Resize(60, 99), T.RandomFlip(1)])

    instances = mapper(record)["instances"]
    assert instances.gt_classes.tolist() == [3]
    assert instances.gt_boxes.tensor.tolist() == [[56, 8, 76, 20]]
    assert instances.gt_masks.tensor.sum() == instances.gt_masks.tensor[0, 8:20, 56:76].sum() == 240
    assert mapper(record | {"annotations": []})["instances"].gt_masks.tensor.shape == (0, 60, 80)
    with pytest.raises(InputError, match=r"a\.png is 40×30, but its labels are for 41×30"):
        mapper(record | {"width": 41})


def test_vit_uwa_crops_keep_masks_inside_boxes(datasets):
    mapper = instantiate(load_config("uiis/mask_rcnn_vit_uwa_t_3x").dataloader.train.mapper)
    sizes = set()
    for record in load_dataset("uiis_train") * 3:
        sample = mapper(record)
        instances = sample["instances"][sample["instances"].gt_masks.nonempty()]
        tight, boxes = instances.gt_masks.get_bounding_boxes().tensor, instances.gt_boxes.tensor
        assert ((tight - boxes) * torch.tensor([1, 1, -1, -1]) > -4).all()
        sizes.add(sample["image"].shape[1:])
    assert len(sizes) > 5
    assert max(map(max, sizes)) <= 1024


def test_semantic_mapper_aligns_label_map_with_image(datasets):
    cfg = load_config("suim/upernet_vit_uwa_t_160k", ["model.window_size=96"])
    del cfg.dataloader.train.mapper.augmentations[-1]  # the colours identify the class here
    mapper = instantiate(cfg.dataloader.train.mapper)
    for record in load_dataset("suim_train") * 2:
        colour_mask = datasets / f"SUIM/train_val/masks/{record['image_id']}.bmp"
        sample = mapper(record | {"file_name": str(colour_mask)})
        red, green, blue = sample["image"] > 127
        assert (4 * red + 2 * green + blue == sample["sem_seg"]).float().mean() > 0.95
        assert max(sample["sem_seg"].shape) <= 96


def test_colour_jitter_keeps_grey_neutral_and_in_range():
    grey = np.full((2, 2, 3), 100, np.uint8)
    results = np.array([ColourJitter().get_transform(grey).apply_image(grey) for _ in range(300)])
    assert (results == results[..., :1]).all()
    assert 68 * 0.5 <= results.min() < 55
    assert 150 < results.max() <= 132 * 1.5
