"""A model file's count thresholds, in the scores of every type of detector."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.config import instantiate

from helpers import tiny_configs
from undersea import load_config
from undersea.checkpoint import describe_config, load_model, save_model
from undersea.modeling.introspection import limit_detections, predict_compact
from undersea.score_scale import shift_thresholds


def detect_objects(model, min_score):
    limit_detections(model, min_score, 1000)
    image = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype="uint8")
    )
    with torch.no_grad():
        return predict_compact(model, [{"image": image}])[0]["instances"]


@pytest.mark.parametrize("config_name", ["JOINT", "SLIM", "CASCADE_VIT", "ATSS"])
def test_count_thresholds_are_shifted_to_half_exactly_once(config_name, tmp_path):
    cfg, path = load_config(*getattr(tiny_configs, config_name)), tmp_path / "model.safetensors"
    if config_name == "JOINT":  # untrained, it would propose nothing
        cfg.model.proposal_generator.min_score = 0
    model = instantiate(cfg.model).eval()
    unshifted = detect_objects(model, 0)
    thresholds = [0.99] * 7
    for label in unshifted.pred_classes.unique().tolist()[:2]:
        thresholds[label] = unshifted.scores[unshifted.pred_classes == label].mean().item() * 0.9999
    description = describe_config(cfg, cfg.dataloader.class_names)
    save_model(model, replace(description, count_thresholds=thresholds), path)
    save_model(*load_model(path), path)  # as `undersea convert` does

    logits = unshifted.scores.logit() - torch.tensor(thresholds).logit()[unshifted.pred_classes]
    expected = logits[logits > 0].sigmoid().sort(descending=True).values
    assert 0 < len(expected) < len(unshifted)
    for loaded in (copy.deepcopy(load_model(path)[0]), load_model(path, cfg)[0]):
        torch.testing.assert_close(detect_objects(loaded, 0.5).scores, expected)


@pytest.mark.parametrize(
    ("stored", "expected"), [([0.2, 0.5], []), ([0.8, 0.5], [16 / 17, 0.5]), ([], [0.8, 0.5])]
)
def test_shift_thresholds_preserves_stored_maxn_thresholds(stored, expected):
    shifted = shift_thresholds([0.2, 0.5], stored)
    assert shifted == {"count_thresholds": [0.5, 0.5], "maxn_thresholds": pytest.approx(expected)}
    assert shift_thresholds(**shifted)["maxn_thresholds"] == pytest.approx(expected)
