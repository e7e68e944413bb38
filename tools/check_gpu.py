#!/usr/bin/env python
"""Check and time everything that needs a GPU, and write a report: see docs/gpu.md."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the benchmarks package

from undersea.errors import exit_on_user_error, require_detectron2

with exit_on_user_error():
    require_detectron2()
    from benchmarks.gpu.report import Status
    from benchmarks.gpu.run_config import RunConfig
    from benchmarks.gpu.runner import STAGES, run_checks


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=[*STAGES], metavar="STAGE", help="to run")
    add("--output", type=Path, default="output/gpu", help="directory for the report and the logs")
    add("--minutes", type=float, default=7, help="timeout for all stages together")
    add("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    return parser.parse_args()


if __name__ == "__main__":
    args = parse_arguments()
    with exit_on_user_error(), tempfile.TemporaryDirectory() as directory:
        run = RunConfig(
            Path(__file__).resolve().parents[1], args.output, Path(directory), args.rehearse
        )
        report = run_checks(run, args.stages, 60 * args.minutes)
    print(f"{report.format_summary()}: see {args.output / 'report.md'}")
    statuses = set(report.count_statuses())
    sys.exit(Status.FAILED in statuses if args.rehearse else statuses != {Status.PASSED})
