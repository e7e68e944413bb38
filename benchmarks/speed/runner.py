"""Build the comparisons of each benchmark task, and print their results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from undersea.config.loading import iterate_nodes, load_config
from undersea.errors import InputError
from vit_uwa.ops import ms_deform_attn
from vit_uwa.ops.reference import ms_deform_attn_reference

from . import baseline, survey_workloads, timing, workloads
from .benchmark_config import BenchmarkConfig
from .timing import Candidate, Workload, compare_candidates, describe_device, make_candidate

_SUBPROCESS_TASKS = "survey", "startup"  # their memory is used by another process

Configs = Sequence[BenchmarkConfig]
Comparisons = Iterator[list[Candidate]]  # each list starts with its baseline


def run_benchmark(tasks: Sequence[str], configs: Configs) -> None:
    """Print a row as each candidate finishes. ``configs`` differ only in ``config_file``."""
    first = configs[0]
    for config in configs:
        model = load_config(config.config_file, config.overrides).model  # fails before any timing
        if "operator" in tasks and not any("vit" in node for node in iterate_nodes(model)):
            raise InputError(f"{config.config_file} does not use the operator")
    if not first.footage and {"photo", "survey"} & set(tasks):
        raise InputError("the photo and survey tasks need --footage")
    photo_count = len(first.find_photos()) if "photo" in tasks else 0
    print(f"{describe_device(first.torch_device)}; images of {first.size[0]}×{first.size[1]}")
    timing.run_in_subprocess(first.write_scenes)

    for task in tasks:
        print(f"\n{task:<64}{'seconds':>9}{'share':>8}{'peak GiB':>10}")
        for candidates in TASKS[task](configs):
            results = zip(candidates, compare_candidates(candidates), strict=True)
            for candidate, (measurement, relative_time) in results:
                seconds = measurement.seconds / (photo_count if task == "photo" else 1)
                ratio = f"{relative_time:.2f}" if len(candidates) > 1 else ""
                peak = "" if task in _SUBPROCESS_TASKS else f"{measurement.peak_gib:.2f}"
                print(f"  {candidate.name:<62}{seconds:>9.3f}{ratio:>8}{peak:>10}", flush=True)


def _compare_inference(configs: Configs) -> Comparisons:
    candidates = [make_candidate(baseline.NAME, baseline.prepare_inference, configs[0])]
    for config in configs:
        candidates += _vary_precision(config.config_file, workloads.prepare_inference, config)
        if config.compile:
            workload = partial(workloads.prepare_inference, compiled=True)
            candidates.append(make_candidate(f"{candidates[-1].name}, compiled", workload, config))
    yield candidates


def _compare_training(configs: Configs) -> Comparisons:
    unoptimized = partial(workloads.prepare_training, optimized=False)
    for config in configs:
        yield [
            make_candidate(f"{config.config_file}, plain float32", unoptimized, config),
            *_vary_precision(config.config_file, workloads.prepare_training, config),
        ]


def _compare_loading(configs: Configs) -> Comparisons:
    name = "stock DatasetMapper, which resizes and flips"
    candidates = [make_candidate(name, baseline.prepare_loading, configs[0])]
    for config in configs:
        candidates.append(make_candidate(config.config_file, workloads.prepare_loading, config))
    yield candidates


def _compare_evaluation(configs: Configs) -> Comparisons:
    candidates = [make_candidate(baseline.NAME, baseline.prepare_evaluation, configs[0])]
    for config in configs:
        candidates += _vary_precision(config.config_file, workloads.prepare_evaluation, config)
    yield candidates


def _compare_operator(configs: Configs) -> Comparisons:
    for config, is_injector, backward in product(configs, (True, False), (False, True)):
        case = f"{'injector' if is_injector else 'extractor'}{' with backward' * backward}"
        workload = partial(workloads.prepare_operator, is_injector=is_injector, backward=backward)
        operators = {"grid_sample": ms_deform_attn_reference, config.config_file: ms_deform_attn}
        yield [
            make_candidate(f"{name}, {case}", partial(workload, operator=operator), config)
            for name, operator in operators.items()
        ]


def _compare_dsgat(configs: Configs) -> Comparisons:
    yield [make_candidate("nothing: the memory of the imports", workloads.prepare_noop, configs[0])]
    for size in (3, 2):
        workload = partial(workloads.prepare_dsgat, patch_size=size)
        yield [make_candidate(f"patches of {size}×{size} cells", workload, configs[0])]


def _compare_photo(configs: Configs) -> Comparisons:
    config = configs[0]
    name = config.weights.name if config.weights else "the bundled model"
    candidates = _vary_precision(f"{name} in Predictor", workloads.prepare_photos, config)
    candidates += _vary_precision(f"{name} in a survey", survey_workloads.prepare_detector, config)
    if config.yolo:
        candidates += _vary_precision(config.yolo, survey_workloads.prepare_yolo, config)
    yield candidates


def _compare_survey(configs: Configs) -> Comparisons:
    for path in configs[0].footage:
        config = replace(configs[0], footage=[path])
        yield [make_candidate(path.name, survey_workloads.prepare_predict_command, config)]


def _compare_startup(configs: Configs) -> Comparisons:
    yield [make_candidate("undersea --help", survey_workloads.prepare_startup, configs[0])]


def _vary_precision(name: str, workload: Workload, config: BenchmarkConfig) -> list[Candidate]:
    """Return a candidate in float32, and one in the requested precision if that differs."""
    return [
        make_candidate(f"{name}, {precision}", workload, replace(config, precision=precision))
        for precision in dict.fromkeys(["float32", config.resolved_precision])
    ]


TASKS = {
    "inference": _compare_inference,
    "training": _compare_training,
    "loading": _compare_loading,
    "evaluation": _compare_evaluation,
    "operator": _compare_operator,
    "dsgat": _compare_dsgat,
    "photo": _compare_photo,
    "survey": _compare_survey,
    "startup": _compare_startup,
}
