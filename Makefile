PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint mutants bench samples

demo: $(VENV)/.installed
	$(BIN)/lipcheck estimate sample_models/cnn.onnx

# One thread for each worker: the tests' tensors are too small to gain from more.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mutants: $(VENV)/.installed-dev
	$(BIN)/python -m tests.weakening.mutants

# The peers go in without their dependencies, which would replace the torch under test.
bench: $(VENV)/.installed-dev
	$(BIN)/pip install -q --no-deps torchdeq eclipse-nn bound-propagation maraboupy
	$(BIN)/python -m benchmarks

samples: $(VENV)/.installed-dev
	$(BIN)/python -m sample_models.train

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed
