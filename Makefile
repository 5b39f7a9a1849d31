# Every target sets up its own environment in .venv. Pass options as in: make train ARGS="--steps 200".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip is told not to compile, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train bench test pytest lint

train: $(VENV)/.train
	$(BIN)/narrowgauge train $(ARGS)

bench: $(VENV)/.train
	$(BIN)/narrowgauge bench gemm $(ARGS)

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory -j 2 lint pytest

pytest: $(VENV)/.dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.train: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[train]"
	touch $@

$(VENV)/.dev: $(VENV)/.train
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[train,dev]"
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --no-deps torchtitan
	touch $@
