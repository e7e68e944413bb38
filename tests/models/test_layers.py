"""The layers and heads in ``undersea.modeling``."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.config import instantiate
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Boxes, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from pycocotools import mask as rle

from helpers import tiny_configs
from undersea import load_config
from undersea.data import InferenceMapper
from undersea.geometry import LocalMask
from undersea.modeling import AnchorMatcher, RoIAlignPooler, resnet
from undersea.modeling.losses import dice_loss
from undersea.modeling.masks import iterate_local_masks, paste_masks


@pytest.mark.parametrize("seed", range(10))
def test_paste_and_encode_match_detectron2_and_pycocotools(seed):
    torch.manual_seed(seed)
    size = tuple(torch.randint(1, 60, (2,)).tolist())
    corners = torch.rand(12, 2) * 50 - 15
    boxes = Boxes(torch.cat([corners, corners + 0.1 + torch.rand(12, 2) * 90], dim=1))
    boxes.clip(size)
    boxes = boxes[boxes.nonempty()]
    masks = torch.rand(len(boxes), 1, 7, 7) + torch.rand(len(boxes), 1, 1, 1) - 0.5
    instances = Instances(size, pred_boxes=boxes, pred_masks=masks.clamp(0, 0.99))

    pasted = paste_masks(instances)
    assert pasted.equal(paste_masks_in_image(instances.pred_masks[:, 0], boxes, size).bool())
    for local, mask in zip(iterate_local_masks(instances), pasted, strict=True):
        expected = rle.encode(np.asfortranarray(mask.numpy(), np.uint8))
        assert local.encode(*size)["counts"] == expected["counts"].decode()
        assert (LocalMask.decode(expected).to_array(*size) == mask.numpy()).all()


def test_anchor_matcher_requires_background_iou_for_best_anchors():
    ious = torch.tensor([[0.1, 0.25, 0.0, 0.0], [0.0, 0.0, 0.35, 0.4]])
    assert AnchorMatcher()(ious)[1].tolist() == [0, 0, -1, 1]


def test_rpn_samples_no_anchor_in_batch_padding():
    rpn = instantiate(load_config(*tiny_configs.WATERMASK).model.proposal_generator)
    anchors = rpn.anchor_generator([torch.empty(1, 1, 32 >> i, 32 >> i) for i in range(5)])
    small = Instances((20, 40), gt_boxes=Boxes(torch.tensor([[0.0, 0, 30, 20]])))
    (labels,), _ = rpn.label_and_sample_anchors(anchors, [small])
    sampled = Boxes.cat(anchors).get_centers()[labels >= 0]
    assert len(sampled) == 256
    assert sampled.amax(0).round().tolist() == [60, 28]


def test_pooler_keeps_float32_boxes_with_bfloat16_features():
    features = torch.randn(1, 2, 8, 400).bfloat16()
    boxes, pooler = [Boxes(torch.tensor([[1301.0, 3, 1311, 20]]))], RoIAlignPooler(7, [4])
    assert pooler([features], boxes).equal(pooler([features.float()], boxes))


def test_resnet_trains_scales_but_not_statistics():
    model = resnet(18).train()
    model(torch.randn(2, 3, 32, 32))["res5"].sum().backward()
    assert model.res3[0].conv1.norm.weight.grad.abs().sum() > 0
    assert not model.res3[0].conv1.norm.running_mean.any()
    assert all(
        weight.grad is None for weight in [*model.stem.parameters(), *model.res2.parameters()]
    )


@torch.no_grad()
def test_multi_scale_testing_averages_probabilities():
    model = instantiate(load_config(*tiny_configs.UPERNET).model).eval()
    model.head.classifier[2].weight.normal_()
    image = np.random.randint(256, size=(50, 90, 3), dtype=np.uint8)

    def predict_probabilities(min_size, **options):
        request = InferenceMapper(min_size, 999, **options).prepare(image)
        return F.softmax(model([request])[0]["sem_seg"], dim=0)

    expected = (2 * predict_probabilities(64) + predict_probabilities(96)) / 3
    torch.testing.assert_close(predict_probabilities(64, scales=[1, 1, 1.5]), expected)


def test_cascade_weights_stage_losses_and_drops_ground_truth_proposals(datasets):
    cfg = load_config(*tiny_configs.CASCADE_VIT)
    model, batch = instantiate(cfg.model), next(iter(instantiate(cfg.dataloader.train)))[:1] * 2
    first, second, _ = model.roi_heads.stages
    # The deltas of class c move a box by c hundredths of its width; every prediction is class 5.
    predictor = first.box_predictor.requires_grad_(False)
    predictor.bbox_pred.weight.zero_()
    predictor.bbox_pred.bias.view(7, 4)[:, 0] = 0.1 * torch.arange(7)
    predictor.cls_score.bias[5] = 100

    def compute_losses(weights):
        torch.manual_seed(0)
        model.roi_heads.loss_weights = weights
        with EventStorage():
            return model(batch)

    weighted = compute_losses([1, 0.5, 0.25])
    predictor.losses = scored = mock.Mock(wraps=predictor.losses)
    second.label_and_sample_proposals = sampled = mock.Mock(wraps=second.label_and_sample_proposals)
    for name, loss in compute_losses([1, 1, 1]).items():
        weight = {"1": 0.5, "2": 0.25}.get(name[-1], 1)
        assert weighted[name].item() == pytest.approx(weight * loss.item())

    inputs, outputs = scored.call_args.args[1][0], sampled.call_args.args[0][0]
    ious = pairwise_iou(inputs.proposal_boxes, batch[0]["instances"].gt_boxes)
    is_ground_truth = (ious == 1).any(1)
    assert is_ground_truth.any()
    inputs = inputs[~is_ground_truth]
    expected, labels = inputs.proposal_boxes, inputs.gt_classes.where(inputs.gt_classes < 7, 5)
    expected.tensor[:, ::2] += (0.01 * labels * expected.tensor[:, ::2].diff()[:, 0])[:, None]
    expected.clip(inputs.image_size)
    torch.testing.assert_close(outputs.proposal_boxes.tensor, expected.tensor)


@torch.no_grad()
def test_atss_thresholds_final_score():
    model = instantiate(load_config(*tiny_configs.ATSS).model).eval()
    for layer in (model.head.class_logits, model.head.centredness):
        for parameter in layer.parameters():
            parameter.zero_()  # probabilities, and centredness, of 0.5
    request = [{"image": 255 * torch.rand(3, 64, 64)}]
    assert model(request)[0]["instances"].scores.max() == 0.25
    model.head.test_score_thresh = 0.4
    assert len(model(request)[0]["instances"]) == 0


def test_dice_loss_weights_present_classes_equally():
    targets = torch.tensor([[[0, 0, 0, 1, 255]]])
    logits = 99 * F.one_hot(torch.tensor([[[0, 0, 0, 0, 1]]]), 3).permute(0, 3, 1, 2).float()
    assert dice_loss(logits, targets) == pytest.approx((1 / 7 + 1) / 2)


@pytest.mark.parametrize(("injectors", "expected"), [(0, []), (1, [3]), (4, [0, 1, 2, 3])])
def test_slim_adapter_backpropagates_only_to_first_injector(injectors, expected):
    cfg = load_config(*tiny_configs.SLIM)
    cfg.model.backbone.num_injectors = injectors
    backbone, needs_gradient = instantiate(cfg.model.backbone), []
    for block in backbone.vit.blocks:
        block.register_forward_hook(lambda _, __, x: needs_gradient.append(x.requires_grad))
    maps = backbone(torch.randn(1, 3, 40, 70))
    sum(level.square().sum() for level in maps.values()).backward()
    assert maps["res2"].shape == (1, 16, 10, 18)
    assert [index for index, needs in enumerate(needs_gradient) if needs] == expected
    assert all(weight.grad is not None for weight in backbone.parameters() if weight.requires_grad)
