# Each target installs what it needs into .venv first. ARGS is passed on to the target's command:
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
CUDA12 := build/cuda12-venv

.PHONY: train test lint format stubs kernels parity ecosystem sanitize docs bench
.PHONY: kernels12 wheel wheels platforms workflows

train: $(VENV)/trainable $(CUDA)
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

# Checks the GitHub Actions workflows. Needs micromamba.
workflows: build/actionlint
	build/actionlint/bin/actionlint

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

stubs: $(INSTALLED)
	$(BIN)/python scripts/write_stubs.py

# Compiles the CUDA kernels for every target. Needs no GPU.
kernels: $(INSTALLED) $(VENV)/has-test $(VENV)/has-nvrtc
	$(BIN)/pytest -q -n auto -m kernels $(ARGS)

# `make kernels` with CUDA 12's packages, which cannot share an environment with CUDA 13's.
kernels12: $(INSTALLED)
	$(MAKE) VENV=$(CUDA12) $(CUDA12)/has-test $(CUDA12)/has-nvrtc12
	$(CUDA12)/bin/pip install -q numpy ml_dtypes safetensors tqdm filelock platformdirs psutil
	$(CUDA12)/bin/pytest -q -n auto -m kernels $(ARGS)

# Compares with PyTorch and transformers, and downloads four small checkpoints.
parity: $(INSTALLED) $(VENV)/has-test $(VENV)/has-hub $(VENV)/has-peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/parity $(ARGS)

# Runs transformers, peft and einops in an environment without PyTorch, and compares with PyTorch.
ecosystem: $(INSTALLED) $(VENV)/has-test $(VENV)/has-mpi $(VENV)/has-peers $(VENV)/has-ecosystem
	$(PYTHON) -m venv --without-pip $(BARE)
	$(BIN)/pip freeze --exclude-editable > $(BARE)/versions.txt
	$(BIN)/pip --python $(BARE) install -q -c $(BARE)/versions.txt -r $(VENV)/has-ecosystem \
		ml_dtypes filelock platformdirs
	$(BIN)/pip --python $(BARE) install -q -c $(BARE)/versions.txt --no-deps peft accelerate
	MINIFLOW_BARE_PYTHON=$(abspath $(BARE))/bin/python $(BIN)/pytest -q tests/ecosystem $(ARGS)

# Runs the op table's tests under AddressSanitizer and UBSan, on a copy of the tree.
sanitize: $(INSTALLED) $(VENV)/has-test
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -R csrc miniflow tests setup.py setup.cfg pyproject.toml README.md LICENSE $(SANITIZED)
	$(BIN)/pip install -q "setuptools>=77"
	cd $(SANITIZED) && MINIFLOW_SANITIZE=1 $(BIN)/python setup.py -q build_ext --inplace --force
	cd $(SANITIZED) && CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q -x --capture=sys tests/ops/test_ops.py $(ARGS)

# Builds an sdist, and a wheel from that sdist, in dist/.
wheel: $(VENV)/pyvenv.cfg
	rm -rf dist
	$(BIN)/pip install -q build
	$(BIN)/python -m build --quiet

# Cross-compiles a wheel for each platform with zig, into dist/. Needs micromamba.
wheels: $(VENV)/has-test $(VENV)/has-cross $(VENV)/has-audit
	rm -rf dist
	$(BIN)/python -m scripts.build_wheels dist
	$(BIN)/pytest -q --noconftest tests/wheels

# Tests the Arm wheel under qemu and the Windows wheel under Wine: see docs/platforms.md.
platforms: $(VENV)/has-cross
	$(BIN)/python -m scripts.emulate $(ARGS)

# Writes the API reference from the docstrings. Open build/docs/index.html to read it.
docs: $(INSTALLED) $(VENV)/has-docs
	rm -rf build/docs
	$(BIN)/python scripts/write_reference.py build/docs

bench: $(INSTALLED) $(VENV)/has-hub $(VENV)/has-mpi $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

build/actionlint:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge actionlint

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Training needs only the kernels that this processor runs. The tests need all of them.
$(VENV)/trainable: $(CPU_FILES) setup.py setup.cfg | $(VENV)/pyvenv.cfg
	@echo "Installing miniflow and compiling its kernels for this processor: about a minute, once."
	@rm -f $(VENV)/installed
	MINIFLOW_BUILD_ISA=native $(BIN)/pip install -q --editable .
	$(BIN)/python -m compileall -q miniflow  # as pip does for a plain install
	@touch $@

$(VENV)/installed: $(CPU_FILES) setup.py setup.cfg | $(VENV)/pyvenv.cfg
	@echo "Installing miniflow and compiling its kernels for all processors: two minutes, once."
	$(BIN)/pip install -q --editable .
	$(BIN)/python -m compileall -q miniflow
	@touch $(VENV)/trainable $@

# Installs the packages of one extra in setup.cfg. Installing ".[extra]" instead would compile the
# extension again each time.
$(VENV)/has-%: setup.cfg | $(VENV)/pyvenv.cfg
	@$(BIN)/python -c "import configparser as c; p = c.ConfigParser(); p.read('setup.cfg'); \
		print(p['options.extras_require']['$*'])" > $@.txt
	$(BIN)/pip install -q -r $@.txt
	@mv $@.txt $@
