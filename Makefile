# Every target first creates the environment that it needs, in .conda/.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
ENV := $(CURDIR)/.conda
BIN := .conda/bin
READY := .conda/.ready
PYTHON ?= python
# Three workers fill two cores, since some tests wait for servers. Reordering would run the files
# with few, slow tests last.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-extended test-quick lint env test-cuda check-gpu

demo: $(READY)
	$(BIN)/undersea demo

test: $(READY)
	$(PYTEST) -m "not extended"

test-extended: $(READY)
	$(PYTEST) -m extended

test-quick: $(READY)
	$(PYTEST) -m "not slow and not network"

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(READY)

# .conda's torch has no CUDA, so these two run in your own environment: see docs/install.md.
test-cuda:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	$(PYTHON) -m pytest -m cuda

check-gpu:
	$(PYTHON) tools/check_gpu.py

$(READY): environment.yml pyproject.toml setup.py
	$(if $(CONDA),,$(error install micromamba, mamba or conda first))
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix "$(ENV)" --file environment.yml
	touch $@
