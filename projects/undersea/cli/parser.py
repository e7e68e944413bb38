"""Parse the command line, and dispatch to a subcommand."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from ..errors import exit_on_user_error, require_detectron2
from ..formatting import parse_time
from ..process import tune_process
from . import model_commands, survey_commands
from .analysis_commands import add_analysis_commands

_CONFIG_HELP = "the config of a published checkpoint, such as uiis/watermask_r50_3x"
_SURVEY_HELP = "the output directory of `undersea predict`"

AddArgument = Callable[..., object]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = vars(_build_parser().parse_args(argv))
    command, run = arguments.pop("command"), arguments.pop("run")
    with exit_on_user_error():
        tune_process()
        if run.__module__ == model_commands.__name__:
            require_detectron2(f"`undersea {command}`")
        run(**arguments)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="undersea", description="Underwater segmentation.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., None], summary: str) -> AddArgument:
        # An omitted option is not passed, so that the default of the function applies.
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.set_defaults(run=run)
        return command.add_argument

    summary = "compute masks, counts, cover and a report from photos and video"
    _add_predict_options(add_command("predict", survey_commands.run_predict, summary))

    summary = "rebuild a survey's tables and report, without running the model"
    add = add_command("report", survey_commands.run_report, summary)
    add("survey", type=Path, metavar="SURVEY", help=_SURVEY_HELP)
    add("--threshold", type=float, help="the score threshold (default: unchanged)")
    summary = "an edited COCO or VIAME file to import, or another survey whose review to merge"
    add("--corrections", type=Path, metavar="PATH", help=summary)
    summary = (
        "labelled points that correct cover: a CoralNet table, or CPCe files or their directory"
    )
    add("--points", type=Path, nargs="+", action="extend", metavar="PATH", help=summary)
    add("--force", action="store_true", help="import a file even if it appears incomplete")
    add("--reviewer", metavar="NAME", help="the author of the edits (default: your user name)")
    _add_output_options(add)

    add = add_command("review", survey_commands.run_review, "correct a survey in a browser")
    add("survey", type=Path, metavar="SURVEY", help=_SURVEY_HELP)
    add(
        "--port", type=int, metavar="N", help="(default: that of the last review, or any free port)"
    )
    add("--reviewer", metavar="NAME", help="(default: your user name)")

    add = add_command("train", model_commands.run_train, "fine-tune a model on your labels")
    _add_train_options(add)

    add = add_command("evaluate", model_commands.run_evaluate, "score a model on your labels")
    _add_data_options(add, "output/evaluate")
    add("--split", choices=["train", "val", "test"], help="(default: val)")
    _add_skip_option(add)
    _add_model_options(add, "a model file")

    add = add_command("check", survey_commands.run_check, "summarize and validate your labels")
    _add_data_options(add, "output/check")

    summary = "convert a published checkpoint to a model file"
    add = add_command("convert", model_commands.run_convert, summary)
    add("checkpoint", type=Path, help="the authors' .pth file, or `bundled`")
    add("output", type=Path, help="the .safetensors file to write")
    add("--config", metavar="NAME", help=_CONFIG_HELP)

    summary = "export a model to ONNX, to run it without torch"
    add = add_command("export", model_commands.run_export, summary)
    add("weights", type=Path, help="a model file, a checkpoint, or `bundled`")
    add("output", type=Path, help="the .onnx file to write")
    add("--config", metavar="NAME", help=_CONFIG_HELP)

    summary = "make the papers' tables and figures from a model"
    add_analysis_commands(commands.add_parser("analyze", help=summary, description=summary))

    add = add_command("download", survey_commands.run_download, "prepare for offline use")
    summary = "configs whose pretrained backbones to download (default: compile the bundled model)"
    add("configs", nargs="*", default=[], metavar="CONFIG", help=summary)

    summary = "train, evaluate and run a survey on synthetic scenes"
    add = add_command("demo", model_commands.run_demo, summary)
    add("--output", type=Path, metavar="DIR", help="a new directory (default: output/demo)")
    add("--steps", type=int, metavar="N", help="training steps (default: from the config)")
    return parser


def _add_predict_options(add: AddArgument) -> None:
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="photos, videos and directories")
    add("--output", type=Path, default="survey", metavar="DIR", help="(default: survey)")
    add("--deployments", type=Path, metavar="SHEET", help="a CSV or .xlsx table of deployments")
    add("--dry-run", action="store_true", help="print the plan, without running the model")
    summary = "do a dry run, and write the footage that no row lists to a new sheet"
    add("--write-sheet", type=Path, metavar="CSV", help=summary)
    add("--scheduler", metavar="ADDRESS", help="run the model on the workers of a Dask scheduler")
    add("--fps", type=float, help="frames to sample per second of video (default: 2)")
    add("--start", type=_parse_seconds, metavar="TIME", help="in each deployment, as 90 or 1:30")
    add("--end", type=_parse_seconds, metavar="TIME")
    add(
        "--tile",
        type=int,
        nargs="?",
        const=1024,
        metavar="PIXELS",
        help="split every image into tiles of this size (1024 if omitted); 0 disables tiling. "
        "By default, only large or crowded images are tiled",
    )
    add("--replace-model", action="store_true", help="run another model, and keep the review")
    add("--compile", action="store_true", help="on a GPU, run torch.compile, which suits long jobs")
    add("--single-frames", action="store_true", help="do not rescore with neighbouring frames")
    _add_output_options(add)
    _add_model_options(add, "a model file or an ONNX file")


def _add_train_options(add: AddArgument) -> None:
    _add_data_options(add, "output/train")
    add("--resume", action="store_true", help="continue the run in --output, or the latest run")
    add("--from", dest="start", metavar="MODEL", help="weights or a config (default: bundled)")
    add("--config", metavar="NAME", help=_CONFIG_HELP)
    add("--epochs", type=int, metavar="N", help="(default: depends on the data and the device)")
    add("--size", type=int, metavar="PIXELS", help="the short side of the model's input")
    add("--batch-size", type=int, metavar="N")
    add("--rate", type=float, help="the peak learning rate")
    add("--seed", type=int, help="for training and for selecting a validation split (default: 0)")
    _add_skip_option(add)
    _add_hardware_options(add)


def _add_data_options(add: AddArgument, default_output: str) -> None:
    summary = "a directory or file of polygons, boxes, masks, points or crops, or a reviewed survey"
    add("source", type=Path, metavar="DATA", help=summary)
    tasks = "instances", "semantic", "species"
    add("--task", choices=tasks, help="(default: inferred from the labels)")
    add("--output", type=Path, metavar="DIR", help=f"a new directory (default: {default_output})")


def _add_skip_option(add: AddArgument) -> None:
    add("--skip-problems", action="store_true", help="continue even if many images have problems")


def _add_output_options(add: AddArgument) -> None:
    add("--classes", type=_parse_names, action="extend", metavar="A,B", help="classes to report")
    add("--species-list", type=Path, metavar="FILE", help="a table of family, genus and species")
    add("--label-sheet", type=Path, metavar="FILE", help="a table of each class's group and role")
    summary = "the left, top, right and bottom of what counts, in percent of each image"
    add("--annotation-area", metavar="L,T,R,B", help=summary)
    summary = "columns of the sheet to compare cover and MaxN by (default: site,year)"
    add("--group-by", type=_parse_names, action="extend", metavar="A,B", help=summary)
    flag = argparse.BooleanOptionalAction
    add("--all-overlays", action=flag, help="write an overlay for every sampled video frame")
    add("--overlay-video", action=flag, help="also write each video with its overlays")
    add("--save-frames", action=flag, help="save the sampled frames, for labelling")


def _add_model_options(add: AddArgument, weights_help: str) -> None:
    add("--weights", type=Path, metavar="FILE", help=f"{weights_help} (default: bundled)")
    add("--config", metavar="NAME", help=_CONFIG_HELP)
    add("--threshold", type=float, help="the score threshold (default: 0.5)")
    add("--min-size", type=int, metavar="PIXELS", help="the short side of the model's input")
    add("--max-size", type=int, metavar="PIXELS", help="the maximum long side of that input")
    _add_hardware_options(add)


def _add_hardware_options(add: AddArgument) -> None:
    add("--device", help="cpu or cuda (default: cuda if available)")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"])


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_seconds(text: str) -> float:
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
