# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint test-slow test-oldest test-newest test-xla test-hub test-gpu docs bench sweep

demo: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python examples/demo.py

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(READY)
	$(BIN)/pytest -m "slow and not hub"

test-oldest:
	$(MAKE) VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt .venv-oldest/.installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist loadfile

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --upgrade --upgrade-strategy eager -e ".[trl,dev]"
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest -n 2 --dist loadfile

# torch_xla changes what Transformers does wherever it can be imported, so it gets a folder of its own.
test-xla:
	$(MAKE) VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt .venv-oldest/.installed
	test -d build/xla || .venv-oldest/bin/pip install --target build/xla --no-deps "torch_xla==2.6.*" absl-py
	PJRT_DEVICE=CPU PYTHONPATH=build/xla .venv-oldest/bin/pytest tests/stacks/test_devices.py

test-hub: $(READY)
	$(BIN)/pytest -m hub

test-gpu: $(READY)
	$(BIN)/pytest -m gpu tests/gpu tests/stacks

docs: $(READY)
	$(BIN)/python -m docs.rule_pages

bench: $(READY)
	for name in in_place overhead ranks startup scan preflight; do OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$name || exit; done

sweep: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.architectures --fresh
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.planted --fresh

$(READY): pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c $(CONSTRAINTS) -e ".[trl,dev]"
	touch $@
