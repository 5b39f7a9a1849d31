# Every target sets up its own environment in .venv. Pass options as in: make train ARGS="--steps 200".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The installers do not compile, so without this every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
DEV_EXTRAS := train,finetune,dev
# The second tested stack has an environment of its own.
NEWEST := $(VENV)-newest
# In the order in which the resolver favours them.
NEWEST_PACKAGES := torch triton transformers peft trl torchtitan
# What `make finetune` trains, and on what.
MODEL := ibm-granite/granite-3.1-1b-a400m-instruct
DATA := examples/devils_dictionary.jsonl
# That model is released in bf16. One that the user names may be narrow already.
NARROWING := $(if $(filter file,$(origin MODEL)),--frozen fp8)
# Arguments: an environment, its constraints, and what to install.
# uv fetches and unpacks in parallel, but only pip reads pip's settings, such as a mirror.
install = $(BIN)/uv pip install --quiet --python $(1)/bin/python --constraint $(2) $(3) \
	|| $(BIN)/pip --python $(1)/bin/python install --quiet --no-compile --constraint $(2) $(3)
# Without the thresholds, glibc gives each large tensor back to the system and faults its pages in anew.
ON_CPU = MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 $(1)/bin/pytest -n 2 $(ARGS)

.PHONY: finetune train bench test test-long test-newest refresh-newest test-gpu pytest lint package
.PHONY: soak gpu-streams gpu-others gpu-nccl gpu-sm80 gpu-sm89 gpu-huge

train: $(VENV)/.train
	$(BIN)/narrowgauge train $(ARGS)

finetune: $(VENV)/.finetune
	$(BIN)/python examples/finetune.py "$(MODEL)" "$(DATA)" $(NARROWING) $(ARGS)

bench: $(VENV)/.train
	$(BIN)/narrowgauge bench gemm $(ARGS)

# The linters and the check of the package use one core, so they run beside the tests.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory -j 2 pytest lint package

pytest: $(VENV)/.dev
	$(call ON_CPU,$(VENV)) -m "not long"

test-long: $(VENV)/.dev
	$(call ON_CPU,$(VENV)) -m long

test-newest: $(NEWEST)/.dev
	$(call ON_CPU,$(NEWEST))

# torchtitan's cap on datasets would hold TRL far back, and the tests use none of its data sets.
refresh-newest: | $(BIN)/uv
	echo datasets > $(VENV)/overrides.txt
	printf '%s\n' $(NEWEST_PACKAGES) | $(BIN)/uv pip compile - pyproject.toml --all-extras \
		--overrides $(VENV)/overrides.txt \
		--python $(BIN)/python --upgrade --quiet --no-annotate \
		--custom-compile-command "make refresh-newest" --output-file constraints-newest.txt

# Ranks as streams need 32 of a GPU's queues in each worker, and it has too few to give that many to all.
# The tests of compilation never touch a GPU.
ON_GPU = OMP_NUM_THREADS=1 CUDA_DEVICE_MAX_CONNECTIONS=$(1) $(BIN)/pytest --ignore tests/test_compilation.py $(ARGS)
OTHER_CARDS_TESTS := tests/core/test_backend.py tests/core/test_elements.py tests/gemm tests/moe/test_experts.py \
	tests/optim/test_newton_schulz.py tests/quant/test_golden*.py tests/quant/test_torchao.py

# In three rounds, since one GPU has neither the memory nor the queues for all at once.
# The first round's processes hold 50 GiB, which leaves an H100 too little for a huge test.
test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(MAKE) --no-print-directory -k -j 2 gpu-streams gpu-others || failed=1; \
	$(MAKE) --no-print-directory -k -j 3 gpu-nccl gpu-sm80 gpu-sm89 || failed=1; \
	$(MAKE) --no-print-directory gpu-huge && test -z "$$failed"

gpu-streams: $(VENV)/.dev
	$(call ON_GPU,32) -n 5 -k streams -m "not huge"

gpu-others: $(VENV)/.dev
	$(call ON_GPU,2) -n 15 -k "not streams" -m "not nccl and not huge"

gpu-nccl: $(VENV)/.dev
	$(call ON_GPU,2) -n 6 -m nccl

gpu-sm80 gpu-sm89: $(VENV)/.dev
	TRITON_OVERRIDE_ARCH=$(@:gpu-%=%) $(call ON_GPU,2) -n 5 -k "triton and not replayed" $(OTHER_CARDS_TESTS)

gpu-huge: $(VENV)/.dev
	$(call ON_GPU,32) -m huge

soak: $(VENV)/.dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(call ON_GPU,32) --soak tests/moe/test_soak.py tests/comm/test_streams.py -k "soak or mixed_collectives"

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
	$(call install,$(VENV),constraints.txt,--editable ".[train]")
	touch $@

$(VENV)/.finetune: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,$(VENV),constraints.txt,--editable ".[finetune]")
	touch $(VENV)/.train $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,$(VENV),constraints.txt,--editable ".[$(DEV_EXTRAS)]")
	$(call install,$(VENV),constraints.txt,--no-deps torchtitan megatron-core)
	touch $(VENV)/.train $(VENV)/.finetune $@

$(NEWEST)/.dev: pyproject.toml constraints-newest.txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(NEWEST)
	$(call install,$(NEWEST),constraints-newest.txt,--no-deps --requirement constraints-newest.txt --editable .)
	touch $@
