# Every target sets up its own environment in .venv. Pass options as in: make train ARGS="--steps 200".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The installers do not compile, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
DEV_EXTRAS := train,dev
# The kernels are also compiled with this release. It is pinned so that a new one cannot fail an unchanged tree.
NEWEST_TRITON := 3.9.0
NEWEST_TRITON_FOLDER := $(VENV)/triton-$(NEWEST_TRITON)
# uv fetches and unpacks in parallel, but only pip reads pip's settings, such as a mirror.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt $(1) \
	|| $(BIN)/pip install --quiet --no-compile --constraint constraints.txt $(1)

.PHONY: train bench test test-gpu pytest lint package

train: $(VENV)/.train
	$(BIN)/narrowgauge train $(ARGS)

bench: $(VENV)/.train
	$(BIN)/narrowgauge bench gemm $(ARGS)

# The linters and the check of the package use one core, so they run beside the tests.
test: $(VENV)/.dev $(NEWEST_TRITON_FOLDER)/.installed
	$(MAKE) --no-print-directory -j 2 pytest lint package

# Without the thresholds, glibc gives each large tensor back to the system and faults its pages in anew.
pytest: $(VENV)/.dev $(NEWEST_TRITON_FOLDER)/.installed
	NARROWGAUGE_NEWEST_TRITON=$(abspath $(NEWEST_TRITON_FOLDER)) \
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 $(BIN)/pytest -n 2 $(ARGS)

# Ranks as streams need 32 of a GPU's queues in each worker, and it has too few to give that many to all.
# The tests of compilation never touch a GPU.
ON_GPU = OMP_NUM_THREADS=1 $(BIN)/pytest --ignore tests/test_compilation.py $(ARGS)
test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	CUDA_DEVICE_MAX_CONNECTIONS=32 $(ON_GPU) -n 5 -k streams & streams=$$!; \
	CUDA_DEVICE_MAX_CONNECTIONS=2 $(ON_GPU) -n 15 -k "not streams"; others=$$?; \
	wait $$streams && exit $$others

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package: $(VENV)/.dev
	$(BIN)/python .ci/check_package.py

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

$(NEWEST_TRITON_FOLDER)/.installed: | $(BIN)/uv
	rm -rf $(@D)
	$(call install,--no-deps --target $(@D) triton==$(NEWEST_TRITON))
	touch $@
