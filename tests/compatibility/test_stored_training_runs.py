"""Interrupted training runs that commits 0f5b97a and 88d0fca wrote.

Each checkpoint is also its run's best, with a mask AP of 99 that no later step reaches.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from release_fixtures import assert_contains_items, extract_fixture, read_json

from undersea import train_net
from undersea.cli import main

CHECKPOINT_PATH = "run/checkpoint.pth"
# Muon orthogonalizes in bfloat16 or float32, depending on the CPU. Each relative tolerance is
# about ten times the difference between the two.
STATE_TOLERANCES = {
    "model": 4e-4,
    "average": 3e-4,
    "momentum": 7e-2,
    "exp_avg": 7e-3,
    "exp_avg_sq": 4e-4,
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def resume_train_net(tmp_path, monkeypatch):
    """Extract the run, and return a function that resumes it with the given arguments."""
    extract_fixture("train_net_0f5b97a", tmp_path)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))

    def run_train_net(arguments):
        monkeypatch.setattr(sys, "argv", ["train_net.py", "--resume", *arguments])
        train_net.main()

    return run_train_net


def read_arguments():
    """Return the run's arguments. Its config was removed; this one is equal under its overrides."""
    arguments = read_json("arguments.json")
    arguments[arguments.index("--config-file") + 1] = "uiis/watermask_slim_quick"
    return arguments


def read_metric(path, name):
    """Return the values of the metric ``name`` in a ``metrics.json``, by iteration."""
    records = map(json.loads, Path(path).read_text().splitlines())
    return {record["iteration"]: record[name] for record in records if name in record}


def sample_state(checkpoint):
    """Return up to 8 evenly spaced values of each tensor, grouped as in ``expected/state.npz``."""
    trainer_state = checkpoint["trainer"]
    states = {"model": checkpoint["model"], "average": trainer_state["hooks"]["WeightAverage"]}
    for name in ("momentum", "exp_avg", "exp_avg_sq"):
        parameter_states = trainer_state["optimizer"]["state"].items()
        states[name] = {index: state[name] for index, state in parameter_states if name in state}

    def sample_tensor(tensor):
        return tensor.flatten()[:: max(tensor.numel() // 8, 1)][:8].float()

    return {
        name: torch.cat([sample_tensor(tensors[key]) for key in sorted(tensors)]).numpy()
        for name, tensors in states.items()
    }


def assert_metric_matches(name, relative_tolerance):
    expected = read_metric("expected/metrics.json", name)
    assert read_metric("run/metrics.json", name) == pytest.approx(expected, rel=relative_tolerance)


def assert_run_continued(initial_checkpoint, step_count):
    """Assert that the optimizer counts all ``step_count`` steps and the best score is kept."""
    trainer_state = torch.load(CHECKPOINT_PATH)["trainer"]
    assert trainer_state["iteration"] == step_count - 1
    initial_state = initial_checkpoint["trainer"]
    np.testing.assert_equal(
        trainer_state["hooks"]["BestScore"], initial_state["hooks"]["BestScore"]
    )
    for index, initial in initial_state["optimizer"]["state"].items():
        state = trainer_state["optimizer"]["state"][index]
        assert state.keys() == initial.keys()
        if "exp_avg" in state:  # Muon does not count steps for its own parameters
            assert state["step"] == step_count


def assert_weights_equal(model_path, expected_weights):
    weights = safetensors.torch.load_file(model_path)
    torch.testing.assert_close(weights, dict(expected_weights), rtol=0, atol=0)


@pytest.mark.parametrize("config_source", ["name", "yaml"])
def test_train_net_resume_matches_recorded_steps(resume_train_net, config_source):
    initial_checkpoint = torch.load(CHECKPOINT_PATH)
    arguments = read_arguments()
    if config_source == "yaml":
        arguments[arguments.index("--config-file") + 1] = "run/config.yaml"
    resume_train_net(arguments)

    assert_run_continued(initial_checkpoint, step_count=6)
    average = initial_checkpoint["trainer"]["hooks"]["WeightAverage"]
    assert_weights_equal("run/model_best.safetensors", initial_checkpoint["model"] | average)
    assert_metric_matches("lr", 1e-6)
    assert_metric_matches("total_loss", 1e-4)
    expected_state = np.load("expected/state.npz")
    for name, actual in sample_state(torch.load(CHECKPOINT_PATH)).items():
        expected = expected_state[name]
        relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert relative_error < STATE_TOLERANCES[name], name


@pytest.mark.parametrize(
    "override", ["train.average_decay=0.9", "optimizer.lr=0.01", "train.max_iter=6"]
)
def test_train_net_resume_without_stored_override_is_refused(resume_train_net, override):
    arguments = read_arguments()
    arguments.remove(override)
    with pytest.raises(SystemExit, match=override):
        resume_train_net(arguments)


@pytest.mark.parametrize("commit", ["0f5b97a", "88d0fca"])
def test_train_command_resume_keeps_settings_and_best_model(commit, tmp_path):
    extract_fixture(f"fine_tuning_{commit}", tmp_path)
    initial_checkpoint, settings = torch.load(CHECKPOINT_PATH), read_json("run/undersea.json")
    main(["train", "data", "--output", "run", "--resume", "--device=cpu", "--precision=float32"])

    assert_run_continued(initial_checkpoint, step_count=4)
    assert_weights_equal("run/model.safetensors", initial_checkpoint["model"])
    assert_metric_matches("lr", 1e-6)
    names = {key: Path(settings[key]).name for key in ("data", "start")}  # without directories
    assert_contains_items(read_json("run/undersea.json"), settings | names)
