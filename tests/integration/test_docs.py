"""The manual's examples and tables."""

import json
import re
from pathlib import Path

import pytest
from detectron2.config import instantiate
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from benchmarks.speed.baseline import build_stock_config
from helpers import tiny_configs
from undersea import Predictor, load_config
from undersea.config.loading import list_config_names
from undersea.data.synthetic import write_synthetic_split
from undersea.engine import train

ROOT = Path(__file__).parents[2]
PAPERS = (ROOT / "docs/papers.md").read_text("utf-8")
YACS, CONSTRUCTORS, BLOCK, LOSS, HOOKS, CUSTOM_CONFIG = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S
)
ABLATIONS = sorted(set(re.findall(r"\| `([\w.]+=[^`]+)` \|", PAPERS)))


def test_yacs_example_matches_direct_construction():
    cfg, namespace = build_stock_config(), {}
    cfg.MODEL.DEVICE = "cpu"
    exec(YACS, {"cfg": cfg})
    exec(CONSTRUCTORS, namespace)
    model = build_model(cfg)
    assert repr(model.backbone.bottom_up) == repr(namespace["backbone"])
    assert type(model.roi_heads.mask_head) is type(namespace["head"])


def test_hook_and_writer_example_logs_scalar(datasets, tmp_path):
    name, tiny_overrides = tiny_configs.UPERNET
    cfg = load_config(name, [*tiny_overrides, f"train.output_dir={tmp_path}", "train.max_iter=1"])
    exec(HOOKS, {"cfg": cfg})
    train(cfg)
    assert json.loads((tmp_path / "copy.json").read_text().splitlines()[0])["largest_weight"] > 0
    assert (tmp_path / "model_best.pth").exists()


def test_block_and_loss_examples_train(datasets, tmp_path):
    (path := tmp_path / "gated.py").write_text(BLOCK + LOSS)
    overrides = [*tiny_configs.VIT_DETECTOR, "model.roi_heads.mask_head.dice_weight=2"]
    cfg = load_config(path, [*overrides, f"train.output_dir={tmp_path}", "train.max_iter=1"])
    train(cfg)
    metrics = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])
    losses = {name: value for name, value in metrics.items() if name.startswith("loss_")}
    assert 0 < losses["loss_mask_dice"] <= 2
    assert metrics["total_loss"] == pytest.approx(sum(losses.values()))
    backbone = Predictor(tmp_path / "model.safetensors", cfg).model.backbone.bottom_up
    assert backbone.injectors[0].gate.out_features == 1


@pytest.mark.slow
def test_custom_dataset_and_head_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val")):
        write_synthetic_split(tmp_path / "reef", split, 2, seed, size=(64, 64))
    Path("custom.py").write_text(CUSTOM_CONFIG)
    scores = train(load_config("custom.py", [*tiny_configs.VIT_DETECTOR, "train.max_iter=1"]))
    assert "AP-starfish" in scores["segm"]

    predictor = Predictor(
        "output/model_best.safetensors", load_config("custom.py", tiny_configs.VIT_DETECTOR)
    )
    assert predictor.model.roi_heads.mask_head.predictor.out_channels == 3


def test_paper_tables_name_existing_configs():
    config_names = re.findall(r"`((?:\w+/)?\w+_(?:\dx|\d+k))`", PAPERS)
    assert len(config_names) > 25
    assert len(ABLATIONS) > 25
    assert set(config_names) <= set(list_config_names())


@pytest.mark.parametrize("row", ABLATIONS)
def test_ablation_has_gradient_for_all_parameters(row, datasets):
    name, tiny_overrides = tiny_configs.WATERMASK_VIT
    overrides = row.split()
    if "stages=6" in row:
        overrides.append("model.backbone.bottom_up.vit.depth=6")
    cfg = load_config(name, [*tiny_overrides, *overrides])
    model = instantiate(cfg.model)
    with EventStorage():
        sum(model(next(iter(instantiate(cfg.dataloader.train)))).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("projects/*/*.md"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        content = (page.parent / (file or page.name)).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", content, re.M)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
        assert anchor in ["", *anchors]
