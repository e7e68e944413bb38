"""WaterMask against the outputs of its authors' code, loaded from their checkpoint layout."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances
from torch.utils._pytree import tree_map_only

from helpers.parity_assertions import (
    assert_dsgat_matches,
    assert_near,
    assert_same_detections,
    assert_same_proposals,
    predict_mask_logits,
    record_outputs,
    to_input,
    unpack_masks,
)
from undersea import Predictor
from undersea.checkpoint import load_model
from undersea.checkpoint.key_mapping import PUBLISHED_RULES, translate_key
from undersea.modeling.masks import paste_masks
from undersea.speed import prepare_for_training
from undersea.speed.mask_targets import SharedMasks
from watermask.boundary import find_boundary, merge_at_boundary
from watermask.mask_head import make_mask_targets
from watermask.sampling import sample_boxes

CONFIGS = {
    "watermask_r50": "uiis/watermask_r50_1x",
    "watermask_r50_2heads": "uiis/watermask_r50_3x",
}
SIZE = (200, 300)


@pytest.fixture(scope="module", params=CONFIGS)
def case(request, parity):
    checkpoint, expected = parity(request.param)
    return SimpleNamespace(checkpoint=checkpoint, config=CONFIGS[request.param], expected=expected)


@pytest.fixture(scope="module")
def predictor(case, device):
    return Predictor(case.checkpoint, case.config, min_size=200, device=device, precision="float32")


@pytest.fixture(scope="module")
def recorded(case, predictor):
    """What the model's parts gave while the predictor ran on the fixture's image."""
    model = predictor.model
    dsgat = model.roi_heads.mask_head.dsgat
    with record_outputs(
        features=model.backbone,
        proposals=model.proposal_generator,
        dsgat=dsgat,
        nodes=dsgat.to_nodes,
        to_map=dsgat.to_map,
    ) as outputs:
        outputs.update(predictor(case.expected["image"]))
    return outputs


def test_pyramid_features(case, recorded):
    assert_near(recorded["features"]["p2"][0, ::16, ::2, ::2], case.expected["p2"], 1e-4)
    for level in ("p3", "p4", "p5", "p6"):
        assert_near(recorded["features"][level][0, ::16], case.expected[level], 1e-4)


def test_proposal_boxes_and_scores(case, recorded):
    assert_same_proposals(recorded["proposals"][0][0].to("cpu"), case.expected, 1e-5)


def test_detections_and_masks(case, recorded):
    instances = recorded["instances"].to("cpu")
    assert_same_detections(instances, case.expected)
    mismatches = instances.pred_masks != unpack_masks(case.expected["masks"], SIZE[1])
    assert mismatches.sum((1, 2)).max() <= 5


def test_dsgat_intermediate_outputs(case, recorded):
    assert_dsgat_matches(tree_map_only(torch.Tensor, torch.Tensor.cpu, recorded), case.expected)


@torch.no_grad()
def test_dsgat_on_random_input(case, predictor, device):
    x = np.random.RandomState(7).standard_normal((2, 256, 20, 26)).clip(min=0)
    out = predictor.model.roi_heads.mask_head.dsgat(torch.from_numpy(x).to(device, torch.float32))
    assert_near(out[:, ::16], case.expected["dsgat_unit_out"], 1e-4)


@torch.no_grad()
def test_mask_logits_for_fixed_boxes(case, predictor, recorded, device):
    expected = case.expected
    rois, labels = (torch.from_numpy(expected[key]).to(device) for key in ("rois", "roi_labels"))
    logits = predict_mask_logits(predictor.model.roi_heads, recorded["features"], [rois], labels)
    for stage in logits:
        assert_near(stage[:, 0], expected[f"logits_{stage.shape[-1]}"], 1e-3)
    merged = merge_at_boundary(logits.middle, logits.fine)
    assert_near(merged[:, 0], expected["merged_logits"], 1e-3)

    pasted = paste_masks(Instances(SIZE, pred_boxes=Boxes(rois), pred_masks=merged.sigmoid())).cpu()
    assert (pasted != unpack_masks(expected["roi_masks"], SIZE[1])).sum((1, 2)).max() <= 5


@torch.no_grad()
def test_mask_logits_for_batch_of_two_sizes(case, predictor, device):
    model, expected = predictor.model, case.expected
    image = expected["image"]
    rois, labels = (
        torch.from_numpy(expected[f"batch_{key}"]).to(device) for key in ("rois", "labels")
    )
    images = model.preprocess_image([to_input(image), to_input(image[40:170, 60:250])])
    boxes = [rois[rois[:, 0] == index, 1:] for index in range(2)]
    logits = predict_mask_logits(model.roi_heads, model.backbone(images.tensor), boxes, labels)
    assert_near(logits.middle[:, 0], expected["batch_logits_28"], 1e-3)


@pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
def test_targets_loss_and_gradients(case, fast, device):
    expected = case.expected
    model = load_model(case.checkpoint, case.config)[0].to(device).train()
    head = model.roi_heads.mask_head
    masks = BitMasks(unpack_masks(expected["gt_masks"], SIZE[1])).to(device)
    if fast:
        prepare_for_training(model)
        masks = SharedMasks(masks.tensor, torch.arange(len(masks), device=device))
    proposals = Instances(
        SIZE,
        proposal_boxes=Boxes(torch.from_numpy(expected["rois"][:7])),
        gt_classes=torch.from_numpy(expected["roi_labels"][:7]),
        gt_masks=masks[torch.from_numpy(expected["gt_index"])],
    ).to(device)
    for size in (14, 28, 56):
        targets = make_mask_targets([proposals], size)[:, 0].cpu()
        assert targets.equal(unpack_masks(expected[f"targets_{size}"], size))

    features = model.backbone(model.preprocess_image([to_input(expected["image"])]).tensor)
    with torch.no_grad():
        logits = predict_mask_logits(
            model.roi_heads, features, [proposals.proposal_boxes.tensor], proposals.gt_classes
        )
    assert_near(head.compute_loss_terms(logits, [proposals]), expected["loss_terms"], 1e-4)

    loss = sum(model.roi_heads._forward_mask(features, [proposals]).values())
    assert_near(loss, expected["loss"], 1e-4)
    loss.backward()
    parameters = {
        translate_key(key, PUBLISHED_RULES): value for key, value in model.named_parameters()
    }
    norms = [parameters[name].grad.norm().item() for name in expected["grad_names"]]
    np.testing.assert_allclose(norms, expected["grad_norms"], rtol=5e-3)


@pytest.mark.parametrize("window", [7, 9])
def test_find_boundary(parity, window, device):
    _, expected = parity("watermask_r50")
    actual = find_boundary(torch.from_numpy(expected["boundary_in"]).to(device)[:, None], window)
    assert (actual[:, 0].cpu().numpy() == expected[f"boundary_{window}"]).all()


def test_sample_boxes(parity, device):
    _, expected = parity("watermask_r50")
    features, rois = (
        torch.from_numpy(expected[f"sampler_{key}"]).to(device) for key in ("features", "rois")
    )
    assert_near(sample_boxes(features, rois, 14, stride=4), expected["sampler_out"], 1e-4)
