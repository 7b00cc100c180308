# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2

.PHONY: demo quick test lint test-slow test-oldest test-newest test-xla test-frameworks test-hub test-gpu docs bench bench-stacks sweep

demo: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python examples/demo.py

# Thresholds and wording on hand-built facts, and one real fault and one healthy run for each rule.
quick: $(READY)
	$(PYTEST) -m quick tests/checks

test: lint
	$(PYTEST) --dist loadfile
	$(MAKE) test-gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On a real GPU where there is one, and else on the emulated device, of which each process has its own.
USUAL := not hub and not slow and not frameworks
test-gpu: $(READY)
ifeq ($(shell command -v nvidia-smi),)
	$(PYTEST) --gpu --dist loadfile
else
	$(PYTEST) --gpu --dist loadfile -m "$(USUAL) and not fills_gpu"
	$(PYTEST) --gpu -n 0 -m "$(USUAL) and fills_gpu"
endif

test-slow: $(READY)
	$(PYTEST) --dist loadfile --all-rules -m "dry_runs_off and not slow and not hub and not frameworks"
	$(BIN)/pytest --all-rules -m "slow and not hub and not frameworks"
	$(BIN)/pytest --gpu -m "slow and not hub and not frameworks"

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

# They need different releases of Transformers, so each gets an environment of its own. `make -j 2` runs two at a time.
FRAMEWORKS := axolotl llamafactory swift sentence-transformers
axolotl := axolotl==0.19.0
llamafactory := llamafactory==0.9.5
swift := ms-swift==4.6.0
sentence-transformers := sentence-transformers[train]==6.3.0

# These go beside .venv, without their dependencies, as those would bring a CUDA build of torch.
STACKS := deepspeed liger unsloth
deepspeed := deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
liger := liger-kernel==0.8.7 triton==3.9.0
unsloth := unsloth==2026.10.9 unsloth_zoo==2026.12.13 triton==3.9.0 requests urllib3 certifi charset-normalizer

# Transformers 4 reports to every tracker that it can import, so these stay out of .venv too.
trackers := wandb==0.32.0 mlflow-skinny==3.19.0 cachetools python-dotenv sqlparse requests urllib3 certifi charset-normalizer \
	opentelemetry-api opentelemetry-sdk opentelemetry-proto opentelemetry-semantic-conventions \
	opentelemetry-exporter-otlp-proto-common fastapi starlette cloudpickle databricks-sdk

test-frameworks: $(FRAMEWORKS:%=test-frameworks-%) $(STACKS:%=test-frameworks-%) test-frameworks-trackers

test-frameworks-trackers: build/stacks/trackers/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/build/stacks/trackers $(BIN)/pytest -m frameworks tests/frameworks/test_trackers.py

$(STACKS:%=test-frameworks-%): test-frameworks-%: build/stacks/%/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/build/stacks/$* $(BIN)/pytest --gpu -m frameworks tests/frameworks/test_$**.py

.PRECIOUS: build/stacks/%/.installed
build/stacks/%/.installed: $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --target $(@D) --no-deps --no-build-isolation $($*)
	touch $@

test-frameworks-%: build/frameworks/%/.installed
	OMP_NUM_THREADS=1 build/frameworks/$*/bin/pytest -m frameworks -p no:cacheprovider tests/frameworks

# LLaMA-Factory imports torchaudio, which a text model never uses.
.PRECIOUS: build/frameworks/%/.installed
build/frameworks/%/.installed: pyproject.toml $(CONSTRAINTS) tests/frameworks/without-gpu.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -c $(CONSTRAINTS) torch uv
	$(@D)/bin/uv pip install -p $(@D) --override tests/frameworks/without-gpu.txt \
		--compile-bytecode "$$(grep '^torch==' $(CONSTRAINTS))" "$($*)" pytest -e .
	test $* != llamafactory || touch "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/torchaudio.py"
	touch $@

test-hub: $(READY)
	$(BIN)/pytest --all-rules -m hub

docs: $(READY)
	$(BIN)/python -m docs.rule_pages

bench: $(READY)
	for name in in_place "in_place --model classifier" overhead grpo ranks startup fixed_cost inference scan preflight many_configs private_view; do OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$name || exit; done

bench-stacks: build/stacks/deepspeed/.installed
	PYTHONPATH=$(CURDIR)/build/stacks/deepspeed $(BIN)/python -m benchmarks.stacks

sweep: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.architectures --fresh
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.planted --fresh
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.memory --fresh
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.hard_to_judge
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.diffs
	HF_HUB_OFFLINE=1 $(BIN)/python -m sweeps.inference_scripts

$(READY): pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c $(CONSTRAINTS) -e ".[trl,dev]"
	touch $@
