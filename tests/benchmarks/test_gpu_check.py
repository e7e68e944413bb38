"""Tests of the GPU harness, as dry runs on the CPU."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu.report import Status
from benchmarks.gpu.run_config import RunConfig
from benchmarks.gpu.runner import SCHEDULE, STAGES, run_checks
from benchmarks.gpu.suites import PARITY_SUITES, TEST_SUITES, run_pytest
from benchmarks.gpu.timings import make_speed_check
from benchmarks.speed.timing import Candidate, Measurement

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    return RunConfig(tmp_path, tmp_path, tmp_path, dry_run=True)


@pytest.mark.slow
def test_run_checks_reports_incorrect_missing_and_crashing_baselines(run, tmp_path, monkeypatch):
    (tmp_path / "deformops.py").touch()
    (tmp_path / "torch_ms_deform_attn.py").write_text(
        "import os, vit_uwa.ops\n"
        "def ms_deform_attn(value, shapes, starts, locations, weights):\n"
        "    if len(shapes) == 1: os._exit(1)\n"
        "    return vit_uwa.ops.ms_deform_attn(value, shapes, locations.flip(-1), weights)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run_checks(run, ["operator"], timeout=300)
    rows = json.loads((tmp_path / "report.json").read_text())["stages"]["operator"]
    assert [(row["verdict"], row["note"][:15]) for row in rows] == [
        *[("failed", "the baseline: V"), ("not run", "No module named")] * 2,
        ("failed", "the process die"),
        *[("not run", "the process die")] * 3,
    ]
    assert rows[1]["ours"]["seconds"] > 0
    assert "3 failed, 5 not run" in (tmp_path / "report.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.extended
def test_survey_stage_completes_in_dry_run(run):
    assert run_checks(run, ["survey"], timeout=300).count_statuses() == {Status.REHEARSED: 1}


def test_run_checks_reports_not_run_after_timeout(run):
    report = run_checks(run, ["layer", "training"], timeout=0)
    assert report.count_statuses() == {Status.NOT_RUN: 10}


def test_schedule_contains_each_stage_once():
    assert sorted(stage for group, _ in SCHEDULE for stage in group) == sorted(STAGES)


def test_suites_cover_all_cuda_tests():
    selections = [*TEST_SUITES.values(), *PARITY_SUITES.values()]
    selected_paths = {ROOT / argument for selection in selections for argument in selection}
    uncovered_paths = [
        path
        for path in ROOT.glob("tests/**/*.py")
        if "mark.cuda" in path.read_text("utf-8") and not selected_paths & {path, *path.parents}
    ]
    assert uncovered_paths == [Path(__file__)]  # which only mentions the marker


@pytest.mark.parametrize(
    ("body", "expected"), [("pass", "passed"), ("1 / 0", "failed"), ("pytest.skip()", "not run")]
)
def test_run_pytest_passes_only_if_all_tests_pass(run, body, expected):
    source = f"pytestmark = pytest.mark.cuda\ndef test_a(): pass\ndef test_b(): {body}"
    (run.repository_root / "test_example.py").write_text(f"import pytest\n{source}")
    assert run_pytest(run, "tests", []).status == expected


@pytest.mark.parametrize(
    ("seconds", "reference_seconds", "expected"),
    [(0.019, 0.06, "passed"), (0.019, 0.05, "missed"), (0.021, 1, "missed")],
)
def test_speed_check_requires_speed_up_and_time_limit(seconds, reference_seconds, expected):
    candidate = Candidate("candidate", lambda: Measurement(seconds))
    reference = Candidate("reference", lambda: Measurement(reference_seconds))
    check = make_speed_check(candidate, reference, min_speed_up=3, max_milliseconds=20)
    assert check.run().status == expected
