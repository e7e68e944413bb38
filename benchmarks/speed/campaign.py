"""Measure the planning, the cluster and the exports of a large campaign.

Run it from the repository's root, as in ``python -m benchmarks.speed.campaign writer``.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import av
import cv2
import numpy as np
import psutil
from distributed import Client

import undersea
from undersea.inference import ModelInfo, Prediction
from undersea.survey import api

_UNDERSEA_COMMAND = sys.executable, "-c", "from undersea.cli import main; main()"
_FPS = 2


class StubDetector:
    """Returns a grid of drifting fish and a class map, like the bundled model, in no time."""

    workers = 1

    def __init__(self, fish_count: int, has_class_map: bool = True) -> None:
        self.fish_count = fish_count
        classes = ["fish", "reef", "water"] if has_class_map else ["fish"]
        ids = list(range(1, len(classes) + 1))
        self.info = ModelInfo("stub", "0" * 12, classes, ids, 1, has_class_map=has_class_map)

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        rng = np.random.default_rng(int(image[::16, ::16].sum()))
        column_count = int(np.ceil(self.fish_count**0.5))
        cell = np.array(image.shape[1::-1]) / column_count
        cells = np.stack(np.divmod(np.arange(self.fish_count), column_count), 1)
        corners = (cells + rng.uniform(0, 0.3, cells.shape)) * cell
        boxes = np.hstack([corners, corners + np.minimum(0.6 * cell, 16)]).astype(np.float32)
        mask = cv2.circle(np.zeros((28, 28), np.float32), (14, 14), 13, (1,), -1)
        scores = np.sort(rng.uniform(0.5, 1, self.fish_count))[::-1]
        logits = rng.normal(size=(3, 6, 10)).astype(np.float32)
        return Prediction(
            boxes,
            scores,
            np.zeros(self.fish_count, np.int64),
            np.repeat(mask[None], self.fish_count, 0),
            logits if self.info.has_class_map else None,
        )


def write_video(path: Path, frame_count: int, size: tuple[int, int], start: datetime) -> None:
    """Write a fixed camera's view of a texture, with one frame for each sample."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(int(start.timestamp()))
    texture = cv2.resize(rng.integers(200, size=(18, 32, 3), dtype=np.uint8), size)
    with av.open(str(path), "w") as container:
        container.metadata["creation_time"] = start.isoformat()
        stream = container.add_stream("mpeg4", _FPS)
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(frame_count):
            image = texture + np.uint8(index % 32)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())


@contextmanager
def start_cluster(directory: Path) -> Iterator[str]:
    """Start a scheduler and one worker, each in its own process, and yield the address."""
    dask, scheduler_file = (sys.executable, "-m", "dask"), directory / "scheduler.json"
    common = "--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", str(scheduler_file)
    commands = (
        [*dask, "scheduler", *common, "--port", "0", "--dashboard-address", "127.0.0.1:0"],
        [*dask, "worker", *common, "--nthreads", "1", "--no-nanny", "--memory-limit", "0"],
    )
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(scheduler_file=str(scheduler_file)) as client:
            client.wait_for_workers(1)
            address = client.scheduler.address
        yield address
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()


def get_children_cpu_seconds() -> float:
    """Return the CPU time of this process's finished and running child processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return usage.ru_utime + usage.ru_stime + running


def time_command(*arguments: str | Path) -> tuple[float, float]:
    """Run ``undersea``, and return the elapsed time and the CPU time of all child processes."""
    start, start_cpu = time.perf_counter(), get_children_cpu_seconds()
    subprocess.run([*_UNDERSEA_COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start, get_children_cpu_seconds() - start_cpu


def measure_plan(directory: Path, options: argparse.Namespace) -> None:
    """Time a dry run of stereo deployments with four chapters for each camera."""
    rows = ["deployment,path,start,end"]
    for index in range(options.deployments):
        rows.append(f"{index},cards/{index},0:00:02,0:00:14")
        for camera, side in enumerate("LR"):
            for chapter in range(4):
                start = datetime(2024, 5, 1) + timedelta(seconds=300 * index + 4 * chapter + camera)
                path = directory / f"cards/{index}/{side}/MAH{4 * index + chapter:05}.MP4"
                write_video(path, 4 * _FPS, (64, 48), start)
    (sheet := directory / "sheet.csv").write_text("\n".join(rows))
    seconds, cpu = time_command("predict", directory / "cards", "--deployments", sheet, "--dry-run")
    print(f"{options.deployments} deployments: {seconds:.1f} s, {cpu:.1f} s of CPU")


def measure_overhead(directory: Path, options: argparse.Namespace) -> None:
    """Compare the bundled model on one local worker with a local run, in alternation."""
    for repeat in range(options.repeats):
        arguments = "predict", *options.footage, "--output"
        local = time_command(*arguments, directory / f"local{repeat}")
        with start_cluster(directory) as address:
            remote = time_command(*arguments, directory / f"remote{repeat}", "--scheduler", address)
        for name, first, second in zip(("elapsed", "CPU"), local, remote, strict=True):
            print(f"{name}: local {first:.1f} s, cluster {second:.1f} s, {second / first - 1:+.1%}")


def measure_idle(directory: Path, options: argparse.Namespace) -> None:
    """Measure the CPU time that a scheduler and a worker use without any job."""
    with start_cluster(directory):
        start = get_children_cpu_seconds()
        time.sleep(seconds := 10)
        print(f"idle: {(get_children_cpu_seconds() - start) / seconds:.1%} of one core")


def measure_writer(directory: Path, options: argparse.Namespace) -> None:
    """Measure the client's CPU time to receive, store, rescore and track each frame."""
    write_video(video := directory / "a.mp4", options.frames, (256, 144), datetime(2024, 5, 1))
    run_model = api.run_model

    def run_model_timed(*arguments: Any) -> None:
        start = time.process_time()
        run_model(*arguments)
        rate = options.frames / (time.process_time() - start)
        print(f"{fish_count} fish a frame: {rate:,.0f} frames per second of the writer's CPU time")

    with start_cluster(directory) as address, patch.object(api, "run_model", run_model_timed):
        for fish_count in options.fish:
            detector, output = StubDetector(fish_count), directory / f"survey{fish_count}"
            undersea.predict(video, output, detector=detector, scheduler=address, progress=False)


def measure_report(directory: Path, options: argparse.Namespace) -> None:
    """Time ``report`` at 100 and 1,000 detections a frame, with cover from their masks."""
    write_video(video := directory / "a.mp4", 40, (1280, 720), datetime(2024, 5, 1))
    for fish_count in (100, 1000):
        detector, output = (
            StubDetector(fish_count, has_class_map=False),
            directory / str(fish_count),
        )
        undersea.predict(video, output, detector=detector, tile=0, progress=False)
        start = time.process_time()
        undersea.report(output, threshold=0.51)
        print(f"{fish_count} detections a frame: {time.process_time() - start:.2f} s of CPU")


def main() -> None:
    tasks = measure_plan, measure_overhead, measure_idle, measure_writer, measure_report
    by_name = {task.__name__.removeprefix("measure_"): task for task in tasks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=by_name)
    parser.add_argument("--deployments", type=int, default=300, help="for plan")
    parser.add_argument("--footage", type=Path, nargs="+", default=[], help="for overhead")
    parser.add_argument("--repeats", type=int, default=1, help="for overhead")
    parser.add_argument("--frames", type=int, default=4096, help="for writer")
    parser.add_argument("--fish", type=int, nargs="+", default=[5, 50], help="for writer")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        by_name[options.task](Path(directory), options)


if __name__ == "__main__":
    main()
