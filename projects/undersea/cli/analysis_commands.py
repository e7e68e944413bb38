"""The subcommands of ``undersea analyze``, and their options."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, require_detectron2
from ..fileio.directories import select_output_directory

_FORMATS = "png", "pdf", "svg"
_COMMAND = "`undersea analyze`"

AddArgument = Callable[..., object]


def add_analysis_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="ANALYSIS")

    def add_command(name: str, run: Callable[..., None], summary: str) -> AddArgument:
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.set_defaults(run=run)
        return command.add_argument

    add = add_command("flops", run_flops, "count parameters and GFLOPs by module, as the papers do")
    add("--config", metavar="NAME", help="a config's short name or path")
    add("--weights", metavar="FILE", help="a model file instead (default: bundled)")
    summary = "height and width (default: 800x1280, or a segmentor's window)"
    add("--size", type=_parse_size, metavar="HxW", help=summary)
    add("--depth", type=_parse_count, metavar="N", help="levels of modules to list (default: 3)")
    add("overrides", nargs="*", default=[], metavar="key=value", help="overrides of the config")

    add = add_command("features", run_features, "draw feature maps beside their images")
    _add_layer_options(add)
    add("--reduction", choices=["norm", "mean", "pca"], help="over the channels (default: norm)")
    _add_figure_options(add, "features")

    add = add_command("spectrum", run_spectrum, "draw the Fourier spectra of feature maps")
    _add_layer_options(add)
    _add_figure_options(add, "spectrum")

    summary = "draw where deformable attention samples for a point, and which patches DSGAT links"
    add = add_command("attention", run_attention, summary)
    add("image", type=Path, metavar="IMAGE")
    add("--point", type=_parse_point, metavar="X,Y", help="in pixels (default: the centre)")
    add("--weights", nargs=1, metavar="FILE", help="a model file (default: bundled)")
    add("--config", nargs=1, dest="configs", metavar="NAME", help="if the weights need one")
    _add_figure_options(add, "attention")

    summary = "draw the predictions of models beside the ground truth, and their AP against IoU"
    add = add_command("compare", run_compare, summary)
    add("source", metavar="DATA", help="a data set's name, or a directory or file of labels")
    _add_model_options(add)
    add("--split", choices=["train", "val", "test"], help="of a directory (default: val)")
    add("--images", nargs="+", metavar="NAME", help="the files to draw (default: four at random)")
    add("--threshold", type=float, help="the minimum score of a drawn detection (default: 0.5)")
    add("--limit", type=_parse_count, metavar="N", help="score N random images (default: all)")
    add("--device", help="cpu or cuda (default: cuda if available)")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"])
    _add_figure_options(add, "compare")

    add = add_command("scores", run_scores, "tabulate the scores of runs, averaged over seeds")
    add("runs", nargs="+", type=Path, metavar="RUN", help="output directories, or their parent")
    add("--metrics", nargs="+", metavar="NAME", help="such as segm/AP or AP-fish")
    add("--format", dest="table_format", choices=["markdown", "latex"], help="(default: markdown)")


def run_flops(
    overrides: Sequence[str],
    config: str | None = None,
    weights: str | None = None,
    size: tuple[int, int] | None = None,
    depth: int = 3,
) -> None:
    require_detectron2(_COMMAND)
    from ..analysis.flops import build_uninitialized_model, count_cost
    from ..checkpoint import load_model
    from ..config.loading import load_config

    if overrides and config is None:
        raise InputError(f"{overrides[0]} is read as an override, which needs --config NAME")
    cfg = None if config is None else load_config(config, overrides)
    if cfg is None or weights is not None:
        model, _ = load_model(weights, cfg)
    else:
        model = build_uninitialized_model(cfg)
    print(count_cost(model, size).format_table(depth))


def run_features(
    images: Sequence[Path],
    layers: Sequence[str] = (),
    reduction: str = "norm",
    output: Path | None = None,
    file_format: str = "png",
    **model_options: Any,
) -> None:
    directory = _select_directory(output, "features", ["features"])
    from ..analysis.features import draw_features

    figure = draw_features(_load_probes(**model_options), images, layers, reduction)
    _write_figure(figure, directory / f"features.{file_format}")


def run_spectrum(
    images: Sequence[Path],
    layers: Sequence[str] = (),
    output: Path | None = None,
    file_format: str = "png",
    **model_options: Any,
) -> None:
    directory = _select_directory(output, "spectrum", ["spectrum"])
    from ..analysis.spectrum import draw_spectra, measure_spectra, write_profiles

    spectra = measure_spectra(_load_probes(**model_options), images, layers)
    write_profiles(spectra, directory / "spectrum.csv")
    _write_figure(draw_spectra(spectra), directory / f"spectrum.{file_format}")


def run_attention(
    image: Path,
    point: tuple[float, float] | None = None,
    output: Path | None = None,
    file_format: str = "png",
    **model_options: Any,
) -> None:
    directory = _select_directory(output, "attention", ["attention"])
    from ..analysis.attention import draw_attention
    from ..media.images import read_image

    pixels = read_image(image)
    (probe,) = _load_probes(**model_options)
    _write_figure(draw_attention(probe, pixels, point), directory / f"attention.{file_format}")


def run_compare(
    source: str,
    split: str | None = None,
    images: Sequence[str] = (),
    threshold: float = 0.5,
    limit: int | None = None,
    device: str | None = None,
    precision: str = "auto",
    min_size: int | None = None,
    output: Path | None = None,
    file_format: str = "png",
    **model_options: Any,
) -> None:
    directory = _select_directory(output, "compare", ["comparison", "curves"])
    from ..analysis.compare import Comparison, draw_score_curves, load_labelled_data
    from ..analysis.sources import make_model_sources
    from ..engine import Predictor
    from ..fileio.csv_tables import write_spreadsheet

    predictors = [
        (name, Predictor(weights, config, min_size=min_size, device=device, precision=precision))
        for name, weights, config in make_model_sources(**model_options)
    ]
    dataset = load_labelled_data(source, split)  # after the configs, which may register it
    comparison = Comparison(predictors, dataset)
    named_records = [dataset.find_record(name) for name in images]
    image_count, held_out = len(dataset.records), comparison.find_held_out_records()
    if len(held_out) < image_count:
        outcome = "so its scores will be too high"
        if held_out and split != "train":
            dataset, outcome = dataset._replace(records=held_out), "so those are excluded"
        print(
            f"A model was trained on {image_count - len(held_out)} of the {image_count} images, "
            f"or on copies of them, {outcome}"
        )
    figure = comparison.draw_predictions(named_records or dataset.sample_records(4), threshold)
    _write_figure(figure, directory / f"comparison.{file_format}")

    records = dataset.sample_records(limit) if limit else dataset.records
    curves = comparison.score_models(records)
    rows = zip(curves.names, curves.values.round(3).tolist(), strict=True)
    write_spreadsheet(
        directory / "curves.csv",
        ["model", "metric", *curves.columns],
        ([name, curves.metric, *values] for name, values in rows),
    )
    print(f"Scored {len(records)} of the {image_count} images")
    _write_figure(draw_score_curves(curves), directory / f"curves.{file_format}")


def run_scores(
    runs: Sequence[Path], metrics: Sequence[str] = (), table_format: str = "markdown"
) -> None:
    from ..analysis.scores import format_scores, read_experiments

    print(format_scores(read_experiments(runs), metrics, latex=table_format == "latex"))


def _select_directory(requested: Path | None, command: str, stems: Sequence[str]) -> Path:
    """Return an output directory that contains at most this command's files, named ``stems``."""
    require_detectron2(_COMMAND)
    if requested and requested.suffix[1:].lower() in (*_FORMATS, "jpg"):
        raise InputError(f"--output is a directory, got {requested}: --format sets the file type")
    names = [f"{stem}.{suffix}" for stem in stems for suffix in (*_FORMATS, "csv")]
    return select_output_directory(requested, f"output/{command}", names)


def _load_probes(min_size: int | None = None, **source_options: Any) -> list[Any]:
    from ..analysis.probe import Probe
    from ..analysis.sources import make_model_sources

    return [Probe(source, min_size) for source in make_model_sources(**source_options)]


def _write_figure(figure: Any, path: Path) -> None:
    from ..analysis.figures import save_figure

    save_figure(figure, path)
    print(f"Wrote {path}", flush=True)


def _add_layer_options(add: AddArgument) -> None:
    add("images", nargs="+", type=Path, metavar="IMAGE")
    _add_model_options(add)
    summary = "module names, as `flops` lists them (default: the backbone's outputs)"
    add("--layers", nargs="+", metavar="NAME", help=summary)


def _add_model_options(add: AddArgument) -> None:
    add("--weights", nargs="+", metavar="FILE", help="one for each model (default: bundled)")
    summary = "if the weights need one: one for all, or one for each with - for none"
    add("--config", nargs="+", dest="configs", metavar="NAME", help=summary)
    add("--names", nargs="+", metavar="NAME", help="of the models (default: from their paths)")


def _add_figure_options(add: AddArgument, command: str) -> None:
    add("--min-size", type=int, metavar="PIXELS", help="the short side of the model's input")
    add("--output", type=Path, metavar="DIR", help=f"(default: a new output/{command})")
    add("--format", dest="file_format", choices=_FORMATS, help="(default: png)")


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:\s*[xX×,]\s*(\d+))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a height and width such as 800x1280")
    return int(match[1]), int(match[2] or match[1])


def _parse_point(text: str) -> tuple[float, float]:
    if not (match := re.fullmatch(r"(\d+\.?\d*)\s*,\s*(\d+\.?\d*)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an x and y in pixels such as 320,240")
    return float(match[1]), float(match[2])


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
