"""The notebook, the README's experiment, and the READMEs of the two projects."""

import json
import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from benchmarks.speed.baseline import build_stock_config
from helpers.synthetic_media import read_csv_rows
from undersea import load_config
from undersea.cli import main
from undersea.data.synthetic import write_synthetic_split
from undersea.engine import train
from update_model_tables import READMES, update_tables

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_notebook_fine_tunes_and_draws_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbclient.execute(nbformat.read(ROOT / "notebooks/quickstart.ipynb", 4), tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    (scores_path,) = tmp_path.glob("undersea-*/run/scores.json")
    scores = json.loads(scores_path.read_text())["segm"]
    assert max(scores["AP50-starfish"], scores["AP50-jellyfish"]) > 0


@pytest.fixture
def unregistered_reef():
    """Remove the README's data sets before and after a test, since other examples share them."""

    def remove_datasets():
        for catalog in (DatasetCatalog, MetadataCatalog):
            for name in ("reef_train", "reef_val"):
                catalog.pop(name, None)

    remove_datasets()
    yield
    remove_datasets()


@pytest.mark.slow
def test_readme_experiment_trains_and_compares(unregistered_reef, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val")):
        write_synthetic_split(tmp_path / "reef", split, 2, seed, size=(64, 64))
    readme = (ROOT / "README.md").read_text("utf-8")
    for name, code in re.findall(r"```python\n# (\w+)\.py\n(.*?)```", readme, re.S):
        code = re.sub(r"model_zoo.get_config\((.*)\)", r"load_config(\1, VIT_DETECTOR)", code)
        imports = (
            "from helpers.tiny_configs import VIT_DETECTOR\nfrom undersea import load_config\n"
        )
        Path(f"{name}.py").write_text(imports + code)
        train(load_config(f"{name}.py", ["train.max_iter=1", f"train.output_dir=output/{name}"]))
    assert "projection" in Path("output/ours/log.txt").read_text()

    weights = [f"output/{name}/model_best.pth" for name in ("base", "ours")]
    main(
        ["analyze", "compare", "reef_val", "--weights", *weights, "--config", "base.py", "ours.py"]
    )
    rows = read_csv_rows(tmp_path / "output/compare/curves.csv")
    assert [row["model"] for row in rows] == ["base/model_best", "ours/model_best"]


def test_project_readme_examples_run():
    namespace = {"cfg": build_stock_config()}
    for path in READMES:
        (example,) = re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S)
        exec(example, namespace)
    assert namespace["maps"]["res5"].shape == (1, 192, 4, 6)
    assert namespace["cfg"].MODEL.WATERMASK.NUM_NEIGHBOURS == 11


def test_table_tool_reproduces_readme_row_and_reads_scores(tmp_path):
    name = "uiis/watermask_r50_1x"
    lines = (ROOT / "projects/watermask/README.md").read_text("utf-8").splitlines()
    header, row = (
        next(line for line in lines if line.startswith(f"| {start} |"))
        for start in ("Config", f"`{name}`")
    )
    for seed in (0, 1):
        (directory := tmp_path / name / f"seed{seed}").mkdir(parents=True)
        (directory / "scores.json").write_text(json.dumps({"segm": {"AP": 20 + seed}}))
    updated = update_tables(f"{header}\n| `{name}` | 0 | 0 | 23.3 | |\n", tmp_path)
    assert updated.splitlines()[1].split("|")[:-2] == row.split("|")[:-2]
    assert updated.endswith("| 20.5 ± 0.7 |\n")
