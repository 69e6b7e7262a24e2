# Each target builds .venv first if it has to. TRAIN_ARGS, TEST_ARGS and BENCH_ARGS are passed on.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
RANKS ?= 2
JOBS ?= 2
FUZZ_SECONDS ?= 600
BIN := .venv/bin
NEWEST := build/newest
TORCH := torch==2.13.0
NPU_WHEEL := build/wheels/torch_npu-2.13.0-cp311-cp311-manylinux_2_28_x86_64.whl
OLDEST_TRITON := build/triton-3.6
NVIDIA := build/nvidia
TRANSFORMER_ENGINE := transformer-engine==2.11.0 einops
CSRC := $(shell find moe_layer/kernels/cpu/csrc -type f)
CONFIGURE_CHECK := cmake -S . -G "Unix Makefiles" --log-level=WARNING -DMOE_LAYER_CHECK=ON -DCMAKE_BUILD_TYPE=Release
ARM_CXX ?= aarch64-linux-gnu-g++
QEMU_ARM ?= qemu-aarch64 -L /usr/aarch64-linux-gnu
# Keeps freed memory in the process, for us and for the peers: fresh pages cost about 1 ms per MiB.
WARM_ALLOCATOR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000
TORCHRUN = OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(WARM_ALLOCATOR) \
  $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS)

# Each program in benchmarks/ is a target, but for the GPU's, which need your own environment.
BENCHES := $(patsubst benchmarks/%.py,bench-%,$(shell grep -l __main__ benchmarks/*.py))
BENCHES := $(filter-out bench-gpu bench-gpu_check bench-gpu_tune,$(BENCHES))

.DEFAULT_GOAL := help
.PHONY: help train train-megatron finetune quality test test-slow test-megatron-newest lint sanitize fuzz clean
.PHONY: gpu-check gpu-tune npu-check test-arm test-native bench bench-megatron $(BENCHES)

help: ## Print this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-22s%s\n", $$1, $$2 }' Makefile
	@printf '  %-22s%s\n' bench-NAME 'Run benchmarks/NAME.py: $(BENCHES:bench-%=%)'
	@printf '\nTRAIN_ARGS, TEST_ARGS and BENCH_ARGS are passed on. RANKS is $(RANKS), and JOBS is $(JOBS).\n'

train: .venv/examples.installed ## Train a small language model on RANKS ranks
	@$(BIN)/python examples/train.py --dry-run $(TRAIN_ARGS)
	$(TORCHRUN) examples/train.py $(TRAIN_ARGS)

train-megatron: .venv/all.installed ## Train a GPTModel with Megatron-Core
	$(TORCHRUN) examples/train_megatron.py $(TRAIN_ARGS)

finetune: .venv/all.installed ## Fine-tune Granite 1B-A400M, a 2.7 GB download
	$(WARM_ALLOCATOR) $(BIN)/python examples/finetune.py $(TRAIN_ARGS)

# A core for each worker. Where a test asks for more threads, they must not spin while they wait.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses $(JOBS)

test: .venv/all.installed $(NPU_WHEEL) $(NVIDIA).installed ## Run the tests, in JOBS processes
	$(PYTEST) --dist loadfile -m "not slow" $(TEST_ARGS)

test-slow: .venv/all.installed $(NPU_WHEEL) $(OLDEST_TRITON).installed $(NVIDIA).installed ## Run the long tests
	$(PYTEST) --dist loadfile -m slow $(TEST_ARGS)

# In an environment of its own, since the newest megatron-core needs Python 3.12. It goes without
# the `test` extra, whose triton is not the one that PyPI's torch asks for.
test-megatron-newest: export NVIDIA_PACKAGES = $(NEWEST)/nvidia
test-megatron-newest: ## Test the adapter on the newest megatron-core and Megatron-Bridge
	test -d $(NEWEST) || $(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet $(TORCH)
	$(NEWEST)/bin/pip install --quiet --upgrade $(TORCH) triton megatron-core --editable '.[examples]' \
	  hypothesis pydantic pytest pytest-timeout pyyaml
	rm -rf $(NEWEST)/nvidia
	$(NEWEST)/bin/pip install --quiet --no-deps --target $(NEWEST)/nvidia $(TRANSFORMER_ENGINE) megatron-bridge
	$(NEWEST)/bin/pytest --suite megatron $(TEST_ARGS)

# These two check the CPU kernels without Python. Each emulated CPU must find just the sets named.
test-arm: ## Check the Arm kernels under qemu
	@for tool in cmake $(firstword $(ARM_CXX)) $(firstword $(QEMU_ARM)); do command -v $$tool >/dev/null || \
	  { echo "$$tool is missing. On Debian: apt install cmake g++-aarch64-linux-gnu qemu-user" >&2; exit 1; }; done
	CXX="$(ARM_CXX)" $(CONFIGURE_CHECK) -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
	$(MAKE) --silent -C build/arm
	$(QEMU_ARM) -cpu max build/arm/check_kernels neon_i8mm neon_dot portable
	$(QEMU_ARM) -cpu neoverse-n1 build/arm/check_kernels neon_dot portable
	$(QEMU_ARM) -cpu cortex-a53 build/arm/check_kernels portable

test-native: ## Check this CPU's kernels without Python
	$(CONFIGURE_CHECK) -B build/native
	$(MAKE) --silent -C build/native
	build/native/check_kernels

# These three run in your own environment, which has the torch for your device.
gpu-check: ## Run the benchmark and the shared tests on a GPU
	$(PYTHON) benchmarks/gpu_check.py $(BENCH_ARGS)

gpu-tune: ## Time the candidate tiles on a GPU, and print the table's rows
	$(PYTHON) -m benchmarks.gpu_tune $(BENCH_ARGS)

npu-check: ## Run the tests on Ascend NPUs
	PYTHONPATH=tests $(PYTHON) -m pytest -p support.npu.plugin --npu real --suite ascend $(TEST_ARGS)
	$(PYTHON) -m pytest --backend ascend --device npu --suite npu $(TEST_ARGS)

lint: .venv/all.installed ## Run ruff, mypy and clang-format
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC) tests/native/*

# These two test a second copy of the native code, with AddressSanitizer and UBSan built in.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/support/sanitized.py build/sanitized

fuzz: build/sanitized.installed ## Fuzz the operators under the sanitizers, for FUZZ_SECONDS
	$(SANITIZED_PYTEST) --suite fuzz --fuzz-seconds $(FUZZ_SECONDS) --timeout 0 $(TEST_ARGS)

sanitize: build/sanitized.installed ## Run the kernels' tests under AddressSanitizer and UBSan
	$(SANITIZED_PYTEST) --suite sanitize $(TEST_ARGS)

bench: bench-speed ## Time the layer against Megatron's and transformers'
bench-megatron: bench-adapter ## Time the layer inside Megatron-Core
quality: bench-quality ## Measure what int8 does to a pretrained model

$(BENCHES): bench-%:
	$(BENCH_ALLOCATOR) $(BIN)/python -m benchmarks.$* $(BENCH_ARGS)

bench-accuracy: .venv/examples.installed
$(filter-out bench-accuracy,$(BENCHES)): .venv/all.installed
BENCH_ALLOCATOR = $(WARM_ALLOCATOR)
# These measure memory or the allocator. All but the first warm it themselves, where they need to.
bench-memory bench-allocator bench-scaling bench-fusion: BENCH_ALLOCATOR =

clean: ## Remove .venv, build and dist
	rm -rf .venv build dist

# The tests read it as a zip. It is never installed: without CANN, it breaks `import torch`.
$(NPU_WHEEL): | .venv/torch.installed
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --python-version 3.11 \
	  --platform manylinux_2_28_x86_64 --dest $(@D) torch-npu==2.13.0

# The kernels are compiled with this too, beside the environment's own triton.
$(OLDEST_TRITON).installed: | .venv/torch.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST_TRITON) triton==3.6.0
	touch $@

# The Python of Transformer Engine and of Megatron-Bridge, which tests/support/nvidia runs on
# the CPU. In .venv, Megatron would find them in every process, and fail without CUDA.
$(NVIDIA).installed: | .venv/torch.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(NVIDIA) $(TRANSFORMER_ENGINE) megatron-bridge==0.3.1
	touch $@

build/sanitized.installed: .venv/all.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized \
	  --config-settings cmake.define.MOE_LAYER_SANITIZE=ON --config-settings install.strip=false .
	touch $@

# The tested torch goes in first, so that no other requirement picks another.
.venv/torch.installed:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

.venv/examples.installed: .venv/torch.installed pyproject.toml CMakeLists.txt $(CSRC)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[examples]'
	touch $@

.venv/all.installed: .venv/torch.installed pyproject.toml CMakeLists.txt $(CSRC)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[examples,mpi,bench,test,lint]'
	touch .venv/examples.installed $@
