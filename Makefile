# Each target installs what it needs into .venv first. ARGS reaches the command:
#   make train ARGS="--text my.txt --steps 500"

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo $(VENV)/has-cuda $(VENV)/has-cudnn)
INSTALLED := $(VENV)/installed $(CUDA)
CXX_FILES := $(shell find csrc -type f)
CPU_FILES := $(filter-out csrc/cuda/%,$(CXX_FILES))
SANITIZED := build/sanitize
BARE := build/bare-venv

.PHONY: train test lint format stubs kernels parity ecosystem sanitize wheel docs bench

train: $(INSTALLED)
	$(BIN)/miniflow train $(ARGS)

test: $(INSTALLED) $(VENV)/has-test $(VENV)/has-hub $(VENV)/has-plot $(VENV)/has-mpi \
		$(VENV)/has-report $(VENV)/has-tensorboard
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(INSTALLED) $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/write_stubs.py --check

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

stubs: $(INSTALLED)
	$(BIN)/python scripts/write_stubs.py

# Compiles the CUDA kernels for every target. Needs no GPU.
kernels: $(INSTALLED) $(VENV)/has-test $(VENV)/has-nvrtc
	$(BIN)/pytest -q -n auto -m kernels $(ARGS)

# Compares with PyTorch and transformers, and downloads four small checkpoints.
parity: $(INSTALLED) $(VENV)/has-test $(VENV)/has-hub $(VENV)/has-peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/parity $(ARGS)

# Runs transformers, peft and einops in an environment without PyTorch, and compares with PyTorch.
ecosystem: $(INSTALLED) $(VENV)/has-test $(VENV)/has-mpi $(VENV)/has-peers $(VENV)/has-ecosystem
	$(PYTHON) -m venv --without-pip $(BARE)
	$(BIN)/pip freeze --exclude-editable > $(BARE)/versions.txt
	$(BIN)/pip --python $(BARE) install -q -c $(BARE)/versions.txt -r $(VENV)/has-ecosystem ml_dtypes
	$(BIN)/pip --python $(BARE) install -q -c $(BARE)/versions.txt --no-deps peft accelerate
	MINIFLOW_BARE_PYTHON=$(abspath $(BARE))/bin/python $(BIN)/pytest -q tests/ecosystem $(ARGS)

# The op table under AddressSanitizer and UBSan, on a copy of the tree.
sanitize: $(INSTALLED) $(VENV)/has-test
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -R csrc miniflow tests setup.py setup.cfg pyproject.toml README.md LICENSE $(SANITIZED)
	$(BIN)/pip install -q "setuptools>=77"
	cd $(SANITIZED) && MINIFLOW_SANITIZE=1 $(BIN)/python setup.py -q build_ext --inplace --force
	cd $(SANITIZED) && CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q -x --capture=sys tests/ops/test_ops.py $(ARGS)

# An sdist, and a wheel built from it, in dist/.
wheel: $(VENV)/pyvenv.cfg
	rm -rf dist
	$(BIN)/pip install -q build
	$(BIN)/python -m build --quiet

# The API reference, from the docstrings: open build/docs/index.html.
docs: $(INSTALLED) $(VENV)/has-docs
	rm -rf build/docs
	$(BIN)/python scripts/write_reference.py build/docs

bench: $(INSTALLED) $(VENV)/has-hub $(VENV)/has-mpi $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(CPU_FILES) setup.py setup.cfg | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --editable .
	$(BIN)/python -m compileall -q miniflow  # as pip does for a plain install
	@touch $@

# One extra of setup.cfg. Installing ".[extra]" would compile the extension again each time.
$(VENV)/has-%: setup.cfg | $(VENV)/pyvenv.cfg
	@$(BIN)/python -c "import configparser as c; p = c.ConfigParser(); p.read('setup.cfg'); \
		print(p['options.extras_require']['$*'])" > $@.txt
	$(BIN)/pip install -q -r $@.txt
	@mv $@.txt $@
