"""Both models under the unmodified DefaultPredictor, by their registered names."""

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from huggingface_hub import constants, errors
from safetensors.torch import save_file

import vit_uwa
import watermask
from benchmarks.speed.baseline import build_stock_config


@pytest.mark.parametrize(("backbone", "head"), [(False, True), (True, False), (True, True)])
def test_default_predictor_builds_registered_models(backbone, head):
    cfg = build_stock_config()
    cfg.MODEL.DEVICE = "cpu"
    watermask.add_watermask_config(cfg)
    vit_uwa.add_vit_uwa_config(cfg)
    if backbone:
        cfg.MODEL.BACKBONE.NAME = "build_vit_uwa_fpn_backbone"
    if head:
        cfg.MODEL.ROI_HEADS.NAME = "WaterMaskROIHeads"
        cfg.MODEL.ROI_MASK_HEAD.NAME = "WaterMaskHead"
    cfg.MODEL.PIXEL_STD = [1000.0] * 3  # keeps an untrained ResNet's outputs finite
    cfg.MODEL.ROI_HEADS.update(SCORE_THRESH_TEST=0.0, BATCH_SIZE_PER_IMAGE=8)
    cfg.MODEL.RPN.POST_NMS_TOPK_TEST = 10
    cfg.INPUT.MIN_SIZE_TEST, cfg.TEST.DETECTIONS_PER_IMAGE = 64, 3

    predictor = DefaultPredictor(cfg)
    model = predictor.model
    assert isinstance(model.backbone.bottom_up, vit_uwa.ViTUWA) == backbone
    assert isinstance(model.roi_heads.mask_head, watermask.WaterMaskHead) == head
    image = np.random.randint(256, size=(50, 70, 3), dtype=np.uint8)
    assert predictor(image)["instances"].pred_masks.shape == (3, 50, 70)

    gt_instances = Instances(
        (64, 64),
        gt_boxes=Boxes(torch.tensor([[8.0, 8, 40, 40]])),
        gt_classes=torch.tensor([2]),
        gt_masks=PolygonMasks([[[8, 8, 40, 8, 40, 40]]]),  # the stock mapper's default
    )
    with EventStorage():
        losses = model.train()([{"image": torch.rand(3, 64, 64) * 255, "instances": gt_instances}])
    assert 0 < losses["loss_mask"] < torch.inf


def test_pretrained_option_loads_weights_with_limited_timeout(tmp_path, monkeypatch):
    path, timeouts = tmp_path / "model.safetensors", []
    expected = vit_uwa.ViT(**vit_uwa.SIZES["T"].vit).state_dict()
    save_file(expected, path)

    def download_uncached(*_, local_files_only=False, **__):
        if local_files_only:
            raise errors.LocalEntryNotFoundError("not cached")
        timeouts.append(constants.HF_HUB_ETAG_TIMEOUT)
        return path

    monkeypatch.setattr("vit_uwa.hub.hf_hub_download", download_uncached)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    cfg = get_cfg()
    vit_uwa.add_vit_uwa_config(cfg)
    cfg.MODEL.VIT_UWA.PRETRAINED = "timm/vit"
    torch.testing.assert_close(vit_uwa.build_vit_uwa_backbone(cfg).vit.state_dict(), expected)
    (timeout,) = timeouts
    assert 1000 * timeout < 2**31  # in milliseconds, as epoll takes it
