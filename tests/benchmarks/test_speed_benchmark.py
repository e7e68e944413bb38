"""Tests of the speed benchmark on tiny models. No assertion depends on real durations."""

import os
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog

from benchmarks.speed import baseline, timing, workloads
from benchmarks.speed.benchmark_config import DATASET, BenchmarkConfig
from benchmarks.speed.runner import TASKS, run_benchmark
from helpers import tiny_configs
from undersea.errors import InputError
from undersea.speed import prepare


def unregister_scenes():
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(DATASET, None)


@pytest.fixture
def config(tmp_path):
    yield BenchmarkConfig(
        *tiny_configs.WATERMASK_VIT,
        tmp_path,
        size=(64, 96),
        detection_count=3,
        foreground_count=4,
        image_count=2,
        repeats=1,
        device="cpu",
        precision="float32",
        baseline_overrides=["INPUT.MIN_SIZE_TEST", 64, "MODEL.RPN.POST_NMS_TOPK_TEST", 10],
    )
    unregister_scenes()


@pytest.fixture
def outputs(monkeypatch):
    """Run each workload once in this process, collect its output, and report n s for the nth."""
    outputs = []

    def measure_workload(workload, config):
        outputs.append(workload(config)())
        unregister_scenes()
        return timing.Measurement(len(outputs), 0)

    monkeypatch.setattr(timing, "measure_workload", measure_workload)
    monkeypatch.setattr(timing, "run_in_subprocess", lambda function, *args: function(*args))
    return outputs


@pytest.mark.slow
def test_run_benchmark_prints_a_row_per_candidate(config, outputs, tmp_path, capsys):
    config = replace(config, weights=tmp_path / "model.safetensors", footage=[tmp_path / DATASET])
    config.write_scenes()
    run_benchmark(list(TASKS), [config])
    assert [len(output["instances"]) for output in outputs[:2]] == [3, 3]
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert len(rows) == len(outputs) == 23
    assert [row[-2] for row in rows[:4]] == ["1.00", "2.00", "1.00", "1.33"]
    (photo_row,) = (row for row in rows if "survey," in row)
    assert photo_row[-3:-1] == ["10.500", "1.05"]  # 21 s for two photos, against 20 s


@pytest.mark.parametrize(
    ("task", "file_names", "message"),
    [("survey", [], "need --footage"), ("photo", ["dive.mp4"], "no photo in")],
)
def test_run_benchmark_rejects_invalid_footage(config, tmp_path, task, file_names, message):
    (tmp_path / "dive.mp4").touch()
    with pytest.raises(InputError, match=message):
        run_benchmark([task], [replace(config, footage=[tmp_path / name for name in file_names])])


@pytest.mark.slow
@pytest.mark.usefixtures("outputs")
def test_backbone_compiles_without_graph_breaks(config, monkeypatch):
    graphs, torch_compile = [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    def compile_full_graph(function, **_):
        return torch_compile(function, backend=record_graph, fullgraph=True)

    monkeypatch.setattr(torch, "compile", compile_full_graph)
    monkeypatch.setattr(prepare, "_use_cpu_kernels", lambda _: None)  # as on a GPU
    monkeypatch.setattr(baseline, "prepare_inference", workloads.prepare_noop)
    run_benchmark(["inference"], [replace(config, compile=True)])
    (graph,) = graphs
    assert "vit_uwa.ms_deform_attn" in graph.code
    # A tensor built from Python numbers needs a host-to-device copy at every call.
    assert not re.search(r"new_tensor|torch\.(as_)?tensor", graph.code)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [tiny_configs.UPERNET, tiny_configs.GFL, tiny_configs.CASCADE_VIT],
    ids=lambda model: model[0],
)
def test_run_benchmark_supports_meta_architecture(config, model, outputs):
    config = replace(config, config_file=model[0], overrides=model[1])
    run_benchmark(["inference", "training", "evaluation"], [config])
    assert outputs[-1].keys() & {"sem_seg", "bbox"}


def test_preloaded_training_step_runs_without_image_files(config, monkeypatch):
    batches = []

    def record_inputs(model):
        model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
        return model

    monkeypatch.setattr(workloads, "fix_proposals", record_inputs)
    config.write_scenes()
    run_step = workloads.prepare_training(config, preloaded=True)
    shutil.rmtree(config.scratch_directory / DATASET)
    run_step()
    run_step()
    first_batch, second_batch = batches
    assert first_batch[0]["image"] is second_batch[0]["image"]


def test_prepare_frames_splits_frames_into_batches(config):
    config.write_scenes()
    batches = workloads.prepare_frames(config, batch_size=4)()
    assert [len(batch) for batch in batches] == [4, 4]


@pytest.mark.parametrize(("repeats", "expected"), [(0, 100), (1, 9), (3, 2)])
def test_measure_workload_returns_median_without_warm_up(config, monkeypatch, repeats, expected):
    durations, elapsed = iter([100, 9, 1, 2]), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed)))

    def prepare_work(_):
        elapsed.append(1000)  # the setup must not be timed
        return lambda: elapsed.append(next(durations))

    measurement = timing.measure_workload(prepare_work, replace(config, repeats=repeats))
    assert measurement.seconds == expected


def prepare_pid_file(config):
    return lambda: (config.scratch_directory / "pid").write_text(str(os.getpid()))


@pytest.mark.slow
def test_candidate_is_measured_in_a_subprocess(config):
    measurement = timing.make_candidate("pid", prepare_pid_file, config).measure()
    assert int((config.scratch_directory / "pid").read_text()) != os.getpid()
    assert 0.05 < measurement.peak_gib < 24
