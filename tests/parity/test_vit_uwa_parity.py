"""ViT-UWA against the outputs of its authors' code, loaded from their checkpoint layout."""

import pytest
import torch

from helpers.parity_assertions import (
    assert_backbone_matches,
    assert_near,
    assert_same_detections,
    assert_same_proposals,
    record_outputs,
    to_input,
    unpack_masks,
)
from undersea import Predictor
from undersea.checkpoint import load_model
from vit_uwa.high_frequency import extract_high_frequencies

DETECTOR = "vit_uwa_t_mask_rcnn", "uiis/mask_rcnn_vit_uwa_t_3x"
SEGMENTOR = "vit_uwa_t_upernet", "suim/upernet_vit_uwa_t_160k"


def make_predictor(parity, fixture, config, device):
    checkpoint, expected = parity(fixture)
    size = len(expected["image"])
    return Predictor(
        checkpoint, config, min_size=size, device=device, precision="float32"
    ), expected


def normalize_image(model, image):
    return (
        to_input(image)["image"][None].to(model.pixel_mean) - model.pixel_mean
    ) / model.pixel_std


@pytest.fixture(scope="module")
def detector(parity, device):
    return make_predictor(parity, *DETECTOR, device)


@pytest.fixture(scope="module")
def segmentor(parity, device):
    return make_predictor(parity, *SEGMENTOR, device)


@pytest.mark.parametrize(("fixture", "config"), [DETECTOR, SEGMENTOR])
@pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
def test_backbone_intermediate_outputs(parity, fixture, config, fast, device):
    checkpoint, expected = parity(fixture)
    model = (
        make_predictor(parity, fixture, config, device)[0].model
        if fast
        else load_model(checkpoint, config)[0].to(device)
    )
    backbone = getattr(model.backbone, "bottom_up", model.backbone)
    assert_backbone_matches(backbone, normalize_image(model, expected["image"]), expected, step=8)


def test_high_pass_at_other_ratios_and_aspects(detector):
    predictor, expected = detector
    red = normalize_image(predictor.model, expected["image"])[0, 0, 96:128]
    for tau, result in zip(expected["high_freq_taus"], expected["high_freq_by_tau"], strict=True):
        assert_near(extract_high_frequencies(red[:, 128:176], tau), result, 1e-5)
    assert_near(extract_high_frequencies(red[:, :160], 0.25), expected["high_freq_wide"], 1e-5)


def test_mask_rcnn_inference(detector):
    predictor, expected = detector
    model = predictor.model
    with record_outputs(
        features=model.backbone,
        proposals=model.proposal_generator,
        logits=model.roi_heads.mask_head.predictor,
    ) as recorded:
        instances = predictor(expected["image"])["instances"].to("cpu")

    for level, step in {"p2": 4, "p3": 2, "p4": 1, "p5": 1, "p6": 1}.items():
        assert_near(recorded["features"][level][0, ::32, ::step, ::step], expected[level], 1e-4)
    assert_same_proposals(recorded["proposals"][0][0].to("cpu"), expected, 1e-4)
    assert_same_detections(instances, expected)
    assert_near(recorded["logits"][range(5), expected["labels"][:5]], expected["mask_logits"], 1e-3)
    masks = unpack_masks(expected["masks"], 352)
    assert (instances.pred_masks != masks).sum() <= 1e-4 * masks.sum()


def test_upernet_logits_and_losses(segmentor, device):
    predictor, expected = segmentor
    head = predictor.model.head
    with record_outputs(head=head) as recorded:
        labels = predictor(expected["image"])["sem_seg"].argmax(0).cpu()
    maps = recorded["head_in"][0]

    assert_near(recorded["head"][0], expected["logits"], 2e-4)
    assert_near(head.auxiliary(maps[2])[0], expected["aux_logits"], 2e-4)
    assert (labels.numpy() != expected["label_map"]).mean() <= 5e-4
    losses = head.losses(maps, torch.from_numpy(expected["gt"]).to(device).long()[None])
    assert_near(losses["loss_sem_seg"], expected["loss_main"], 1e-5)
    assert_near(losses["loss_auxiliary"], expected["loss_aux"], 1e-5)


def test_sliding_window_logits(segmentor, monkeypatch):
    predictor, expected = segmentor
    monkeypatch.setattr(predictor.model, "window_size", 128)
    monkeypatch.setattr(predictor.model, "window_stride", 85)
    logits = predictor(expected["image"])["sem_seg"]
    assert_near(logits[:, ::4, ::4], expected["slide_logits"], 2e-4)
