"""Shared fixtures. torch is imported lazily, since the field side's tests run without it."""

import gc
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as mask_utils

from undersea.labels.formats.coco import read_coco

ROOT = Path(__file__).parents[1]


def pytest_collection_finish():
    """Keep the garbage collector from repeatedly scanning the objects of imported modules."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _export_helpers_path():
    """Let the subprocesses of tests import ``helpers`` from any working directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_state(tmp_path_factory):
    """Keep the paths that surveys and runs record out of the user's state directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of fixtures and real data, which is not part of the repository."""
    directory = ROOT.parent / "shared"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {directory}")
    return directory


@pytest.fixture(scope="session")
def parity(shared, tmp_path_factory):
    """Return a loader of a fixture's checkpoint in the published layout, and its outputs."""
    import torch

    make_state_dict = runpy.run_path(str(shared / "parity/make_checkpoint.py"))["state_dict"]
    directory = tmp_path_factory.mktemp("published")

    def load_fixture(name):
        source, path = shared / "parity" / name, directory / f"{name}.pth"
        if not path.exists():
            meta = json.loads((source / "meta.json").read_text())
            torch.save({"meta": meta, "state_dict": make_state_dict(source / "recipe.json")}, path)
        return path, dict(np.load(source / "expected.npz"))

    return load_fixture


@pytest.fixture(autouse=True)
def _seed_generators():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(scope="session")
def _synthetic_root(tmp_path_factory):
    """Synthetic scenes in the directory layouts of UIIS, USIS10K and SUIM."""
    from undersea.data.synthetic import write_synthetic_split

    root = tmp_path_factory.mktemp("datasets")
    for seed, (split, count) in enumerate([("train", 6), ("val", 3), ("test", 3)]):
        labels = write_synthetic_split(root / "USIS10K", split, count, seed, size=(96, 128))
        name = f"multi_class_annotations/multi_class_{split}_annotations.json"
        for copy in (root / "USIS10K" / name, root / f"UIIS/UDW/annotations/{split}.json"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(labels, copy)
        shutil.copytree(root / "USIS10K" / split, root / "UIIS/UDW" / split)

        suim = root / "SUIM" / {"train": "train_val", "val": "unused", "test": "TEST"}[split]
        shutil.copytree(root / "USIS10K" / split, suim / "images")
        (suim / "masks").mkdir()
        for record in read_coco(labels, suim / "images").records:
            colours = np.zeros((96, 128, 3), np.uint8)
            for instance in record["annotations"]:
                mask = mask_utils.decode(instance["segmentation"]) > 0
                colours[mask, instance["category_id"]] = 255
            cv2.imwrite(str(suim / "masks" / f"{Path(record['file_name']).stem}.bmp"), colours)
    return root


@pytest.fixture
def datasets(_synthetic_root, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(_synthetic_root))
    return _synthetic_root


@pytest.fixture
def real_datasets(shared, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(shared / "data"))
    return shared / "data"
