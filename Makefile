PYTHON ?= python3
# The version that the project is developed on. docs/limits.md says how to test on others.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
MARKS = not thorough

.PHONY: demo test test-all test-gpu test-oldest test-newest check compare bench docs screenshots

demo: $(VENV)/.product
	$(BIN)/tui run scenarios/accum.py

# Under PYTHONDONTWRITEBYTECODE, each process of the tests would otherwise compile our code again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q engine tui
	$(BIN)/pytest -n 2 --dist worksteal -m '$(MARKS)'

test-all:
	$(MAKE) test MARKS=

# The GPU is shared by the workers, and each script makes its own CUDA context.
test-gpu: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal tests/gpu

# Each has an environment of its own. transformers 5 does not run on torch 2.4.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PYTHON=python3.10 TORCH=torch==2.4.0 PINS="'numpy<2' 'transformers<5'"

test-newest:
	$(MAKE) test VENV=.venv-newest TORCH=torch

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MAKE) test

# Shows what the working tree records and finds that a commit does not, and the reverse.
OLD ?= HEAD
compare: $(VENV)/.dev
	$(BIN)/python -m tests.compare $(OLD) $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks.overhead
	$(BIN)/python -m tests.benchmarks.update_checks
	$(BIN)/python -m tests.benchmarks.origins
	$(BIN)/python -m tests.benchmarks.runner
	$(BIN)/python -m tests.benchmarks.dashboard
	$(BIN)/python -m tests.benchmarks.recordings
	$(BIN)/python -m tests.benchmarks.long_run

docs: $(VENV)/.product
	$(BIN)/python -m tui.cli.rules > docs/rules.md

screenshots: $(VENV)/.dev
	$(BIN)/python -m tests.screenshots

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

# pip compiles on one core. Some packages hold files for other versions of Python, which fail.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' $(PINS) --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@ $(VENV)/.product
