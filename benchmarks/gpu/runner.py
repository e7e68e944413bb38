"""Run each stage in a subprocess, so that a crash or a hang affects only that stage."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait

from . import suites, timings
from .report import CheckResult, Report, Status
from .run_config import RunConfig

STAGES = {
    "tests": suites.make_test_checks,
    "parity": suites.make_parity_checks,
    "sanitizer": suites.make_sanitizer_checks,
    "operator": timings.make_operator_checks,
    "layer": timings.make_layer_checks,
    "training": timings.make_training_checks,
    "inference": timings.make_inference_checks,
    "survey": timings.make_survey_checks,
}
# Groups of concurrent stages in order of priority, with their weights in the time budget.
# A timed stage runs alone.
SCHEDULE = [
    ({"tests", "parity", "sanitizer"}, 9),
    ({"operator"}, 2),
    ({"layer"}, 3),
    ({"training"}, 3),
    ({"inference"}, 5),
    ({"survey"}, 1),
]


def run_checks(run: RunConfig, stages: Collection[str], timeout: float) -> Report:
    """Run ``stages`` within ``timeout`` seconds. A group's unused time goes to later groups."""
    deadline = time.monotonic() + timeout
    checks = {stage: list(STAGES[stage](run)) for stage in STAGES if stage in stages}
    run.output_directory.mkdir(parents=True, exist_ok=True)
    for stage in checks:
        (run.output_directory / f"{stage}.log").unlink(missing_ok=True)
    report = Report(run, checks)
    for config in (run.watermask, run.vit_uwa, run.slim):
        config.write_scenes()

    groups = [(group & set(stages), weight) for group, weight in SCHEDULE if group & set(stages)]
    remaining_weight = sum(weight for _, weight in groups)
    for group, weight in groups:
        now = time.monotonic()
        _run_concurrently(group, run, report, now + (deadline - now) * weight / remaining_weight)
        remaining_weight -= weight
    return report


def _run_concurrently(stages: set[str], run: RunConfig, report: Report, deadline: float) -> None:
    with ExitStack() as stack:
        running = {stack.enter_context(_start_stage(stage, run)): stage for stage in stages}
        while running and (ready := wait(running, max(deadline - time.monotonic(), 0))):
            for pipe in [pipe for pipe in running if pipe in ready]:
                try:
                    report.add_result(running[pipe], pipe.recv())
                except EOFError:
                    if report.get_pending_checks(stage := running.pop(pipe)):
                        report.add_result(stage, CheckResult(Status.FAILED, "the process died"))
    for stage in stages:
        reason = "out of time" if stage in running.values() else "the process died earlier"
        for _ in report.get_pending_checks(stage):
            report.add_result(stage, CheckResult(Status.NOT_RUN, reason))


@contextmanager
def _start_stage(stage: str, run: RunConfig) -> Iterator[Connection]:
    """Start ``stage`` and yield the pipe of its results. On exit, kill its process group."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_stage, args=(stage, run, sender))
    with sender:
        process.start()
    assert process.pid
    try:
        yield receiver
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        receiver.close()


def _run_stage(stage: str, run: RunConfig, pipe: Connection) -> None:
    os.setpgrp()  # so that its subprocesses are killed with it
    if run.dry_run:
        # On a CPU, compilation would take minutes.
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    for check in STAGES[stage](run):
        try:
            result = check.run()
        except Exception as error:
            traceback.print_exc()
            result = CheckResult(Status.FAILED, f"{type(error).__name__}: {error}".splitlines()[0])
        pipe.send(result)
