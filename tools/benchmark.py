#!/usr/bin/env python
"""Measure the time and peak memory of configs and their baselines, on synthetic scenes."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the benchmarks package

from undersea.errors import exit_on_user_error, require_detectron2

with exit_on_user_error():
    require_detectron2()
    from benchmarks.speed.benchmark_config import BenchmarkConfig
    from benchmarks.speed.runner import TASKS, run_benchmark


def parse_size(text: str) -> tuple[int, int]:
    height, width = map(int, text.split("x"))
    return height, width


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add_count = partial(add, type=int, metavar="N")
    add("tasks", nargs="+", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    add("--config-file", nargs="+", default=["uiis/watermask_r50_1x"], help="names or paths")
    add("--set", nargs="+", default=[], dest="overrides", metavar="key=value", help="overrides")
    add("--size", type=parse_size, default="800x1333", help="of the images, as HEIGHTxWIDTH")
    add_count("--detections", dest="detection_count", default=100, help="per image, in inference")
    add_count("--foreground", dest="foreground_count", default=64, help="proposals per image")
    add_count("--images", dest="image_count", default=4, help="to load, evaluate or predict")
    add_count("--repeats", default=3, help="timed runs, after one to warm up; 0 times that one")
    add("--device", default="auto", help="cpu or cuda")
    add("--precision", default="auto", help="to time besides float32")
    add("--compile", action="store_true", help="in inference, also time a compiled backbone")
    add("--weights", type=Path, help="for photo and survey: a model file, if not the bundled one")
    add("--footage", type=Path, nargs="+", default=[], help="for photo and survey: input paths")
    add("--tile", type=int, help="for survey: passed to undersea predict")
    add("--yolo", help="for photo: a baseline such as yolo26s-seg.pt, if ultralytics is installed")
    return parser.parse_args()


if __name__ == "__main__":
    options = vars(parse_arguments())
    tasks, config_files = options.pop("tasks"), options.pop("config_file")
    with exit_on_user_error(), tempfile.TemporaryDirectory() as directory:
        options["scratch_directory"] = Path(directory)
        run_benchmark(
            tasks, [BenchmarkConfig(config_file, **options) for config_file in config_files]
        )
