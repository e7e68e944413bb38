"""The subcommands that work on the plain install, without torch or Detectron2."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import require_detectron2

if TYPE_CHECKING:
    from ..survey import SurveyResult

_EXIT_FILES_SKIPPED = 3  # 1 is an error, and 2 a usage error
_STOP_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"


def run_predict(inputs: list[Path], output: Path, dry_run: bool = False, **options: Any) -> None:
    from ..survey import plan_survey, predict

    if dry_run or "write_sheet" in options:
        options.pop("replace_model", None)  # a plan does not depend on the model
        print(plan_survey(inputs, **options))
        return
    try:
        result = predict(inputs, output, **options)
    except KeyboardInterrupt:
        print("\nInterrupted. To continue, run the same command again.", file=sys.stderr)
        sys.exit(130)
    if result.was_finished:
        print(f"{output} already contains this survey, and its tables are unchanged.")
    _print_result(result)


def run_report(survey: Path, **options: Any) -> None:
    from ..survey import report

    _print_result(report(survey, **options))


def run_review(survey: Path, port: int = 0, reviewer: str | None = None) -> None:
    from ..survey import report
    from ..survey.review import open_review_server

    # A background job ignores SIGINT, and closing the terminal sends SIGHUP, which Windows lacks.
    stop_signals = [item for item in signal.Signals if item.name in _STOP_SIGNAL_NAMES]
    for signal_number in stop_signals:
        signal.signal(signal_number, signal.default_int_handler)
    with open_review_server(survey.expanduser(), port, reviewer) as server:
        with suppress(KeyboardInterrupt):
            print(f"Open {server.url} in a browser on this computer.")
            print("Every change is saved immediately. Ctrl-C ends the review.", flush=True)
            server.serve_forever()
        for signal_number in set(stop_signals) - {signal.SIGINT}:  # a shell repeats SIGHUP
            signal.signal(signal_number, signal.SIG_IGN)
        is_exported = server.session.store.get_property("is_exported")
    if not is_exported:
        with suppress(OSError):  # the terminal may be closed
            print("\nUpdating the tables.", flush=True)
        result = report(survey)
        with suppress(OSError):
            print(*result.notes, f"Open {result.report}", sep="\n", flush=True)


def run_check(source: Path, output: Path | None = None, task: str | None = None) -> None:
    from ..fileio.directories import select_output_directory
    from ..labels.check_report import summarize_labels, write_check_report
    from ..labels.file_index import CHECK_FILES, SHEET_FILE
    from ..survey.training_data import read_training_data

    output_directory = select_output_directory(output, "output/check", replaceable=CHECK_FILES)
    data = read_training_data(source, task)
    print(summarize_labels(data))
    write_check_report(data, output_directory)
    if data.splits:
        print(f"Verify that the labels align with their objects: {output_directory / SHEET_FILE}")
    if data.problems:
        sys.exit(_EXIT_FILES_SKIPPED)


def run_download(configs: list[str]) -> None:
    from ..inference import ModelOptions, load_detector

    for config in configs:
        _download_backbone(config)
    if not configs:
        load_detector(ModelOptions(device="cpu"))
        print("The bundled model needs no download, and is now compiled for this computer.")


def _download_backbone(config: str) -> None:
    require_detectron2(f"reading the config {config}")
    from ..config.loading import load_config
    from ..model_zoo.hub import download_weights, is_hub_name

    source = load_config(config).train.init_checkpoint
    if source and is_hub_name(source):
        print(f"{config} starts from {source}, which is cached in {download_weights(source)}")
    else:
        print(f"{config} needs no download.")


def _print_result(result: "SurveyResult") -> None:
    """Print the path of the report, and exit with a non-zero status if files were skipped."""
    for note in result.notes:
        print(note)
    print(f"Images surveyed: {result.image_count}. Open {result.report}")
    if result.problems:
        table = result.report.with_name("skipped.csv")
        print(f"Files not read in full: {len(result.problems)}. See {table}", file=sys.stderr)
        for name, problem in list(result.problems.items())[:20]:
            print(f"  {name} {problem}", file=sys.stderr)
        sys.exit(_EXIT_FILES_SKIPPED)
