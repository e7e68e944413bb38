#!/usr/bin/env python
"""Calibrate a model of the bundled architecture so that 0.5 counts best, and record its images."""

import argparse
from pathlib import Path

from undersea import load_config
from undersea.errors import exit_on_user_error
from undersea.finetune.calibration import calibrate_model
from undersea.inference import ModelOptions, load_detector
from undersea.process import tune_process

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("weights", type=Path, help="a model file")
    parser.add_argument("output", type=Path, help="the model file to write")
    parser.add_argument("--config", help="to take the architecture's settings from")
    parser.add_argument("--onnx", type=Path, help="an export of the weights, to run in OpenVINO")
    parser.add_argument(
        "--fish-datasets",
        nargs="+",
        default=["ozfish_calibration", "deepfish_calibration", "aquarium_val"],
        help="registered data sets to calibrate fish on; each counts equally",
    )
    parser.add_argument(
        "--other-datasets", nargs="*", default=["uiis_val"], help="the same for the other classes"
    )
    parser.add_argument(
        "--training-datasets",
        nargs="*",
        default=["mixture_train"],
        help="whose images `undersea evaluate` is to exclude",
    )
    parser.add_argument(
        "--data-config", default="bundled/joint", help="a config that registers data sets"
    )
    args = parser.parse_args()
    tune_process()
    with exit_on_user_error():
        load_config(args.data_config)
        options = ModelOptions(args.onnx) if args.onnx else ModelOptions(args.weights, args.config)
        calibrate_model(
            args.weights,
            args.output,
            load_detector(options),
            args.fish_datasets,
            args.other_datasets,
            args.training_datasets,
            args.config,
        )
    print(f"Wrote {args.output}")
