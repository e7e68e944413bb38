"""Measure the time and peak memory of a piece of work, and compare candidates."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from detectron2.utils.env import seed_all_rng

from .benchmark_config import BenchmarkConfig

_CALL_REPEATS = 5

Work = Callable[[], object]
Workload = Callable[[BenchmarkConfig], Work]  # does the setup, which is not timed


class Measurement(NamedTuple):
    seconds: float  # the median
    peak_gib: float | None = None  # of the process on a CPU, and of its tensors on a GPU
    launch_seconds: float | None = None  # from Python, if `seconds` is for a CUDA graph


class Candidate(NamedTuple):
    name: str
    measure: Callable[[], Measurement]


def make_candidate(name: str, workload: Workload, config: BenchmarkConfig) -> Candidate:
    """Return a candidate that is measured once, in a subprocess.

    It therefore inherits no caches, peak memory or allocator settings from another candidate.
    """
    return Candidate(name, cache(partial(run_in_subprocess, measure_workload, workload, config)))


def compare_candidates(candidates: Iterable[Candidate]) -> Iterator[tuple[Measurement, float]]:
    """Measure each candidate in turn, and yield the result with its time relative to the first."""
    first_seconds = None
    for candidate in candidates:
        measurement = candidate.measure()
        first_seconds = first_seconds or measurement.seconds
        yield measurement, measurement.seconds / first_seconds


def measure_workload(workload: Workload, config: BenchmarkConfig) -> Measurement:
    """Set up ``workload`` and measure it in the current process."""
    warnings.filterwarnings("ignore", "torch.meshgrid")  # raised by Detectron2's anchors
    seed_all_rng(0)
    work, device = workload(config), config.torch_device
    with contextlib.redirect_stdout(None):  # pycocotools prints its scores
        seconds = measure_median_seconds(work, device, config.repeats)
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Measurement(seconds, peak_bytes / 2**30)


def measure_short_calls(work: Work, device: torch.device, call_count: int) -> Measurement:
    """Measure work that may take less time than its launch, without synchronizing between calls.

    On a GPU, the calls are timed both replayed as a CUDA graph and launched from Python.
    """

    def run_calls() -> None:
        for _ in range(call_count):
            work()

    def measure_call_seconds(calls: Work) -> float:
        return measure_median_seconds(calls, device, _CALL_REPEATS) / call_count

    if device.type != "cuda":
        return Measurement(measure_call_seconds(run_calls))
    # A graph is captured on a side stream, so the work is warmed up on that stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        launch_seconds = measure_call_seconds(run_calls)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            run_calls()
        return Measurement(measure_call_seconds(graph.replay), launch_seconds=launch_seconds)


def measure_median_seconds(work: Work, device: torch.device, repeats: int) -> float:
    """Return the median of ``repeats`` runs after a warm-up run, which is used if there is none."""
    durations = [_measure_seconds(work, device) for _ in range(1 + repeats)]
    return statistics.median(durations[1:] or durations)


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_device(device: torch.device) -> str:
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"
    )
    return f"torch {torch.__version__} on {hardware}"


def _measure_seconds(work: Work, device: torch.device) -> float:
    if device.type != "cuda":
        start_time = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start_time
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000
