"""Exported files against torch, in ONNX Runtime as well as in the runtime that surveys use."""

import json
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from detectron2.config import instantiate
from scipy.special import logit

from helpers import tiny_configs
from helpers.synthetic_media import read_csv_rows
from undersea import InputError, load_config, predict
from undersea.checkpoint import describe_config, load_model, save_model
from undersea.cli import main
from undersea.data.mappers import to_tensor
from undersea.data.synthetic import draw_scene
from undersea.export import export_model
from undersea.export.verification import compare_with_torch
from undersea.fileio.checksums import CHECKSUM_PLACEHOLDER, embed_checksum
from undersea.inference import ModelOptions, load_detector
from undersea.inference.backends.openvino_compiler import compile_graph
from undersea.modeling.comparison import find_difference, to_arrays
from undersea.modeling.introspection import limit_detections, predict_compact


def save_tiny_model(config_name, path):
    """Save a tiny model without zero-initialized parameters, so every layer affects its outputs."""
    torch.manual_seed(0)
    cfg = load_config(*getattr(tiny_configs, config_name))
    # Tracing takes time for each layer, however narrow.
    if config_name == "UPERNET":
        cfg.model.backbone.update(fusion="last", num_stages=1, extra_extractors=0)
        cfg.model.backbone.vit.depth, cfg.dataloader.test.mapper.min_size = 1, 80
    elif config_name == "VIT_MASK_RCNN":
        cfg.model.backbone.bottom_up.update(num_stages=1, extra_extractors=0)
        cfg.model.backbone.bottom_up.vit.depth = 2
    elif config_name == "CASCADE_WATERMASK":
        del cfg.model.roi_heads.stages[1]
    model = instantiate(cfg.model)
    for name, parameter in model.named_parameters():
        if not parameter.any() or "cls_score" in name or "predictor" in name:
            parameter.data.normal_(std=0.1)
    description = describe_config(cfg, list(cfg.dataloader.class_names))
    if (
        config_name == "CASCADE_WATERMASK"
    ):  # as if fine-tuned, so that its graph must shift the scores
        thresholds = np.linspace(0.3, 0.6, len(description.class_names)).tolist()
        description = replace(description, count_thresholds=thresholds, maxn_thresholds=thresholds)
    save_model(model, description, path)
    return path


EXTENDED = [pytest.param(name, marks=pytest.mark.extended) for name in ("VIT_MASK_RCNN", "UPERNET")]


@pytest.fixture(scope="module", params=["CASCADE_WATERMASK", *EXTENDED])
def exported(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    weights = save_tiny_model(request.param, directory / "model.safetensors")
    output = directory / "model.onnx"
    with output.with_suffix(".log").open("w", encoding="utf-8") as log, redirect_stdout(log):
        main(["export", str(weights), str(output)])
    return weights, output


@pytest.mark.slow
def test_onnx_runtime_matches_torch_with_documented_inputs(exported, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    (model, _), session = load_model(exported[0]), onnxruntime.InferenceSession(exported[1])
    limit_detections(model, 0.05, 10)
    for size in [(70, 30), (65, 330)]:  # the second is wide enough for the high-pass to wrap
        image = draw_scene(np.random.default_rng(0), *size)[0]
        with torch.no_grad():
            expected = to_arrays(*predict_compact(model, [{"image": to_tensor(image)}]))
        arrays = session.run(None, {"image": np.float32(image[..., ::-1].transpose(2, 0, 1)[None])})
        names = [output.name for output in session.get_outputs()]
        assert "class_logits" in expected or len(expected["scores"])
        assert find_difference(dict(zip(names, arrays, strict=True)), expected, 0.01) is None


@pytest.mark.slow
def test_export_has_only_standard_operators_and_no_local_paths(exported):
    onnx.checker.check_model(graph := onnx.load(exported[1]))
    assert {node.domain for node in graph.graph.node} == {""}
    assert json.loads(graph.metadata_props[0].value)["model"]["classes"]
    for directory in (exported[0].parent, Path(torch.__file__).parent, Path(__file__).parents[2]):
        assert bytes(directory) + b"/" not in exported[1].read_bytes()


@pytest.mark.slow
def test_survey_counts_match_between_torch_and_onnx(exported, datasets, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    photo, tables = min((datasets / "USIS10K/val").iterdir()), []
    for weights in exported:
        options = {"weights": weights, "threshold": 0.13, "precision": "float32", "tile": 0}
        result = predict(photo, tmp_path / weights.name, progress=False, **options)
        (row,) = read_csv_rows(result.report.parent / "counts.csv")
        tables.append([float(row[key]) for key in row if key.startswith(("count_", "cover_"))])
    assert any(tables[0])
    assert tables[1] == pytest.approx(tables[0], abs=0.1)


@pytest.mark.slow
def test_loading_shifts_scores_of_unshifted_graph(exported, monkeypatch):
    """Older files list thresholds that their graphs do not apply."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(exported[1].parent))
    choice = ModelOptions(exported[1], precision="float32")
    image = draw_scene(np.random.default_rng(0), 64, 96)[0]
    unshifted = load_detector(choice)(image, 0.1).scores

    def compile_unshifted_graph(*arguments):
        compiled, metadata = compile_graph(*arguments)
        metadata["model"].update(count_thresholds=[0.2] * 7, maxn_thresholds=[0.8] * 7)
        return compiled, metadata

    monkeypatch.setattr(
        "undersea.inference.backends.openvino_backend.compile_graph", compile_unshifted_graph
    )
    detector = load_detector(choice)
    assert len(unshifted) or not detector.info.object_classes
    assert logit(detector(image, 4 / 13).scores) == pytest.approx(
        logit(unshifted) + np.log(4), abs=1e-4
    )
    assert detector.info.maxn_thresholds == pytest.approx([16 / 17] * 7)


@pytest.mark.slow
def test_export_prints_compared_outputs(exported):
    assert exported[1].with_suffix(".log").read_text("utf-8").partition("MB. ")[2] in (
        "It matches torch in 20 detections at 91×64 and 50×73.\n",
        "It matches torch in the class maps at 113×80 and 62×91.\n",
    )


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["CASCADE_WATERMASK"], indirect=True)
def test_comparison_reports_absence_of_detections(exported, tmp_path):
    model, description = load_model(exported[0])
    # These deltas give every proposal a size of zero.
    bias = model.proposal_generator.rpn_head.anchor_deltas.bias.data.fill_(-100)
    graph, name = onnx.load(exported[1]), "model.proposal_generator.rpn_head.anchor_deltas.bias"
    (initializer,) = (tensor for tensor in graph.graph.initializer if tensor.name == name)
    initializer.raw_data = bias.numpy().tobytes()
    checksum = json.loads(graph.metadata_props[0].value)["sha256"]
    data = graph.SerializeToString().replace(checksum.encode(), CHECKSUM_PLACEHOLDER.encode())
    (tmp_path / "empty.onnx").write_bytes(embed_checksum(data))
    summary = compare_with_torch(tmp_path / "empty.onnx", model, description)
    assert summary.startswith("No boxes, scores or masks could be compared")


@pytest.mark.slow
def test_comparison_rejects_different_weights(exported):
    model, description = load_model(exported[0])
    for parameter in model.backbone.parameters():
        parameter.data.mul_(1.2)
    with pytest.raises(InputError, match="differs from the original"):
        compare_with_torch(exported[1], model, description)


@pytest.mark.parametrize(
    ("config_name", "component"),
    [("ATSS", "ATSSHead"), ("GFL", "GFLHead"), ("MASK2FORMER", "Mask2FormerHead")],
)
def test_export_names_unsupported_component(config_name, component, tmp_path):
    with pytest.raises(InputError, match=f"cannot be exported, because of its {component}"):
        export_model(
            save_tiny_model(config_name, tmp_path / "model.safetensors"), tmp_path / "model.onnx"
        )
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_loading_rejects_damaged_or_foreign_file(exported, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(exported[1].read_bytes()[:5000])
    foreign = onnx.load(exported[1])
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    zeroed = onnx.load(exported[1])
    weight = max(zeroed.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = bytes(len(weight.raw_data))
    onnx.save(zeroed, tmp_path / "zeroed.onnx")
    causes = {"truncated": "ONNX model", "foreign": "does not describe", "zeroed": "its checksum"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=rf"{name}\.onnx .*{cause}"):
            load_detector(ModelOptions(tmp_path / f"{name}.onnx"))
