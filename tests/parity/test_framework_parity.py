"""The cascade, ATSS, GFL and BEiT against the outputs of the authors' code."""

import numpy as np
import pytest
import torch
from detectron2.config import instantiate
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from detectron2.structures import BitMasks, Boxes, Instances
from torch import nn
from torch.utils._pytree import tree_map_only

from helpers.parity_assertions import (
    assert_backbone_matches,
    assert_dsgat_matches,
    assert_near,
    assert_same_detections,
    assert_same_proposals,
    predict_mask_logits,
    record_outputs,
    to_input,
    unpack_masks,
)
from undersea import Predictor, load_config
from undersea.checkpoint import load_model, read_weights
from undersea.checkpoint.key_mapping import PUBLISHED_RULES, translate_key
from undersea.modeling.masks import paste_masks
from undersea.modeling.one_stage.head import Outputs
from vit_uwa import BEiT, ViTUWA
from vit_uwa.beit import get_table_indices, resize_table
from watermask.mask_head import make_mask_targets

SIZE = (200, 300)


@pytest.fixture(scope="module")
def cascade(parity):
    cfg = load_config("uiis/cascade_watermask_r101_3x", ["model.backbone.bottom_up.depth=50"])
    return *parity("cascade_watermask_r50"), cfg


def test_cascade_inference(cascade, device):
    checkpoint, expected, cfg = cascade
    predictor = Predictor(checkpoint, cfg, min_size=200, device=device, precision="float32")
    model = predictor.model
    dsgat = model.roi_heads.stages[0].mask_head.dsgat
    dsgat_modules = {"dsgat": dsgat, "nodes": dsgat.to_nodes, "to_map": dsgat.to_map}
    with record_outputs(
        features=model.backbone, rpn=model.proposal_generator, **dsgat_modules
    ) as recorded:
        instances = predictor(expected["image"])["instances"].to("cpu")

    assert_near(recorded["features"]["p2"][0, ::16, ::2, ::2], expected["p2"], 1e-4)
    for level in ("p3", "p4", "p5", "p6"):
        assert_near(recorded["features"][level][0, ::16], expected[level], 1e-4)
    assert_same_proposals(recorded["rpn"][0][0].to("cpu"), expected, 1e-5)
    assert_same_detections(instances, expected)
    assert (instances.pred_masks != unpack_masks(expected["masks"], 300)).sum((1, 2)).max() <= 5
    assert_dsgat_matches(tree_map_only(torch.Tensor, torch.Tensor.cpu, recorded), expected)

    rois, labels = (torch.from_numpy(expected[key]).to(device) for key in ("rois", "roi_labels"))
    roi_instances = Instances(SIZE, pred_boxes=Boxes(rois), pred_classes=labels)
    model.roi_heads.forward_with_given_boxes(recorded["features"], [roi_instances])
    assert_near(roi_instances.pred_masks[:, 0], expected["merged_probs"], 2e-4)
    assert (paste_masks(roi_instances).cpu() != unpack_masks(expected["roi_masks"], 300)).sum(
        (1, 2)
    ).max() <= 5
    for index, stage in enumerate(model.roi_heads.stages):
        for logits in predict_mask_logits(stage, recorded["features"], [rois], labels):
            assert_near(logits[:, 0], expected[f"logits_{logits.shape[-1]}"][index], 1e-3)


def test_cascade_loss_and_gradients(cascade, device):
    checkpoint, expected, cfg = cascade
    model = load_model(checkpoint, cfg)[0].to(device).train()
    proposals = Instances(
        SIZE,
        proposal_boxes=Boxes(torch.from_numpy(expected["rois"][:7])),
        gt_classes=torch.from_numpy(expected["roi_labels"][:7]),
        gt_masks=BitMasks(unpack_masks(expected["gt_masks"], 300)[expected["gt_index"]]),
    ).to(device)
    for size in (14, 28, 56):
        targets = make_mask_targets([proposals], size)[:, 0].cpu()
        assert targets.equal(unpack_masks(expected[f"targets_{size}"], size))

    features = model.backbone(model.preprocess_image([to_input(expected["image"])]).tensor)
    heads, loss = model.roi_heads, 0
    for stage, weight, terms in zip(
        heads.stages, heads.loss_weights, expected["loss_terms"], strict=True
    ):
        with torch.no_grad():
            logits = predict_mask_logits(
                stage, features, [proposals.proposal_boxes.tensor], proposals.gt_classes
            )
        assert_near(stage.mask_head.compute_loss_terms(logits, [proposals]), terms, 1e-4)
        loss += weight * sum(stage._forward_mask(features, [proposals]).values())
    assert_near(loss, expected["loss"], 1e-4)
    loss.backward()
    parameters = {
        translate_key(key, PUBLISHED_RULES): value for key, value in model.named_parameters()
    }
    norms = [parameters[name].grad.norm().item() for name in expected["grad_names"]]
    np.testing.assert_allclose(norms, expected["grad_norms"], rtol=5e-3)


class IdentityBackbone(Backbone):
    def forward(self, maps):
        return maps

    def output_shape(self):
        return {f"res{level}": ShapeSpec(channels=384, stride=2**level) for level in (3, 4, 5)}


@pytest.fixture(scope="module", params=["atss", "gfl"])
def one_stage(request, parity, device):
    checkpoint, expected = parity(f"{request.param}_head")
    cfg = load_config(f"uiis/{request.param}_vit_uwa_s_3x")
    cfg.model.backbone.bottom_up = IdentityBackbone()
    model = instantiate(cfg.model)
    read_weights(checkpoint).load_into(model)
    # In float32, rounding can tip a ReLU, and that moves gradients by more than their tolerance.
    model.to(device).head.double().anchors.float()
    levels = [
        (torch.from_numpy(expected[f"p{i}"]).to(device).double() / 16).requires_grad_()
        for i in range(3, 8)
    ]
    return model, levels, expected


def make_gt_instances(expected, index):
    return Instances(
        tuple(expected["image_sizes"][index].tolist()),
        gt_boxes=Boxes(torch.from_numpy(expected[f"gt_boxes{index}"])),
        gt_classes=torch.from_numpy(expected[f"gt_labels{index}"]),
    )


def test_one_stage_neck(one_stage, device):
    model, _, expected = one_stage
    maps = {
        f"res{i + 1}": torch.from_numpy(expected[f"neck_in{i}"]).to(device)[None] / 16
        for i in (2, 3, 4)
    }
    for name, level in model.backbone(maps).items():
        assert_near(level[0, ::16], expected[f"neck_{name}"], 1e-4)


def test_one_stage_losses_and_gradients(one_stage, device):
    model, levels, expected = one_stage
    head = model.head
    outputs, anchors = head(levels), head.anchors(levels)
    assert_near(outputs.logits, expected["cls_logits"], 1e-4)
    assert_near(outputs.boxes[:, ::4], expected["box_outputs"], 1e-4)
    assert_near(
        outputs.centredness, expected.get("centerness_logits", np.zeros((2, 1024, 0))), 1e-4
    )

    images = [make_gt_instances(expected, index).to(device) for index in range(2)]
    assert head.label_anchors(anchors, images)[0].tolist() == expected["anchor_labels"].tolist()
    losses = head.losses(outputs, anchors, images)
    second_empty = head.losses(outputs, anchors, [images[0], images[1][:0]])
    assert {*losses, *(f"{key}_second_empty" for key in losses)} == {
        key for key in expected if key.startswith("loss")
    }
    for name, loss in losses.items():
        assert_near(loss, expected[name], 1e-5)
        assert_near(second_empty[name], expected[f"{name}_second_empty"], 1e-5)
    for level, gradient in enumerate(torch.autograd.grad(sum(losses.values()), levels[:3]), 3):
        assert_near(gradient[:, ::32], expected[f"grad_p{level}"], 1e-7)


@torch.no_grad()
@pytest.mark.parametrize("index", [0, 1])
def test_one_stage_detections(one_stage, index):
    model, levels, expected = one_stage
    outputs = Outputs(*(output[index] for output in model.head(levels)))
    detections = model.head.detect(
        outputs, model.head.anchors(levels), make_gt_instances(expected, index).image_size
    )
    assert detections.pred_classes.tolist() == expected[f"labels{index}"].tolist()
    assert_near(detections.pred_boxes.tensor, expected[f"boxes{index}"], 1e-2)
    assert_near(detections.scores, expected[f"scores{index}"], 1e-5)


def test_beit_backbone_and_bias_table(parity, device):
    checkpoint, expected = parity("beit_uwa_backbone")
    model = nn.Module()
    vit = BEiT(96, width=64, depth=8, num_heads=4)
    model.backbone = ViTUWA(vit, num_heads=4, value_ratio=0.5, detail_width=16, fusion="staged")
    read_weights(checkpoint).load_into(model)

    cfg = load_config("suim/mask2former_beitv2_uwa_l_80k").model
    mean, std = (torch.tensor(values)[:, None, None] for values in (cfg.pixel_mean, cfg.pixel_std))
    images = (to_input(expected["image"])["image"][None] - mean) / std
    assert_backbone_matches(model.backbone.to(device).eval(), images.to(device), expected, step=1)
    assert (
        get_table_indices((6, 6), torch.device("cpu")).tolist()
        == expected["relative_position_index"].tolist()
    )
    assert_near(
        resize_table(torch.from_numpy(expected["table_before"]), 6), expected["table_after"], 1e-4
    )
