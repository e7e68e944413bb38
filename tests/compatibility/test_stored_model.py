"""A model file of format 3 that commit 0f5b97a wrote."""

import cv2
import numpy as np
import pytest
from release_fixtures import (
    assert_model_reproduces_survey,
    extract_fixture,
    read_json,
    subtract_logits,
)

import undersea
from undersea.cli import main

COUNT_THRESHOLDS = [0.35, 0.45, 0.55]


@pytest.fixture(autouse=True)
def _extract_model(tmp_path, monkeypatch):
    extract_fixture("model_0f5b97a", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_predictor_matches_recorded_outputs():
    options = {"score_threshold": 0.05, "remove_duplicates": False, "precision": "float32"}
    predictor = undersea.Predictor("model.safetensors", device="cpu", **options)
    outputs, expected = predictor(cv2.imread("image.png")), np.load("expected/predictor.npz")
    # The recorded scores are not shifted, so their order differs.
    distances = abs(outputs["instances"].pred_boxes.tensor.numpy() - expected["boxes"][:, None])
    is_other_class = outputs["instances"].pred_classes.numpy() != expected["labels"][:, None]
    instances = outputs["instances"][(distances.sum(2) + is_other_class).argmin(1)]
    assert instances.pred_classes.tolist() == expected["labels"].tolist()
    labels = np.where(expected["labels"] < 3, expected["labels"], 0)  # a species is a fish
    scores = subtract_logits(expected["scores"], np.take(COUNT_THRESHOLDS, labels))
    np.testing.assert_allclose(instances.scores, scores, atol=1e-4)
    np.testing.assert_allclose(instances.pred_boxes.tensor, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(outputs["sem_seg"][:, ::8, ::8], expected["sem_seg"], atol=1e-3)
    assert (instances.pred_masks.numpy() != expected["masks"]).sum() <= 4


def test_predictor_metadata_has_stored_classes_and_thresholds():
    metadata = undersea.Predictor("model.safetensors", device="cpu").metadata
    assert metadata.stuff_classes == ["fish", "crab", "récif", "water"]
    assert metadata.thing_classes == [*metadata.stuff_classes, "Chromis viridis", "Coris julis"]
    assert metadata.class_ids == [3, 5, 8, 4, 6, 7]
    assert metadata.count_thresholds == [0.5] * 3
    expected = subtract_logits([0.4, 0.6, 0.7], COUNT_THRESHOLDS)
    assert metadata.maxn_thresholds == pytest.approx(expected)


def test_predict_with_model_file_matches_recorded_survey():
    assert_model_reproduces_survey("model.safetensors", "expected/safetensors")


def test_evaluate_excludes_stored_training_image():
    """The model file lists the hash of image 1, and not that of image 2."""
    main(["evaluate", "labels", "--weights", "model.safetensors", "--output", "evaluation"])
    predictions = read_json("evaluation/predictions.json")
    assert {prediction["image_id"] for prediction in predictions} == {2}
