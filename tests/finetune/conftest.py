import pytest
import torch
from detectron2.config import instantiate

from helpers import tiny_configs
from helpers.label_writers import make_scenes, write_coco
from undersea import load_config
from undersea.checkpoint import describe_config, save_model
from undersea.cli import main
from undersea.config.loading import set_num_classes


def _build_seeded_model(cfg):
    """Build a model with a fixed seed, since session fixtures run before a test's seed is set."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return instantiate(cfg.model)


@pytest.fixture(scope="session")
def initial_weights(tmp_path_factory):
    """A tiny, untrained model file with the architecture of format 2."""
    cfg, names = load_config(*tiny_configs.SLIM), ["Fish", "eel", "wrecks-ruins"]
    set_num_classes(cfg.model, len(names))
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    save_model(_build_seeded_model(cfg), describe_config(cfg, names), path)
    return path


@pytest.fixture(scope="session")
def joint_weights(tmp_path_factory):
    """A tiny, untrained model file with the bundled architecture, including a cover head."""
    cfg, names = load_config(*tiny_configs.JOINT), ["fish", "eel"]
    cfg.model.backbone.num_stages = cfg.model.backbone.vit.depth = 2  # quicker to export
    cfg.model.backbone.token_strides = [20, 40]
    cfg.model.backbone.vit.frozen = True  # as tools/bundle.py sets it
    set_num_classes(cfg.model, len(names))
    path = tmp_path_factory.mktemp("start") / "joint.safetensors"
    model = _build_seeded_model(cfg)
    for name, parameter in model.roi_heads.mask_head.named_parameters():
        if name.endswith("predictor.bias"):  # untrained, it might predict only empty masks
            parameter.data.fill_(1)
    save_model(model, describe_config(cfg, names), path)
    return path


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """A function that runs a command in the test's temporary directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: main([*map(str, arguments)])


@pytest.fixture
def data_directory(tmp_path):
    """COCO labels whose two splits number their classes differently, from 0."""
    root = tmp_path / "data"
    write_coco(root / "train.json", root / "train", make_scenes(0, 8))
    ids = {"fish": 0, "récif": 5, "wrecks/ruins": 3}
    write_coco(root / "val.json", root / "val", make_scenes(1, 4), ids)
    return root
