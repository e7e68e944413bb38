"""Resuming training after signals, crashes and a full disk, in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from helpers import tiny_configs
from helpers.label_writers import make_scenes, write_coco
from undersea import Predictor
from undersea.engine.trainer import Trainer
from undersea.finetune import fine_tune

TRAIN_NET = Path(__file__).parents[2] / "tools/train_net.py"
EPOCHS, STEPS = 3, 12  # with an evaluation every four steps

# Runs the command, and injects a fault before a given call of a function.
PROGRAM = """
import os, resource, sys, torch
from undersea.cli import main
from undersea.engine import checkpointer
from undersea.engine.evaluation import Scorer
from undersea.engine.trainer import Trainer

def send_signal(number):
    return lambda *_: os.kill(os.getpid(), number)

def kill_during_write(_, file):
    os.write(file.fileno(), b"PK, half of a checkpoint")
    send_signal(9)()

def limit_file_size(*_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

owner, name, call_number, fault = eval(sys.argv.pop(1))
original, calls = getattr(owner, name), []

def replacement(*arguments):
    calls.append(None)
    if len(calls) == call_number:
        fault(*arguments)
    return original(*arguments)

setattr(owner, name, replacement)
main()
"""
# The injected fault, the exit status, the saved step count, and the expected text in stderr.
FAULTS = {
    "ctrl-c": ("Trainer, '_update_weights', 6, send_signal(2)", 130, 6, "--resume"),
    "sigterm while scoring": ("Scorer, '__call__', 2, send_signal(15)", 143, 8, "--resume"),
    "kill while saving": ("torch, 'save', 3, kill_during_write", -9, 4, ""),
    "kill before the best model": ("checkpointer, 'save_model', 1, send_signal(9)", -9, 4, ""),
    "full disk": ("Trainer, '_update_weights', 6, limit_file_size", 1, 4, "checkpoint.pth"),
}


@pytest.fixture
def data_directory(tmp_path):
    write_coco(tmp_path / "data/train.json", tmp_path / "data/train", make_scenes(0, 8))
    write_coco(tmp_path / "data/val.json", tmp_path / "data/val", make_scenes(1, 2)[1:])
    return tmp_path / "data"


def load_trainer_state(run_directory):
    return torch.load(run_directory / "checkpoint.pth")["trainer"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_resume_continues_after_fault(
    fault, data_directory, initial_weights, tmp_path, monkeypatch
):
    (code, status, saved_step_count, message), run_directory = FAULTS[fault], tmp_path / "run"
    arguments = [
        "train",
        data_directory,
        "--from",
        initial_weights,
        "--epochs",
        str(EPOCHS),
        "--output",
        run_directory,
    ]
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, code, *arguments], capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    before = load_trainer_state(run_directory)
    assert before["iteration"] + 1 == saved_step_count

    rates, update_weights = [], Trainer._update_weights

    def record_rate(trainer, *arguments):
        rates.append(trainer.optimizer.param_groups[0]["lr"])
        update_weights(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_update_weights", record_rate)
    # All later scores are lower, so the best model is the one from before the fault.
    monkeypatch.setattr(
        "undersea.engine.evaluation.Scorer.__call__", lambda *_: {"segm": {"AP": -1}}
    )
    fine_tune(data_directory, run_directory, resume=True)
    after = load_trainer_state(run_directory)
    assert rates == pytest.approx(
        [1e-3 * (1 - step / STEPS) for step in range(saved_step_count, STEPS)]
    )
    assert max(entry["step"] for entry in after["optimizer"]["state"].values()) == STEPS
    assert after["hooks"]["BestScore"]["step"] == before["hooks"]["BestScore"]["step"] == 4
    assert Predictor(run_directory / "model.safetensors").metadata.thing_classes[2] == "fish"


def test_nan_loss_error_names_images_and_keeps_checkpoint(
    data_directory, initial_weights, tmp_path, monkeypatch
):
    update_weights = Trainer._update_weights

    def inject_nan(trainer, batch, data_time):
        if trainer.completed_steps == 5:
            batch[0]["image"] = batch[0]["image"] * torch.nan
        update_weights(trainer, batch, data_time)

    monkeypatch.setattr(Trainer, "_update_weights", inject_nan)
    with pytest.raises(FloatingPointError, match=r"step 6, on .*épave \d\.png, .*épave \d\.png"):
        fine_tune(data_directory, tmp_path / "run", start=initial_weights, epochs=EPOCHS)
    checkpoint = torch.load(tmp_path / "run/checkpoint.pth")
    assert checkpoint["trainer"]["iteration"] == 3
    assert all(tensor.isfinite().all() for tensor in checkpoint["model"].values())


def test_nan_gradient_does_not_update_weights():
    class Model(torch.nn.Linear):
        def forward(self, _):
            return {"loss": (0 * self.weight).sum().sqrt()}

    model = Model(1, 1)
    trainer = Trainer(model, [[{"file_name": "a.jpg"}]], torch.optim.SGD(model.parameters()))
    with pytest.raises(FloatingPointError, match=r"a\.jpg"):
        trainer.run_step()
    assert model.weight.isfinite()


@pytest.mark.parametrize(
    ("options", "send"),
    [(["dataloader.train.num_workers=1"], os.killpg), (["--num-gpus", "2"], os.kill)],
    ids=["the group, with a worker", "the launcher of two"],
)
@pytest.mark.slow
def test_train_net_saves_checkpoint_on_sigterm(options, send, datasets, tmp_path):
    name, overrides = tiny_configs.WATERMASK_VIT
    settings = ["train.max_iter=9999", "train.eval_period=0", "train.log_period=1"]
    command = [sys.executable, TRAIN_NET, "--config-file", name, f"train.output_dir={tmp_path}"]
    metrics_path = tmp_path / "metrics.json"
    with subprocess.Popen(
        [*command, *overrides, *settings, *options], start_new_session=True
    ) as process:
        try:
            while process.poll() is None and not (
                metrics_path.exists() and metrics_path.stat().st_size
            ):
                time.sleep(0.05)
            send(process.pid, signal.SIGTERM)
            assert process.wait(60) == 143
        finally:
            process.kill()
    last_iteration = json.loads(metrics_path.read_text().splitlines()[-1])["iteration"]
    assert load_trainer_state(tmp_path)["iteration"] >= last_iteration
