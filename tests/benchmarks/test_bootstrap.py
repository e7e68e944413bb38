"""Tests of the bootstrap confidence interval of the mIoU."""

import numpy as np
import pytest
from scipy.stats import bootstrap

from benchmarks.accuracy.bootstrap import bootstrap_miou, compute_image_overlaps
from helpers import tiny_configs
from undersea import load_config
from undersea.engine import train


def test_bootstrap_interval_matches_scipy():
    rng = np.random.default_rng(1)
    unions = rng.integers(1, 1000, (40, 3))
    overlaps = np.stack([rng.integers(unions), unions], axis=1)

    def compute_miou(images):
        intersections, unions = overlaps[images].sum(0)
        return 100 * (intersections / unions).mean()

    score, resampled_scores = bootstrap_miou(overlaps)
    expected = bootstrap(
        [np.arange(40)], compute_miou, vectorized=False, method="percentile", rng=rng
    )
    assert score == pytest.approx(compute_miou(np.arange(40)))
    assert np.percentile(resampled_scores, [2.5, 97.5]) == pytest.approx(
        expected.confidence_interval, abs=0.4
    )


@pytest.mark.usefixtures("datasets")
def test_image_overlaps_reproduce_evaluator_miou(tmp_path):
    config, overrides = tiny_configs.UPERNET
    cfg = load_config(config, [*overrides, f"train.output_dir={tmp_path}", "train.max_iter=2"])
    expected = train(cfg)["sem_seg"]["mIoU"]
    score, _ = bootstrap_miou(compute_image_overlaps(tmp_path / "model.safetensors", "suim_test"))
    assert score == pytest.approx(expected, abs=0.5)
