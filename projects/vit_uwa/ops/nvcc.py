"""Compile the kernels into a shared library.

`setup.py` runs this file by path, so it imports nothing but the standard library.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
FLAGS = ("-O3", "-std=c++17", "--threads=0", "-shared", "-Xcompiler=-fPIC")


def find() -> str | None:
    """Return the path of nvcc, searching the same directories as PyTorch's extensions."""
    cuda_root = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if cuda_root:
        return shutil.which("nvcc", path=Path(cuda_root, "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def get_library_stem() -> str:
    """Return the prefix of a library's name. It hashes the sources, so no stale build is loaded."""
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cu", ".cuh", ".h"))
    return "deform_attn_" + _hash_texts(*FLAGS, *(path.read_text("utf-8") for path in sources))


def build(directory: Path, architecture: str) -> Path:
    """Compile into `directory` for one of nvcc's `-arch` values, and return the library's path."""
    nvcc = find()
    if nvcc is None:
        raise RuntimeError("nvcc was not found")
    # `dlopen` caches by path, so another toolkit's build must not reuse this one's name.
    toolkit_hash = _hash_texts(_run_nvcc(nvcc, "--version"))
    library = directory / f"{get_library_stem()}_{architecture}_{toolkit_hash}.so"
    directory.mkdir(parents=True, exist_ok=True)
    # Ranks may build concurrently. A rename is atomic, and a killed process leaves no stale lock.
    with tempfile.TemporaryDirectory(dir=directory) as build_directory:
        output = Path(build_directory, library.name)
        _run_nvcc(nvcc, *FLAGS, f"-arch={architecture}", SOURCES / "deform_attn.cu", "-o", output)
        output.replace(library)
    return library


def _run_nvcc(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"nvcc failed:\n{(result.stdout + result.stderr).strip()}")
    return result.stdout


def _hash_texts(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]
