# The CPU environment behind `make demo` and `make test`. For a GPU, see docs/install.md.
name: undersea
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.10.*=cpu_mkl*
  - torchvision=0.25
  - detectron2=0.6=cpu*
  - pip
  - pip:
      # OpenCV comes from PyPI with the package: conda's build would swap torch for one without MKL.
      - --editable .[dev]
