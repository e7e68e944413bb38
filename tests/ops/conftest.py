import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from vit_uwa.ops import deform_attn, kernels, loader, nvcc, portable


@pytest.fixture(scope="session")
def compiler():
    """Return the path of nvcc, which also needs a C++ compiler."""
    if nvcc.find() is None or shutil.which("g++") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nvcc and g++")
    return nvcc.find()


@pytest.fixture(scope="session")
def compile_for_host(compiler, tmp_path_factory):
    """Compile a file of host/ as plain C++. nvcc only supplies the headers of the half types."""

    @cache
    def compile_source(name, *flags):
        binary = tmp_path_factory.mktemp("host") / "binary"
        source = Path(__file__).with_name("host") / name
        options = [f"-Xcompiler={flag}" for flag in ("-fno-strict-aliasing", *flags)]
        command = [compiler, "-std=c++17", "-cudart=none", f"-I{nvcc.SOURCES}", *options]
        subprocess.run([*command, source, "-o", binary], check=True)
        return binary

    return compile_source


@pytest.fixture(scope="session")
def host_library(compile_for_host):
    """Return a builder of the host library, with atomic adds of 4 floats (Hopper) or 1 (older)."""
    return lambda atomic_width=4: compile_for_host(
        "library.cpp", "-shared", "-fPIC", f"-DATOMIC_WIDTH={atomic_width}"
    )


@pytest.fixture(
    params=[
        "pytorch",
        "kernels-on-host-1",
        "kernels-on-host-4",
        pytest.param("kernels-on-gpu", marks=pytest.mark.cuda),
        pytest.param("pytorch-on-gpu", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch):
    """Select each implementation of `ms_deform_attn`, and return the name of its device."""
    if request.param.startswith("kernels-on-host"):
        host_kernels = kernels.Kernels(
            request.getfixturevalue("host_library")(int(request.param[-1]))
        )
        monkeypatch.setattr(
            deform_attn,
            "_select_backend",
            lambda *tensors: host_kernels if kernels.supports_inputs(*tensors) else portable,
        )
    elif request.param == "kernels-on-gpu":
        assert loader.get_kernels(torch.cuda.current_device()), "the kernels did not load"
    elif request.param == "pytorch-on-gpu":
        monkeypatch.setattr(loader, "get_kernels", lambda index: None)
    return "cuda" if request.param.endswith("gpu") else "cpu"


@pytest.fixture
def make_inputs():
    """Return a factory of the operator's arguments, with locations on both sides of every edge."""

    def make_arguments(
        shapes=((4, 6), (2, 3)), batch=2, queries=7, heads=3, channels=8, points=4, **options
    ):
        generator = torch.Generator().manual_seed(0)
        cells = sum(height * width for height, width in shapes)
        samples = (batch, queries, heads, len(shapes), points)
        value = torch.randn(batch, cells, heads, channels, generator=generator).to(**options)
        # Multiples of 1/1024 give exact pixel coordinates, so that float32 and float64 take the
        # same side of a cell's centre, where the gradient jumps.
        locations = torch.randint(-256, 1280, (*samples, 2), generator=generator) / 1024
        weights = torch.rand(samples, generator=generator)
        return value, shapes, locations.to(value.device), weights.to(value.device)

    return make_arguments
