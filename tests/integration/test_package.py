"""The package as a user installs it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from helpers.synthetic_media import read_csv_rows

ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_checked(*command, **options):
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel, built from an sdist in an environment without torch."""
    directory = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(
        ".*", "*.egg-info", "__pycache__", "build", "datasets", "output"
    )
    source = shutil.copytree(ROOT, directory / "source", ignore=ignored)
    run_checked(sys.executable, "-m", "build", "--outdir", directory, source)
    shutil.rmtree(source)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel):
    site = wheel.with_name("site")
    run_checked(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    return site


@pytest.mark.slow
@pytest.mark.network
def test_wheel_runs_demo_outside_checkout(installed, tmp_path):
    paths = os.pathsep.join([str(installed), os.environ["PYTHONPATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}}
    code = "import undersea.configs as c, vit_uwa as v; print(*c.__path__, *v.__path__)"
    package_paths = run_checked(sys.executable, "-c", code, **options).split()
    assert all(Path(path).is_relative_to(installed) for path in package_paths)
    assert not [*installed.glob("**/benchmark*")]
    assert (installed / "vit_uwa/ops/csrc/deform_attn.cu").exists()

    output = run_checked(
        sys.executable, installed / "bin/undersea", "demo", "--steps", "3", **options
    )
    assert "synthetic" in output
    assert len(list((tmp_path / "output/demo/survey/overlays").glob("*.jpg"))) == 24
    assert "synthetic_0001.jpg" in (tmp_path / "output/demo/survey/report.html").read_text("utf-8")


@pytest.mark.parametrize("program", [["bin/undersea", "demo"], [ROOT / "tools/train_net.py", "-h"]])
@pytest.mark.slow
@pytest.mark.network
def test_missing_detectron2_error_is_single_line(installed, program, tmp_path):
    import wrapt

    (tmp_path / "wrapt").symlink_to(wrapt.__path__[0])
    environment = {"PYTHONPATH": os.pathsep.join([str(installed), str(tmp_path)])}
    result = run_command(sys.executable, "-S", *program, cwd=installed, env=environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "conda install -c conda-forge detectron2" in line


@pytest.mark.slow
@pytest.mark.network
def test_wheel_surveys_without_extras(wheel, shared, tmp_path):
    """Install the wheel in a new environment, where pip adds neither torch nor Detectron2."""
    run_checked(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/undersea"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    run_checked(
        python, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", wheel, **options
    )
    packages = run_checked(python, "-m", "pip", "list", **options)
    assert not re.search("torch|detectron2|timm|huggingface", packages)

    run_checked(command, "download", **options)
    run_checked(command, "predict", shared / "data/video/fish.mp4", "--fps", "0.1", **options)
    run_checked(command, "report", "survey", "--threshold", "0.3", **options)
    (fish,) = (row for row in read_csv_rows(tmp_path / "survey/maxn.csv") if row["class"] == "fish")
    assert int(fish["maxn"]) > 5
    with subprocess.Popen(
        [command, "review", "survey"], stdout=subprocess.PIPE, **options
    ) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline().decode())[0]
            with build_opener(ProxyHandler({})).open(address) as response:
                assert b"main.js" in response.read()
        finally:
            server.terminate()
    assert '`pip install ".[train]"`' in run_command(command, "train", "labels", **options).stderr


def test_help_does_not_import_torch():
    code = "from undersea.cli import main; main(['--help'])"
    result = run_command(sys.executable, "-X", "importtime", "-c", code)
    assert "convert" in result.stdout
    assert "undersea.cli" in result.stderr
    assert "torch" not in result.stderr


def test_field_side_tests_do_not_import_torch():
    directories = "fileio", "geometry", "inference", "labels", "media", "survey"
    paths = [path for name in directories for path in ROOT.glob(f"tests/{name}/test_*.py")]
    paths.remove(ROOT / "tests/survey/test_torch_backend.py")
    code = "import pytest, sys; sys.exit(pytest.main() or 'torch' in sys.modules)"
    output = run_checked(sys.executable, "-c", code, "--collect-only", "-q", *paths, cwd=ROOT)
    assert "test_survey.py" in output


def test_changelog_starts_with_current_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[0] == version


@pytest.mark.slow
def test_library_calls_leave_process_state_unchanged(datasets, tmp_path):
    code = """
import ctypes, logging, os, random, signal, sys, warnings
import cv2, detectron2.engine, numpy as np, PIL.Image, timm, torch
from detectron2.utils.file_io import PathManager

def is_freed_memory_returned():
    def get_resident_bytes():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    before = get_resident_bytes()
    arrays = [np.ones(20_000_000, np.uint8) for _ in range(20)]
    del arrays
    return get_resident_bytes() - before < 200e6

def get_state():
    loggers = map(logging.getLogger, ("", "detectron2", "undersea", "tifffile"))
    return (
        PIL.Image.MAX_IMAGE_PIXELS, cv2.utils.logging.getLogLevel(), cv2.getNumThreads(),
        [(logger.level, logger.propagate, logger.handlers[:]) for logger in loggers],
        list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD))),
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), os.environ.get("PYTHONHASHSEED"), PathManager._enable_logging,
        [rule for rule in warnings.filters if "meshgrid" in str(rule)], is_freed_memory_returned(),
    )

before = get_state()
import undersea
from helpers import tiny_configs
from undersea.engine import train
overrides = [*tiny_configs.WATERMASK[1], "train.max_iter=1", f"train.output_dir={sys.argv[1]}/run"]
train(undersea.load_config(tiny_configs.WATERMASK[0], overrides))
weights = f"{sys.argv[1]}/run/model.safetensors"
undersea.Predictor(weights)(np.zeros((64, 64, 3), np.uint8))
photos = os.environ["DETECTRON2_DATASETS"] + "/USIS10K/val"
undersea.predict(photos, sys.argv[1] + "/out", weights=weights)
assert before[-1] and get_state() == before, [a == b for a, b in zip(before, get_state())]
"""
    run_checked(sys.executable, "-c", code, tmp_path, cwd=tmp_path)
