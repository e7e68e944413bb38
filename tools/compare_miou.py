#!/usr/bin/env python
"""Print the mIoU of semantic models and each one's gap to the first, with 95% intervals."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the benchmarks package

from benchmarks.accuracy.bootstrap import bootstrap_miou, compute_image_overlaps, format_interval
from undersea.errors import exit_on_user_error
from undersea.process import tune_process

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="model files")
    parser.add_argument("--dataset", default="suim_test", help="(default: %(default)s)")
    args = parser.parse_args()
    tune_process()
    with exit_on_user_error():
        results = [
            bootstrap_miou(compute_image_overlaps(model, args.dataset)) for model in args.models
        ]
    first_score, first_resampled_scores = results[0]
    for model, (score, resampled_scores) in zip(args.models, results, strict=True):
        gap = format_interval(score - first_score, resampled_scores - first_resampled_scores)
        print(f"| {model} | {format_interval(score, resampled_scores)} | {gap} |")
