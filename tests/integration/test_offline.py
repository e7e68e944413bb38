"""The main jobs run with empty caches and without a network."""

import os
import socket
import subprocess
import sys

import pytest

from undersea.data.synthetic import write_synthetic_split

NETWORK_EXIT_CODE = 97
# The hook exits before the call is made, so that no `except` can hide an attempt.
PREAMBLE = f"""
import os, socket, sys, traceback

def exit_on_network_access(event, arguments):
    is_connection = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    if is_connection or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        traceback.print_stack()
        os._exit({NETWORK_EXIT_CODE})

sys.addaudithook(exit_on_network_access)
import undersea
from undersea.cli import main
"""


def run_without_network(code, directory):
    home = directory / "home"
    home.mkdir()
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("HF_", "XDG_")) and not key.lower().endswith("_proxy")
    }
    command = [sys.executable, "-c", PREAMBLE + code]
    with socket.socket() as closed_endpoint:  # bound but not listening, so it refuses connections
        closed_endpoint.bind(("127.0.0.1", 0))
        host, port = closed_endpoint.getsockname()
        environment |= {"HOME": str(home), "HF_ENDPOINT": f"http://{host}:{port}"}
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )


@pytest.mark.parametrize(
    ("code", "expected_file"),
    [
        ("main(['predict', 'data/val'])", "survey/report.html"),
        (
            "import cv2, glob\n"
            "result = undersea.Predictor()(cv2.imread(glob.glob('data/val/*')[0]))\n"
            "result['sem_seg'].numpy().tofile('logits')",
            "logits",
        ),
        ("main(['train', 'data', '--epochs', '1', '--size', '96'])", "output/train/scores.json"),
        ("main(['demo', '--steps', '1'])", "output/demo/survey/report.html"),
    ],
    ids=["predict", "Predictor", "train", "demo"],
)
@pytest.mark.slow
def test_job_makes_no_network_access(code, expected_file, tmp_path):
    for seed, (split, image_count) in enumerate([("train", 4), ("val", 2)]):
        write_synthetic_split(tmp_path / "data", split, image_count, seed, size=(96, 128))
    result = run_without_network(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / expected_file).stat().st_size > 0


def test_audit_hook_detects_download(tmp_path):
    result = run_without_network(
        "from undersea.model_zoo.hub import download_weights; download_weights('timm/x')", tmp_path
    )
    assert result.returncode == NETWORK_EXIT_CODE
