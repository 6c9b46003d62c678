# Each target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
EXTRAS := examples test lint docs frameworks bench bench-cuda
HAS_GPU := import tracejit as tj; raise SystemExit(not tj.has_backend(tj.JitBackend.CUDA))

.PHONY: demo test test-all lint docs bench gpu-report

# Pass it options with DEMO="--steps 5".
demo: $(VENV)/.examples
	$(BIN)/python examples/recover_texture.py $(DEMO)

# The tests of PyTorch and JAX are skipped unless those are there: make .venv/.frameworks
test: $(VENV)/.test
	$(PYTEST) --device cpu
	if [ "$$(uname)" = Linux ]; then $(PYTEST) --device simulator; fi
	if $(BIN)/python -c '$(HAS_GPU)'; then $(PYTEST) --device gpu --maxprocesses 8; fi

# With the slow sweeps, and the simulator's kernels assembled for three architectures.
test-all: PYTEST += --slow
test-all: test

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/renderers.py
	$(BIN)/python benchmarks/compare.py

gpu-report: $(VENV)/.test $(VENV)/.bench-cuda
	$(BIN)/python tools/gpu_report.py

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(EXTRAS:%=$(VENV)/.%): $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
