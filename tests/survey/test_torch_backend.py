"""Surveys with models that run in PyTorch."""

import json
import signal
import subprocess
import sys
import time

import cv2
import pytest
from detectron2.config import instantiate

from helpers import tiny_configs
from helpers.synthetic_media import read_csv_cells, read_output_files
from undersea import Predictor, load_config, predict
from undersea.checkpoint import describe_config, save_model


@pytest.mark.slow
def test_semantic_model_reports_cover(footage, tmp_path):
    cfg, weights = load_config(*tiny_configs.UPERNET), tmp_path / "model.safetensors"
    model = instantiate(cfg.model)
    model.head.classifier[2].weight.data.normal_()
    save_model(model, describe_config(cfg, cfg.dataloader.class_names), weights)
    labels = Predictor(weights)(cv2.imread(str(footage / "a/=1+1.png")))["sem_seg"].argmax(0)

    predict(footage, tmp_path / "reference", weights=weights)
    predict(footage / "a", tmp_path / "tiled", weights=weights, tile=64)
    header, _, untiled, *_ = read_csv_cells(tmp_path / "reference/counts.csv")
    assert header[6:8] == ["cover_water", "cover_divers"]
    expected = 100 * labels.flatten().bincount(minlength=8) / labels.numel()
    assert [float(cell) for cell in untiled[6:-2]] == pytest.approx(expected.tolist(), abs=1e-3)
    assert sum(map(float, read_csv_cells(tmp_path / "tiled/counts.csv")[1][6:-2])) == pytest.approx(
        100, abs=1e-3
    )
    assert not (tmp_path / "reference/maxn.csv").exists()


@pytest.mark.slow
def test_killed_process_resumes_with_identical_outputs(footage, tmp_path):
    cfg = load_config(*tiny_configs.WATERMASK_VIT)
    cfg.model.proposal_generator.post_nms_topk = [3, 3]
    weights = tmp_path / "model.safetensors"
    save_model(instantiate(cfg.model), describe_config(cfg, list("abcdefg")), weights)
    options = {"weights": weights, "threshold": 0.1, "fps": 8.0, "precision": "float32"}
    flags = [f"--{name}={value}" for name, value in options.items()]

    command = [sys.executable, "-c", "from undersea.cli import main; main()", "predict", footage]
    with subprocess.Popen([*command, *flags, "--output", tmp_path / "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed/overlays/a/x.png.jpg").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed/counts.csv").exists()

    for name in ("killed", "reference"):
        predict(footage, tmp_path / name, **options)
    assert json.loads((tmp_path / "reference/annotations.json").read_text())["annotations"]
    assert read_output_files(tmp_path / "killed") == read_output_files(tmp_path / "reference")
