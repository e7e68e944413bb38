"""Temporal rescoring keeps low-confidence fish and drops false positives."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from helpers.synthetic_media import encode_video, read_csv_rows
from undersea.inference import ModelInfo, Prediction
from undersea.survey.temporal_rescoring import _compute_median

SEABED = cv2.resize(np.random.default_rng(0).integers(40, 120, (24, 120), np.uint8), (960, 192))


class ScriptedDetector:
    """Returns the box and score in ``script`` for the frame index that a grey patch encodes."""

    info, workers = ModelInfo("scripted", "0", ["fish"], [1], 1), 1

    def __init__(self, script):
        self.script = script

    def __call__(self, image, min_score):
        left, score = self.script[round(image[:4, :4].mean() / 12)]
        arrays = np.array([[left, 80, left + 24, 92]]), np.array([score]), np.array([0])
        return Prediction(*arrays, np.ones((1, 8, 8))) if score else Prediction()


@pytest.fixture
def count_fish(survey, tmp_path):
    def run_survey(script, is_visible=True, pan=0, **options):
        images = []
        for index, (left, _) in enumerate(script):
            image = cv2.cvtColor(SEABED[:, pan * index :][:, :320], cv2.COLOR_GRAY2BGR)
            if is_visible:
                image[80:92, left : left + 24] = 200
            image[:8, :8] = 12 * index
            images.append(image)
        path = encode_video(tmp_path / "a.mp4", images, rate=2)
        directory = survey(f"out{len(options)}", path, detector=ScriptedDetector(script), **options)
        return [int(row["count_fish"]) for row in read_csv_rows(directory / "counts.csv")]

    return run_survey


def test_low_confidence_moving_fish_is_counted(count_fish):
    script = [(10 + 28 * index, 0.4) for index in range(10)]
    assert count_fish(script) == [1] * 10
    assert count_fish(script, single_frames=True) == [0] * 10


def test_moving_fish_is_counted_with_maxn_thresholds(count_fish, monkeypatch):
    monkeypatch.setattr(
        ScriptedDetector, "info", replace(ScriptedDetector.info, maxn_thresholds=[0.6])
    )
    assert count_fish([(10 + 28 * index, 0.5) for index in range(10)]) == [1] * 10


def test_single_frame_debris_is_not_counted(count_fish):
    script = [(10 + 28 * index, 0.6 if index == 5 else 0) for index in range(10)]
    assert (sum(count_fish(script)), sum(count_fish(script, single_frames=True))) == (0, 1)


def test_static_false_positive_is_not_counted(count_fish):
    script = [(100, 0.8 if index == 5 else 0.2) for index in range(10)]
    assert count_fish(script, is_visible=False) == [0] * 10


def test_resting_fish_is_counted_through_score_dip(count_fish):
    assert count_fish([(100, 0.3 if index == 5 else 0.7) for index in range(10)]) == [1] * 10


def test_moving_camera_keeps_model_scores(count_fish):
    script = [(10 + 28 * index, 0.8 if index == 5 else 0.4) for index in range(10)]
    assert count_fish(script, pan=30) == [0] * 5 + [1] + [0] * 4


@pytest.mark.parametrize("image_count", [4, 7, 12])
def test_compute_median_matches_sorting(image_count):
    images = np.random.randint(256, size=(image_count, 5, 6), dtype=np.uint8)
    assert (_compute_median(list(images)) == np.sort(images, axis=0)[image_count // 2]).all()
