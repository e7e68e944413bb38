"""Compiling, shipping and finding the kernels."""

import contextlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from vit_uwa.ops import kernels, loader, nvcc

ROOT = Path(__file__).parents[2]
STRICT_FLAGS = "-Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"


@pytest.fixture(scope="module")
def hopper_library(compiler, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVCC_APPEND_FLAGS", STRICT_FLAGS)
        return nvcc.build(tmp_path_factory.mktemp("build"), "sm_90")


@pytest.fixture
def directories(tmp_path, monkeypatch):
    """Create a temporary copy of the sources and an empty cache."""
    sources = shutil.copytree(
        nvcc.SOURCES, tmp_path / "csrc", ignore=shutil.ignore_patterns("*.so")
    )
    monkeypatch.setattr(nvcc, "SOURCES", sources)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    loader.get_cache_directory().mkdir()
    return {"installed": sources, "cached": loader.get_cache_directory()}


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))


@pytest.mark.slow
def test_build_has_no_warnings_spills_or_temporary_files(hopper_library):
    assert list(hopper_library.parent.iterdir()) == [hopper_library]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the launch has to fail")
@pytest.mark.slow
def test_failed_launch_raises(hopper_library, make_inputs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a CPU torch may run on a machine with a GPU
    unprobed = kernels.Kernels.__new__(kernels.Kernels)
    with pytest.raises(RuntimeError, match=r"probe failed: .*CUDA"):
        unprobed.__init__(hopper_library)
    value, _, locations, weights = make_inputs([(4, 6)])
    with pytest.raises(RuntimeError, match=r"forward failed: .*CUDA"):
        unprobed.forward(value, [4, 6], locations, weights)


@pytest.mark.slow
def test_extreme_locations_stay_in_bounds(compile_for_host):
    sanitizers = (f"-fsanitize={name}" for name in ("address", "undefined", "float-cast-overflow"))
    program = compile_for_host("extreme_locations.cpp", *sanitizers, "-fno-sanitize-recover=all")
    # The leak checker needs ptrace, which containers often forbid.
    env = {"ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run([program], capture_output=True, text=True, env=env)
    assert (result.stderr, result.stdout) == ("", "80\n")


def test_failed_build_includes_compiler_output(compiler, directories):
    with pytest.raises(RuntimeError, match=r"nvcc failed:\n.*sm_1"):
        loader.load_kernels("sm_1")
    assert not list(directories["cached"].iterdir())


def test_load_kernels_compiles_once_per_architecture_and_source(
    compiler, host_library, directories, monkeypatch
):
    builds = []

    def run_stub_compiler(*command):
        if "-o" in command:
            builds.append(shutil.copy(host_library(), command[-1]))
        return ""

    monkeypatch.setattr(nvcc, "_run_nvcc", run_stub_compiler)
    for architecture, count in ("sm_80", 1), ("sm_80", 1), ("sm_90", 2):
        loader.load_kernels(architecture)
        assert len(builds) == count
    with (directories["installed"] / "threads.cuh").open("a") as source:
        source.write("\n")
    loader.load_kernels("sm_90")
    assert len(builds) == 3


@pytest.mark.parametrize(("valid", "invalid"), [("installed", "cached"), ("cached", "installed")])
def test_existing_build_loads_without_toolkit(host_library, directories, request, valid, invalid):
    name = f"{nvcc.get_library_stem()}_sm_90_toolkit.so"
    shutil.copy(host_library(), directories[valid] / name)
    (directories[invalid] / name).write_text("not for this system")
    request.getfixturevalue("no_toolkit")
    assert isinstance(loader.load_kernels("sm_90"), kernels.Kernels)


@pytest.mark.parametrize("atomic_width", [1, 4])
def test_verify_kernels_accepts_valid_kernels_and_preserves_rng_state(host_library, atomic_width):
    host_kernels, state = kernels.Kernels(host_library(atomic_width)), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert loader.verify_kernels(host_kernels, torch.device("cpu")) is host_kernels
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", [torch.nan, 0.0])
@pytest.mark.parametrize("result", ["output", "grad_value", "grad_locations", "grad_weights"])
def test_verify_kernels_rejects_mismatch_in_single_shape(host_library, result, fault):
    class FaultyKernels(kernels.Kernels):
        def _launch(self, name, shapes, value, **tensors):
            super()._launch(name, shapes, value, **tensors)
            if result in tensors and value.shape[3] == 64 and value.dtype == torch.bfloat16:
                tensors[result][-1, -1] = fault

    with pytest.warns(
        UserWarning, match=f"{result.removeprefix('grad_')}, in torch.bfloat16 with 64"
    ):
        assert loader.verify_kernels(FaultyKernels(host_library()), torch.device("cpu")) is None


def test_missing_kernels_warn_once(directories, no_toolkit, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    loader._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="set CUDA_HOME.*nvcc was not found") as caught:
        assert [loader.get_kernels.__wrapped__(index) for index in (0, 0, 1)] == [None] * 3
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("torch_module", "nvcc_flags", "library_count"),
    [
        pytest.param("raise ImportError", "", 0, id="no torch"),
        pytest.param("class version: cuda = None", "", 0, id="CPU torch"),
        pytest.param(None, "--no-such-flag", 0, id="broken toolkit"),
        # Without a visible GPU, nvcc compiles for its default one.
        pytest.param(None, STRICT_FLAGS, 1, id="CUDA torch", marks=pytest.mark.slow),
    ],
)
def test_wheel_contains_sources_and_optional_library(
    compiler, tmp_path, torch_module, nvcc_flags, library_count
):
    cuda_torch = "class version: cuda = '13.0'\nclass cuda: is_available = lambda: True"
    (tmp_path / "torch.py").write_text(torch_module or cuda_torch)
    project = tmp_path / "project"
    shutil.copytree(ROOT / "projects/vit_uwa", project / "projects/vit_uwa")
    (project / "configs").mkdir()
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, project)

    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "NVCC_APPEND_FLAGS": nvcc_flags}
    subprocess.run([sys.executable, "-c", build], cwd=project, env=env, check=True)

    (wheel,) = project.glob("dist/*.whl")
    shipped = {path.name for path in zipfile.Path(wheel, "vit_uwa/ops/csrc/").iterdir()}
    sources = {path.name for path in nvcc.SOURCES.iterdir() if path.suffix != ".so"}
    assert sources <= shipped
    assert len(shipped - sources) == library_count
    assert all(name.startswith(nvcc.get_library_stem()) for name in shipped - sources)
