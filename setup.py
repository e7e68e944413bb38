import runpy
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

CONFIG_PACKAGES = find_namespace_packages("configs", exclude=["*__pycache__"])
NVCC = runpy.run_path("projects/vit_uwa/ops/nvcc.py")


def detect_cuda_architecture() -> str | None:
    """Return nvcc's target architecture, or None to defer compilation until the first use."""
    try:
        import torch
    except Exception:  # torch is hidden by build isolation, or broken. The install must continue.
        return None
    if torch.version.cuda is None or NVCC["find"]() is None:
        return None
    return "native" if torch.cuda.is_available() else "all-major"


class BuildKernels(build_ext):
    def run(self) -> None:
        directory = NVCC["SOURCES"] if self.inplace else Path(self.build_lib, "vit_uwa/ops/csrc")
        try:
            NVCC["build"](directory, ARCHITECTURE)
        except (OSError, RuntimeError) as error:
            self.warn(f"Compilation of the CUDA kernels is deferred until their first use: {error}")


ARCHITECTURE = detect_cuda_architecture()

setup(
    packages=[
        *find_namespace_packages("projects", exclude=["*__pycache__", "*.egg-info"]),
        "undersea.configs",
        *(f"undersea.configs.{name}" for name in CONFIG_PACKAGES),
    ],
    package_dir={"": "projects", "undersea.configs": "configs"},
    package_data={
        "undersea.configs.common": ["*.yaml"],
        "undersea.configs.uiis": ["*.yaml"],
        "vit_uwa.ops.csrc": ["*.cu", "*.cuh", "*.h"],
        "undersea.survey.exports": ["*.html", "*.svg"],
        "undersea.survey.review.page": ["*.css", "*.html", "*.js"],
        "undersea.survey.store": ["*.sql"],
        "undersea.model_zoo": ["*.safetensors", "*.onnx"],
        "undersea.media.fonts": ["*.ttf", "LICENSE"],
    },
    # Declaring an extension makes setuptools run `build_ext` and tag the wheel for its platform.
    ext_modules=[Extension("vit_uwa.ops.csrc.kernels", [], optional=True)] if ARCHITECTURE else [],
    cmdclass={"build_ext": BuildKernels},
)
