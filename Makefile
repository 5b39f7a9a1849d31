# Every target sets up its own environment in .venv. Pass options as in: make train ARGS="--steps 200".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The installers do not compile, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
DEV_EXTRAS := train,dev
# uv fetches and unpacks in parallel, but only pip reads pip's settings, such as a mirror.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt $(1) \
	|| $(BIN)/pip install --quiet --no-compile --constraint constraints.txt $(1)

.PHONY: train bench test pytest lint

train: $(VENV)/.train
	$(BIN)/narrowgauge train $(ARGS)

bench: $(VENV)/.train
	$(BIN)/narrowgauge bench gemm $(ARGS)

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory -j 2 lint pytest

# Without these, glibc gives each large tensor back to the system and faults its pages in anew.
pytest: $(VENV)/.dev
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 $(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt uv

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,--editable ".[train]")
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,--editable ".[$(DEV_EXTRAS)]")
	$(call install,--no-deps torchtitan)
	touch $(VENV)/.train $@
