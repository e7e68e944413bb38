"""Each framework, at a tiny size, overfits two images and then runs from its model file."""

import json

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.transforms import RandomCrop
from detectron2.utils.events import EventStorage

import undersea
from helpers import tiny_configs
from undersea import load_config
from undersea.data import class_names, load_dataset
from undersea.engine import train

# The model, its steps, and the score that it must reach: far above an untrained model's,
# with a margin for the variance of a short run.
FRAMEWORKS = {
    "watermask": (tiny_configs.WATERMASK_VIT, 80, "segm", "AP50", 40),
    "cascade_watermask": (tiny_configs.CASCADE_WATERMASK, 80, "segm", "AP50", 40),
    "cascade_vit_uwa": (tiny_configs.CASCADE_VIT, 100, "segm", "AP50", 40),
    "atss": (tiny_configs.ATSS, 100, "bbox", "AP50", 40),
    "gfl": (tiny_configs.GFL, 100, "bbox", "AP50", 40),
    "upernet": (tiny_configs.UPERNET, 120, "sem_seg", "mIoU", 45),
    "mask2former": (tiny_configs.MASK2FORMER, 100, "sem_seg", "mIoU", 45),
}

pytestmark = pytest.mark.usefixtures("datasets")


@pytest.fixture
def register_two_images():
    def register(source):
        records, names = load_dataset(source)[:2], class_names(source)
        DatasetCatalog.register("two", lambda: records)
        MetadataCatalog.get("two").thing_classes = names
        return records

    yield register
    DatasetCatalog.remove("two")
    MetadataCatalog.remove("two")


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_framework_overfits_two_images(name, register_two_images, tmp_path):
    (config, overrides), steps, task, metric, min_score = FRAMEWORKS[name]
    cfg = load_config(
        config, [*overrides, f"train.output_dir={tmp_path}", f"train.max_iter={steps}"]
    )
    records = register_two_images(cfg.dataloader.train.dataset.names)
    cfg.dataloader.train.dataset.names = cfg.dataloader.test.dataset.names = "two"
    cfg.dataloader.train.total_batch_size, cfg.train.eval_period = 2, 0
    cfg.optimizer = L(torch.optim.AdamW)(params=cfg.optimizer.params, lr=4e-3, fused=True)
    cfg.train.max_gradient_norm = 1.0  # at this learning rate, one bad step can undo the run
    if task == "sem_seg":
        cfg.model.update(window_size=96, flip=False)
        cfg.optimizer.lr = 2e-2 if name == "upernet" else 4e-3
        cfg.dataloader.train.mapper.augmentations = [
            L(RandomCrop)(crop_type="absolute", crop_size=[96, 96])
        ]
        cfg.dataloader.test.mapper.min_size = 96
    assert train(cfg)[task][metric] >= min_score

    undersea.predict(
        records[0]["file_name"],
        tmp_path / "survey",
        weights=tmp_path / "model.safetensors",
        threshold=0.1,
    )
    annotations = json.loads((tmp_path / "survey/annotations.json").read_text())["annotations"]
    assert annotations
    assert all(bool(annotation["segmentation"]) == (task != "bbox") for annotation in annotations)


@pytest.mark.parametrize(
    "name", ["cascade_watermask", "cascade_vit_uwa", "atss", "gfl", "mask2former"]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_empty_image_gives_finite_gradients_in_mixed_precision(name, device):
    cfg = load_config(*FRAMEWORKS[name][0])
    model = instantiate(cfg.model).to(device)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    sample = next(iter(instantiate(cfg.dataloader.train)))[0]
    empty = (
        {"instances": sample["instances"][:0]}
        if "instances" in sample
        else {"sem_seg": sample["sem_seg"].clone().fill_(255)}
    )
    for batch in ([sample, sample | empty], [sample | empty] * 2):
        model.zero_grad()
        with EventStorage(), torch.autocast(device, torch.bfloat16):
            sum(model(batch).values()).backward()
        assert all(weight.grad.isfinite().all() for weight in trainable)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert len(model.eval()([sample])) == 1
