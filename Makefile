# Every target sets up its own environment in $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
OLDEST_NVRTC := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(VENV)/oldest-nvrtc)
CUDA_SOURCES := $(shell find kernels -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format

demo: $(VENV)/.installed
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m ring_attention train

# The tests start hundreds of processes, each of which would otherwise compile the source again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/.installed-dev $(VENV)/deepspeed $(OLDEST_NVRTC)
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(if $(CUDA_SOURCES),$(BIN)/clang-format --dry-run -Werror $(CUDA_SOURCES))

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(if $(CUDA_SOURCES),$(BIN)/clang-format -i $(CUDA_SOURCES))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Nothing here needs NumPy, but PyTorch warns at every start without it.
$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e . numpy
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed

# The NVRTC of PyTorch's CUDA 12.6 build. Among the other packages, PyTorch would take it for its own.
$(VENV)/oldest-nvrtc: | $(BIN)/pip
	$(BIN)/pip install --no-deps --target $@ nvidia-cuda-nvrtc-cu12==12.6.77

# Among the other packages, accelerate would import it in every test.
$(VENV)/deepspeed: | $(BIN)/pip
	$(BIN)/pip install --no-deps --target $@ 'deepspeed>=0.20.4,<0.21' hjson msgpack ninja py-cpuinfo
