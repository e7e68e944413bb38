"""Comparisons that the parity tests share."""

import contextlib

import numpy as np
import torch
from detectron2.structures import Boxes

from vit_uwa.high_frequency import extract_high_frequencies
from watermask.dsgat import find_farthest_neighbours


def assert_near(actual, expected, tolerance):
    actual = actual.detach().cpu().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def unpack_masks(packed, width):
    return torch.from_numpy(np.unpackbits(packed, axis=-1, count=width)).bool()


def to_input(bgr):
    return {"image": torch.from_numpy(bgr[:, :, ::-1].copy()).permute(2, 0, 1)}


@contextlib.contextmanager
def record_outputs(**modules):
    """Yield a dict of each module's latest output, and under ``<name>_in`` its inputs."""
    recorded = {}

    def copy_tensor(value):
        return value.detach().clone() if torch.is_tensor(value) else value

    def make_hook(name):
        return lambda _, inputs, output: recorded.update(
            {name: copy_tensor(output), f"{name}_in": list(map(copy_tensor, inputs))}
        )

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(make_hook(name)))
        yield recorded


def assert_same_proposals(proposals, expected, score_tolerance):
    """Compare proposals as sets, since those whose scores nearly tie may swap."""
    boxes = proposals.proposal_boxes.tensor
    assert len(boxes) == len(expected["proposals"])
    distances = torch.cdist(torch.from_numpy(expected["proposals"]), boxes, p=torch.inf)
    gaps, nearest = distances.min(dim=1)
    assert gaps.max() <= 1e-2
    assert len(nearest.unique()) == len(boxes)
    scores = proposals.objectness_logits[nearest].sigmoid()
    assert_near(scores, expected["proposal_scores"], score_tolerance)


def assert_same_detections(instances, expected):
    assert instances.pred_classes.tolist() == expected["labels"].tolist()
    assert_near(instances.pred_boxes.tensor, expected["boxes"], 1e-2)
    assert_near(instances.scores, expected["scores"], 1e-4)


@torch.no_grad()
def assert_backbone_matches(backbone, images, expected, step):
    """Compare all of a fixture's arrays for a ViT-UWA, at every ``step``-th channel."""
    blocks, extractors = backbone.vit.blocks, backbone.extractors
    with record_outputs(
        detail=backbone.detail,
        injector=backbone.injectors[0],
        block=blocks[0],
        **{f"stage{i + 1}": extractors[last] for i, last in enumerate((0, 1, 2, 5))},
    ) as recorded:
        outputs = list(backbone(images).values())

    actual_arrays = {
        "high_freq": extract_high_frequencies(images, 0.25)[0, :, ::3, ::3],
        "vit_tokens0": recorded["injector_in"][0][0, :, ::step],
        "injected1": recorded["injector"][0, :, ::step],
        "block0": recorded["block"][0, :, ::step],
    }
    for i, (detail, output) in enumerate([(4, 3), (2, 2), (1, 1), (1, 1)]):
        actual_arrays[f"dam{i + 1}"] = recorded["detail"][i][0, ::step, ::detail, ::detail]
        actual_arrays[f"vit_tokens{i + 1}"] = recorded[f"stage{i + 1}_in"][0][0, :, ::step]
        actual_arrays[f"detail_tokens{i + 1}"] = recorded[f"stage{i + 1}"][0, ::5, ::step]
        actual_arrays[f"out{i + 1}"] = outputs[i][0, ::step, ::output, ::output]
    for name, value in actual_arrays.items():
        assert_near(value, expected[name], 1e-4)


def predict_mask_logits(heads, features, boxes, labels):
    """Return WaterMask's three predictions, for a list of each image's ``boxes``."""
    levels = [features[name] for name in heads.mask_in_features]
    boxes = [Boxes(torch.as_tensor(image_boxes)) for image_boxes in boxes]
    pooled = heads.mask_pooler(levels, boxes)
    return heads.mask_head.layers(pooled, levels[0], boxes, torch.as_tensor(labels))


def assert_dsgat_matches(recorded, expected):
    nodes = recorded["nodes"].relu()
    assert_near(recorded["dsgat_in"][0][0, ::16, ::2, ::2], expected["dsgat_in"], 1e-4)
    assert_near(nodes[0, ::16], expected["dsgat_nodes"], 1e-4)
    neighbours = find_farthest_neighbours(nodes.flatten(2).mT, 11)[0].sort().values
    assert (neighbours.numpy() == expected["dsgat_neighbours"]).all(1).mean() >= 0.98
    assert_near(recorded["to_map_in"][0][0, ::16], expected["dsgat_graph_out"], 2e-3)
    assert_near(recorded["dsgat"][0, ::16, ::2, ::2], expected["dsgat_out"], 2e-3)
