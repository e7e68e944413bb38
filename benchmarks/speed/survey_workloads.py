"""Survey workloads: the ``undersea`` command, its detector alone, and YOLO as a baseline."""

import contextlib
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from undersea.errors import InputError
from undersea.inference import ModelOptions, load_detector
from undersea.inference.backends.openvino_compiler import get_compile_options
from undersea.inference.backends.openvino_import import openvino
from undersea.inference.detector import MIN_STORED_SCORE
from undersea.media.images import read_image
from undersea.media.transforms import compute_resized_shape

from .benchmark_config import BenchmarkConfig
from .timing import Work

_UNDERSEA_COMMAND = sys.executable, "-c", "from undersea.cli import main; main()"


def prepare_predict_command(config: BenchmarkConfig) -> Work:
    """Prepare a run of ``undersea predict`` in a subprocess."""
    options = ["--device", config.device, "--precision", config.precision]
    if config.weights is not None:
        options += ["--weights", str(config.weights)]
    if config.tile is not None:
        options += ["--tile", str(config.tile)]

    def run_survey() -> None:
        with TemporaryDirectory(dir=config.scratch_directory) as output_directory:
            _run_command("predict", *config.footage, "--output", output_directory, *options)

    return run_survey


def prepare_startup(_: BenchmarkConfig) -> Work:
    return lambda: _run_command("--help")


def prepare_detector(config: BenchmarkConfig) -> Work:
    """Prepare a survey's detector on real photos, from arrays to box-relative masks."""
    options = ModelOptions(config.weights, device=config.device, precision=config.precision)
    model = load_detector(options)
    photos = [read_image(path) for path in config.find_photos()]
    pool = ThreadPoolExecutor(model.workers)
    return lambda: list(pool.map(model, photos, repeat(MIN_STORED_SCORE)))


def prepare_yolo(config: BenchmarkConfig) -> Work:
    """Prepare Ultralytics' YOLO with the same photos, OpenVINO settings and short side.

    Only its network is timed, without NMS or masks. Its licence is the AGPL, so it is optional.
    """
    os.environ["YOLO_OFFLINE"] = "true"  # disables its telemetry
    from ultralytics import YOLO

    photos = [read_image(path) for path in config.find_photos()]
    height, width = (
        32 * math.ceil(side / 32) for side in compute_resized_shape(photos[0].shape[:2], 384, 3072)
    )
    with contextlib.chdir(config.scratch_directory):
        path = YOLO(config.yolo).export(format="onnx", imgsz=(height, width), simplify=False)
        core = openvino.Core()
        model = core.compile_model(path, "CPU", get_compile_options(core, config.precision))
    thread_state = threading.local()

    def run_inference(image: np.ndarray) -> object:
        if not hasattr(thread_state, "request"):
            thread_state.request = model.create_infer_request()
        return thread_state.request.infer(cv2.dnn.blobFromImage(image, 1 / 255, (width, height)))

    pool = ThreadPoolExecutor(model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
    return lambda: list(pool.map(run_inference, photos))


def _run_command(*arguments: str | Path) -> None:
    result = subprocess.run([*_UNDERSEA_COMMAND, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"undersea {arguments[0]} failed: {result.stderr.strip()}")
