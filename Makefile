PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RANKS ?= 2
# Not `?=`, which would take the $DATA that many clusters set.
DATA =
BENCH_VENV ?= .venv-benchmarks

# The tests start hundreds of processes, each of which would compile dtrain anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-gpu lint docs benchmarks

# Without DATA it trains on generated images. With DATA=FOLDER it fine-tunes on that folder.
demo: $(VENV)/.installed
	$(BIN)/torchrun --nproc_per_node=$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or $(RANKS))') \
		-m dtrain $(if $(DATA),--data "$(DATA)")
	@echo "See the curves: $(BIN)/tensorboard --logdir runs"

# Three at a time suit two cores, because many tests wait for SLURM or for a timeout.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 3 --dist loadgroup

# Without the tests that launch processes or take many seconds.
test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m "not processes and not slow"

# Everything that needs a GPU. Once the venv is installed it needs no network. Its report is runs/test-gpu/report.md.
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes docs/reference/ from the flags' help and the public API's docstrings.
docs: $(VENV)/.installed
	$(BIN)/python docs/make_reference.py

benchmarks: $(BENCH_VENV)/.installed-peers
	$(BENCH_VENV)/bin/python benchmarks/loaders.py --chart docs/benchmarks.png \
		"$(or $(DATA),$(error Give DATA=DIR; benchmarks/README.md says what it holds))"

%/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	@touch $@ $(VENV)/.installed

$(BENCH_VENV)/.installed-peers: pyproject.toml benchmarks/requirements.txt | $(BENCH_VENV)/bin/python
	$(BENCH_VENV)/bin/pip install -e . -r benchmarks/requirements.txt
	@touch $@

.PRECIOUS: %/bin/python
