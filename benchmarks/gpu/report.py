"""The checks of a run and their results, written as Markdown and JSON."""

import json
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from importlib import metadata
from typing import Any, NamedTuple

from undersea.fileio.atomic_write import write_text_atomically

from ..speed.timing import Measurement, describe_device
from .run_config import RunConfig

_COLUMNS = ("Check", "Ours, ms", "Baseline, ms", "Speed-up", "Target", "Verdict", "Note")
_LEGEND = "Times in brackets are for calls launched from Python instead of a CUDA graph."
_BASELINE_PACKAGES = "torch-ms-deform-attn", "deformops"


class Status(StrEnum):
    PASSED = "passed"
    MISSED = "missed"  # correct, but slower than its target
    FAILED = "failed"
    NOT_RUN = "not run"
    REHEARSED = "rehearsed"


class CheckResult(NamedTuple):
    status: Status
    note: str = ""
    measurement: Measurement | None = None
    baseline: Measurement | None = None
    speed_up: float | None = None


class Check(NamedTuple):
    name: str
    target: str
    run: Callable[[], CheckResult]


class Report:
    """Lists every check as "not run" at first, and is rewritten after each result."""

    def __init__(self, run: RunConfig, checks: dict[str, list[Check]]) -> None:
        self.run, self.checks = run, checks
        self.results: dict[str, list[CheckResult]] = {stage: [] for stage in checks}
        versions = (f"{name} {_get_version(name)}" for name in _BASELINE_PACKAGES)
        self.environment = "; ".join([describe_device(run.device), *versions])
        self._write_files()

    def add_result(self, stage: str, result: CheckResult) -> None:
        """Record the result of the next check of ``stage``."""
        if self.run.dry_run and result.baseline:  # the targets do not apply to a CPU
            result = result._replace(status=Status.REHEARSED)
        check = self.get_pending_checks(stage)[0]
        self.results[stage].append(result)
        self._write_files()
        print(f"{result.status:<10}{stage}: {check.name}  {result.note}".rstrip(), flush=True)

    def get_pending_checks(self, stage: str) -> list[Check]:
        return self.checks[stage][len(self.results[stage]) :]

    def count_statuses(self) -> Counter[Status]:
        return Counter(
            result.status for stage in self.checks for _, result in self._get_rows(stage)
        )

    def format_summary(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.count_statuses().items())

    def _get_rows(self, stage: str) -> list[tuple[Check, CheckResult]]:
        pending = CheckResult(Status.NOT_RUN, "the run was interrupted")
        results = self.results[stage] + [pending] * len(self.get_pending_checks(stage))
        return list(zip(self.checks[stage], results, strict=True))

    def _write_files(self) -> None:
        title = "A rehearsal of the GPU check" if self.run.dry_run else "GPU check"
        summary = f"**{self.format_summary()}.** {_LEGEND}"
        lines, stages = [f"# {title}", "", f"{self.environment}.", "", summary], {}
        for stage in self.checks:
            rows = self._get_rows(stage)
            table = [_COLUMNS, ["---"] * len(_COLUMNS), *(_format_cells(*row) for row in rows)]
            lines += ["", f"## {stage}", "", *(f"| {' | '.join(cells)} |" for cells in table)]
            stages[stage] = [_serialize_row(*row) for row in rows]
        with write_text_atomically(self.run.output_directory / "report.md") as file:
            print(*lines, sep="\n", file=file)
        with write_text_atomically(self.run.output_directory / "report.json") as file:
            json.dump({"title": title, "setup": self.environment, "stages": stages}, file, indent=1)


def _format_cells(check: Check, result: CheckResult) -> list[str]:
    times = map(_format_milliseconds, (result.measurement, result.baseline))
    speed_up = f"{result.speed_up:.2f}×" if result.speed_up else ""
    note = result.note.replace("|", r"\|")
    return [check.name, *times, speed_up, check.target, result.status, note]


def _format_milliseconds(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    seconds, _, launch_seconds = measurement
    return f"{1000 * seconds:.3f}" + (f" ({1000 * launch_seconds:.3f})" if launch_seconds else "")


def _serialize_row(check: Check, result: CheckResult) -> dict[str, Any]:
    times = {
        key: value and {"seconds": value.seconds, "launched": value.launch_seconds}
        for key, value in (("ours", result.measurement), ("baseline", result.baseline))
    }
    row = {"check": check.name, "target": check.target, "verdict": result.status}
    return {**row, "note": result.note, **times}


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
