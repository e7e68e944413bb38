"""The stages that run ``pytest -m cuda``."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from vit_uwa.ops import nvcc

from .report import Check, CheckResult, Status
from .run_config import RunConfig

# Paths are listed because collecting all of tests/ would need optional packages such as PyAV.
TEST_SUITES = {
    "the operator": ["tests/ops", "-k", "not fixture"],
    "training, resuming and prediction": [
        "tests/engine",
        "tests/models/test_meta_architectures.py",
        "tests/speed",
    ],
}
PARITY_SUITES = {
    "the authors' outputs, with TF32 off": ["tests/parity"],
    "the outputs of the authors' operator": ["tests/ops", "-k", "fixture"],
}


def make_test_checks(run: RunConfig) -> Iterator[Check]:
    for name, selection in TEST_SUITES.items():
        yield Check(name, "all pass", partial(run_pytest, run, "tests", selection))


def make_parity_checks(run: RunConfig) -> Iterator[Check]:
    for name, selection in PARITY_SUITES.items():
        yield Check(name, "all pass", partial(run_pytest, run, "parity", selection))


def make_sanitizer_checks(run: RunConfig) -> Iterator[Check]:
    # racecheck covers only shared memory, which the kernels do not use. CUDA API errors are not
    # reported: torch causes some deliberately, and the operator raises an exception for its own.
    for tool, *flags in [("memcheck", "--report-api-errors", "no"), ("synccheck",), ("initcheck",)]:
        yield Check(tool, "no errors", partial(_run_sanitizer, run, ["--tool", tool, *flags]))


def run_pytest(
    run: RunConfig, stage: str, selection: Sequence[str], command_prefix: Sequence[str] = ()
) -> CheckResult:
    """Run the CUDA tests in ``selection``. They pass only if none is skipped."""
    log_path = run.output_directory / f"{stage}.log"
    junit_path = run.scratch_directory / f"{stage}.xml"
    junit_path.unlink(missing_ok=True)
    pytest = [sys.executable, "-m", "pytest", "-v", "-m", "cuda", f"--junitxml={junit_path}"]
    with log_path.open("a") as file:
        exit_status = subprocess.call(
            [*command_prefix, *pytest, *selection],
            cwd=run.repository_root,
            stdout=file,
            stderr=file,
        )
    if exit_status or not junit_path.exists():
        return CheckResult(Status.FAILED, f"exit status {exit_status}: see {log_path.name}")

    root = ElementTree.parse(junit_path)
    test_count, skipped = len(root.findall(".//testcase")), root.findall(".//skipped")
    if skipped:
        reasons = "; ".join(sorted({element.attrib["message"] for element in skipped}))
        return CheckResult(
            Status.NOT_RUN, f"{len(skipped)} of {test_count} tests skipped: {reasons}"
        )
    return CheckResult(Status.PASSED, f"{test_count} tests")


def _run_sanitizer(run: RunConfig, flags: list[str]) -> CheckResult:
    toolkit = Path(nvcc.find() or "nvcc").resolve().parent
    program = shutil.which("compute-sanitizer") or shutil.which(toolkit / "compute-sanitizer")
    if program is None:
        return CheckResult(Status.NOT_RUN, "compute-sanitizer was not found")
    # torch's memory pool would hide out-of-bounds accesses. Only this stage's process is affected.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    kernels = "kernels-on-gpu and not (float64 or fixture or deterministic)"
    selection = ["tests/ops/test_deform_results.py", "-k", kernels]
    return run_pytest(run, "sanitizer", selection, [str(program), *flags, "--error-exitcode", "1"])
