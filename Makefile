# Each target installs what it needs into .venv, and again when pyproject.toml changes.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

# The demo takes the version that the `dev` extra pins, so that the tests need no second PyTorch.
TORCH := $(shell grep -om1 'torch==[0-9.]*' pyproject.toml)

.PHONY: demo quick test lint opinfo operators cuda-diff

demo: .venv/.demo-ready
	$(BIN)/fusile demo

# These are the tests of each layer that check the most for their time. A new layer adds its cheapest good file.
QUICK := \
	frontends/torch/test_backend.py frontends/torch/test_training.py frontends/torch/test_fallback.py \
	frontends/nvfuser/test_execute.py torch_api aten/test_rules.py ir segment/test_cut.py \
	schedule/id_model schedule/test_inlining.py schedulers/test_families.py \
	schedulers/matmul/test_choice.py schedulers/matmul/test_sizes.py tile/test_planted_faults.py lower codegen \
	host runtime/test_subprograms.py runtime/test_cuda_graphs.py distributed/test_streams.py \
	targets/cuda targets/emulator/test_sanitizer.py quantized/test_conversion.py \
	end_to_end/test_types.py repository/test_docs.py test_options.py

quick: .venv/.test-ready
	$(BIN)/pytest --numprocesses auto $(addprefix tests/,$(QUICK))

test: lint
	$(BIN)/pytest --numprocesses auto

lint: .venv/.test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All of PyTorch's OpInfo samples, on every core. For example: make opinfo ARGS="--seconds 200 --verbose"
opinfo: .venv/.test-ready
	PYTHONPATH=tests $(BIN)/python -m opinfo.runner $(ARGS)

operators: .venv/.test-ready
	PYTHONPATH=tests $(BIN)/python -m opinfo.operators_page

# How the generated CUDA differs between HEAD and the working tree. For example: make cuda-diff ARGS="main~3 main --diff"
cuda-diff: .venv/.test-ready
	$(BIN)/python -m tools.cuda_diff $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# PyTorch's CUDA builds pin an NVRTC of their own, so only the others get ours.
.venv/.demo-ready: pyproject.toml | $(BIN)/pip
	$(INSTALL) $(TORCH) --editable .
	$(BIN)/python -W ignore -c 'import torch; raise SystemExit(not torch.version.cuda)' || $(INSTALL) --editable '.[nvrtc]'
	touch $@

.venv/.test-ready: .venv/.demo-ready
	$(INSTALL) --editable '.[dev]'
	touch $@
