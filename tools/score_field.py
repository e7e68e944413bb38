#!/usr/bin/env python
"""Print the table of docs/bundled-model.md, from the data sets under $DETECTRON2_DATASETS.

With --fine-tuned, train on those data sets, and print the table on fine-tuning in docs/results.md.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the benchmarks package

from benchmarks.accuracy.finetune_accuracy import FineTuningAccuracy
from benchmarks.accuracy.survey_accuracy import SurveyAccuracy
from undersea.errors import exit_on_user_error
from undersea.fileio.directories import select_output_directory
from undersea.process import tune_process

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    table = parser.add_mutually_exclusive_group()
    for option, accuracy_class in (
        ("--scores", SurveyAccuracy),
        ("--fine-tuned", FineTuningAccuracy),
    ):
        table.add_argument(
            option,
            nargs="*",
            choices=accuracy_class.ALL_SCORES,
            help="(default: the documented rows)",
        )
    parser.add_argument("--weights", type=Path, help="(default: the bundled model)")
    parser.add_argument("--output", type=Path, help="a new directory (default: output/field)")
    args = parser.parse_args()
    tune_process()
    with exit_on_user_error():
        datasets = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()
        accuracy_class = SurveyAccuracy if args.fine_tuned is None else FineTuningAccuracy
        scores = accuracy_class(
            datasets, select_output_directory(args.output, "output/field"), args.weights
        )
        for name in args.fine_tuned or args.scores or accuracy_class.DEFAULT_SCORES:
            try:
                for row in getattr(scores, f"score_{name}")():
                    print(f"| {' | '.join(row)} |", flush=True)
            except FileNotFoundError as error:
                print(f"| {name} | not run: {error} |", flush=True)
