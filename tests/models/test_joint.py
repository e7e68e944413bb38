"""The bundled model's framework, and its training on partial labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.config import instantiate
from detectron2.utils.events import EventStorage
from torchvision.ops import nms

from helpers import tiny_configs
from undersea import Predictor, load_config
from undersea.checkpoint import describe_config, save_model
from undersea.data.scenes.scene import Scene, SceneObject
from undersea.geometry import LocalMask, Window
from undersea.modeling.joint.assignment import CellPredictions, assign_cells
from undersea.modeling.joint.batch import MAX_MASKS, collate_inputs


@pytest.fixture
def cfg():
    return load_config(*tiny_configs.JOINT)


def make_scene(labelled, with_mask=True):
    scene, window = Scene.create_empty(64, 96, 7), Window(20, 30, 36, 62)
    scene.image[window.to_slices()] = 255
    scene.unlabelled[labelled] = False
    mask = LocalMask.from_window(window) if with_mask else None
    scene.add(SceneObject(0, np.array(window.box, float), mask))
    return scene


def compute_losses(model, *scenes):
    with EventStorage():
        torch.manual_seed(0)
        return model([scene.to_input() for scene in scenes])


@pytest.mark.parametrize("stage", ["proposal_generator", "roi_heads.box_predictor"])
def test_unlabelled_class_is_not_trained_as_background(cfg, stage):
    model, empty = instantiate(cfg.model), Scene.create_empty(64, 96, 7)
    empty.unlabelled[[0, 4]] = False
    sum(compute_losses(model, empty).values()).backward()
    gradient = model.get_submodule(stage).classifier.bias.grad
    assert (gradient > 0).tolist() == [label in (0, 4) for label in range(7)]
    assert gradient.count_nonzero() == 2


def test_box_only_labels_give_zero_mask_and_cover_losses_and_finite_gradients(cfg):
    model = instantiate(cfg.model)
    losses = compute_losses(model, make_scene([0], with_mask=False), Scene.create_empty(64, 96, 7))
    assert losses["loss_mask"] == losses["loss_cover"] == losses["loss_cover_dice"] == 0
    assert losses["loss_dense_box"] > 0
    sum(losses.values()).backward()
    assert all(
        weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad
    )


@pytest.mark.parametrize("seed", range(5))
def test_assign_cells_matches_all_small_objects(seed):
    torch.manual_seed(seed)
    centres = torch.cartesian_prod(*[torch.arange(4.0, 160, 8)] * 2)
    points = torch.cartesian_prod(*[torch.arange(16.0, 160, 32)] * 2) + 8 * torch.rand(25, 2)
    half_sizes = 1 + 9 * torch.rand(25, 2)
    gt_boxes = torch.cat([points - half_sizes, points + half_sizes], dim=1)
    boxes = torch.cat([centres - 16, centres + 16], dim=1)
    cells = CellPredictions(torch.randn(1, 400, 1), boxes[None], centres, torch.full([400], 8))
    (is_matched,), (objects,), _ = assign_cells(cells, gt_boxes[None], torch.zeros(1, 25).long())
    assert set(objects[is_matched].tolist()) == set(range(25))
    assert (centres - points[objects])[is_matched].abs().max() < 10


@pytest.mark.slow
def test_joint_model_overfits_mask_and_class_map(cfg, tmp_path):
    model, scene = instantiate(cfg.model), make_scene(list(range(7)))
    scene.sem_seg[...] = np.where(scene.image[..., 0] > 0, 0, 7)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(110):
        optimizer.zero_grad()
        sum(compute_losses(model, scene).values()).backward()
        optimizer.step()
    path = tmp_path / "model.safetensors"
    save_model(model, describe_config(cfg, cfg.dataloader.class_names), path)

    predictor = Predictor(path, precision="float32")
    result = predictor(scene.image.repeat(2, 0).repeat(2, 1))
    gt_mask = torch.from_numpy(scene.image[..., 0].repeat(2, 0).repeat(2, 1) > 0)
    for mask in (result["instances"].pred_masks[0], result["sem_seg"].argmax(0) == 0):
        assert (mask & gt_mask).sum() / (mask | gt_mask).sum() > 0.7
    assert result["instances"].pred_classes[0] == 0
    assert predictor.metadata.stuff_classes == [*predictor.metadata.thing_classes, "water"]
    assert predictor.info.cover_class_names[0] == "reefs"


def make_random_scene(rng, height, width, object_count):
    scene = Scene.create_empty(height, width, 7)
    scene.image[...] = rng.integers(256, size=scene.image.shape)
    scene.unlabelled[rng.random(7) < 0.5] = False
    for _ in range(object_count):
        top, left = rng.integers([height - 24, width - 24]).tolist()
        mask = LocalMask.from_pixels(rng.random(rng.integers(8, 24, 2)) < 0.8, top, left)
        box = np.array(mask.window.box, float)
        scene.add(SceneObject(int(rng.integers(7)), box, mask if rng.random() < 0.8 else None))
    return scene


@pytest.mark.parametrize("seed", range(4))
def test_collate_inputs_preserves_objects_and_masks(seed):
    rng = np.random.default_rng(seed)
    shapes = [(50, 70, 0), (64, 40, 5), (61, 96, 60)]
    inputs = [make_random_scene(rng, *shape).to_input() for shape in shapes]
    batch = collate_inputs(inputs, 7)
    for index, (sample, (height, width, count)) in enumerate(zip(inputs, shapes, strict=True)):
        instances, bits = sample["instances"], batch.mask_bits[index]
        assert batch.boxes[index, :count].equal(instances.gt_boxes.tensor)
        assert batch.classes[index].tolist() == instances.gt_classes.tolist() + [-1] * (60 - count)
        assert (bits >= 0).sum() == min(instances.gt_has_mask.sum(), MAX_MASKS)
        for row in (bits >= 0).nonzero()[:, 0]:
            unpacked = (batch.mask_planes[index, :height, :width] >> bits[row]) & 1
            assert unpacked.bool().equal(instances.gt_masks.tensor[row])
    assert not batch.is_labelled_at(torch.tensor([[[90.0, 10]]] * 3))[:2].any()  # in the padding


def test_dense_losses_ignore_padding_objects(cfg):
    model, rng = instantiate(cfg.model).eval(), np.random.default_rng(0)
    batch = collate_inputs([make_random_scene(rng, 64, 96, 4).to_input()], 7)
    padded = replace(
        batch,
        boxes=F.pad(batch.boxes, (0, 0, 0, 3)),
        classes=F.pad(batch.classes, (0, 3), value=-1),
        mask_bits=F.pad(batch.mask_bits, (0, 3), value=-1),
    )
    expected, actual = model(batch), model(padded)
    for name in ("loss_dense_cls", "loss_dense_box"):
        assert actual[name] == expected[name] > 0


@pytest.mark.parametrize("seed", range(3))
def test_training_proposals_match_torchvision_nms(cfg, seed):
    torch.manual_seed(seed)
    generator, corners = instantiate(cfg.model).proposal_generator, 40 * torch.rand(1, 90, 2)
    boxes = torch.cat([corners, corners + 20 + 4 * torch.rand(1, 90, 2)], dim=2)
    cells = CellPredictions(torch.randn(1, 90, 1), boxes, corners[0], torch.ones(90))
    batch = collate_inputs([Scene.create_empty(64, 64, 7).to_input()], 7)
    actual, is_valid = generator.select_training_proposals(cells, batch)
    expected = boxes[0, nms(boxes[0], cells.logits.flatten(), 0.7)[:16]]
    assert actual[is_valid].equal(expected)


def test_cover_loss_penalizes_exclusive_class_outside_boxes(cfg):
    head, scene = instantiate(cfg.model).cover_head, Scene.create_empty(64, 96, 7)
    scene.unlabelled[[0, 4]] = False
    scene.add(SceneObject(4, np.array([0.0, 0, 48, 64]), None))
    head.forward = lambda _: torch.zeros(1, 8, 16, 24)
    losses = head.compute_partial_losses([], collate_inputs([scene.to_input()], 7))
    # Half of the pixels are not a diver, to which uniform logits give a probability of 1/8.
    assert losses["loss_cover_absent"].item() == pytest.approx(-np.log(7 / 8) / 2)
