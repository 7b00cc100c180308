# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint test-hub test-gpu bench sweep

demo: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python examples/demo.py

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-hub: $(READY)
	$(BIN)/pytest -m hub

test-gpu: $(READY)
	$(BIN)/pytest -m gpu tests/gpu

bench: $(READY)
	$(BIN)/python -m benchmarks.overhead

sweep: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.architectures --fresh
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.planted --fresh

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[trl,dev]"
	touch $@
