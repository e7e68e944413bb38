"""The timed stages: pairs of the speed benchmark's candidates, each with a target."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch

from undersea.engine.environment import PRECISIONS
from vit_uwa.ops import loader

from ..speed import baseline, workloads
from ..speed.benchmark_config import BenchmarkConfig
from ..speed.synthetic_inputs import AttentionShape, ForwardCall, make_operator_call
from ..speed.timing import (
    Candidate,
    Measurement,
    compare_candidates,
    make_candidate,
    measure_short_calls,
)
from . import baselines
from .report import Check, CheckResult, Status
from .run_config import RunConfig

_MAX_RELATIVE_ERROR = 0.03  # allows bfloat16 rounding, but not a different computation


def make_speed_check(
    candidate: Candidate,
    reference: Candidate,
    min_speed_up: float,
    max_milliseconds: float = math.inf,
) -> Check:
    """Return a check of the candidate's speed-up over ``reference``, and of its absolute time."""

    def run_check() -> CheckResult:
        results = compare_candidates([candidate, reference])
        measurement, _ = next(results)
        try:
            reference_measurement, speed_up = next(results)
        except ModuleNotFoundError as error:
            return CheckResult(Status.NOT_RUN, str(error), measurement)
        except Exception as error:
            return CheckResult(
                Status.FAILED, f"the baseline: {error!r}".splitlines()[0], measurement
            )
        meets_target = speed_up >= min_speed_up and 1000 * measurement.seconds <= max_milliseconds
        status = Status.PASSED if meets_target else Status.MISSED
        return CheckResult(status, "", measurement, reference_measurement, speed_up)

    limit = f" and {max_milliseconds} ms" if math.isfinite(max_milliseconds) else ""
    return Check(
        f"{candidate.name}, against {reference.name}", f"{min_speed_up}×{limit}", run_check
    )


def make_operator_checks(run: RunConfig) -> Iterator[Check]:
    for name, shape in run.attention_shapes.items():
        make = partial(_make_attention_candidate, run, shape, baselines.make_grid_sample_call)
        detr = make("Deformable DETR's float32", baselines.make_detr_call, "float32")
        for precision, min_speed_up in ("float32", 2), ("bfloat16", 4):
            candidate = make(f"{name}, {precision}", make_operator_call, precision)
            deformops = make("deformops", baselines.make_deformops_call, precision)
            yield make_speed_check(candidate, detr, min_speed_up)
            yield make_speed_check(candidate, deformops, min_speed_up=1)


def make_layer_checks(run: RunConfig) -> Iterator[Check]:
    all_shapes = list(run.attention_shapes.items())
    for compiled, shapes in (False, all_shapes), (True, all_shapes[:2]):  # compilation is slow
        layer = partial(baselines.make_layer_call, compiled=compiled)
        deformops = partial(baselines.make_deformops_layer_call, compiled=compiled)
        for precision, (name, shape) in product(("bfloat16", "float32"), shapes):
            make = partial(_make_attention_candidate, run, shape, baselines.make_layer_call)
            candidate = make(f"{name}, {precision}{', both compiled' * compiled}", layer, precision)
            yield make_speed_check(candidate, make("deformops", deformops, precision), 1.5)


def make_training_checks(run: RunConfig) -> Iterator[Check]:
    step = partial(workloads.prepare_training, preloaded=True)
    for config in (run.watermask, run.vit_uwa):
        unoptimized = make_candidate("its plain float32", partial(step, optimized=False), config)
        yield make_speed_check(make_candidate(_format_name(config), step, config), unoptimized, 2)


def make_inference_checks(run: RunConfig) -> Iterator[Check]:
    precision = run.watermask.resolved_precision
    stock = make_candidate(
        f"{baseline.NAME} in {precision}",
        partial(baseline.prepare_inference, precision=PRECISIONS[precision]),
        run.watermask,
    )
    eager = make_candidate(
        "its eager float32",
        partial(workloads.prepare_inference, cuda_graphs=False),
        replace(run.vit_uwa, precision="float32"),
    )
    targets = [(run.watermask, stock, 2, 10), (run.vit_uwa, eager, 3, 16)]
    for compiled, (config, reference, speed_up, milliseconds) in product((False, True), targets):
        name = f"{_format_name(config)}{', compiled' * compiled}"
        workload = partial(workloads.prepare_inference, compiled=compiled)
        candidate = make_candidate(name, workload, config)
        yield make_speed_check(candidate, reference, speed_up, milliseconds)


def make_survey_checks(run: RunConfig) -> Iterator[Check]:
    batched, unbatched = (
        make_candidate(name, partial(workloads.prepare_frames, batch_size=size), run.slim)
        for name, size in [(f"{_format_name(run.slim)}, batches of 8", 8), ("single frames", 1)]
    )
    yield make_speed_check(batched, unbatched, min_speed_up=2)


def _make_attention_candidate(
    run: RunConfig,
    shape: AttentionShape,
    reference_factory: baselines.CallFactory,
    name: str,
    factory: baselines.CallFactory,
    precision: str,
) -> Candidate:
    """Return a forward and backward pass that is timed only if it matches the float32 reference."""

    def make_call(factory: baselines.CallFactory, precision: str) -> ForwardCall:
        torch.manual_seed(0)
        return factory(shape, run.device, PRECISIONS[precision])

    @cache
    def measure_call() -> Measurement:
        if not run.dry_run and loader.get_kernels(torch.cuda.current_device()) is None:
            raise RuntimeError("the CUDA kernels did not load")
        call = make_call(factory, precision)
        work = call.prepare_backward()
        expected = make_call(reference_factory, "float32").forward().detach()
        error = (call.forward().detach() - expected).norm() / expected.norm()
        if not error < _MAX_RELATIVE_ERROR:
            raise ValueError(f"the output differs from the reference by {error:.0%}")
        return measure_short_calls(work, run.device, run.repeats)

    return Candidate(name, measure_call)


def _format_name(config: BenchmarkConfig) -> str:
    return f"{config.config_file}, {config.size[0]}×{config.size[1]}, {config.resolved_precision}"
