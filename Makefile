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
CSRC := $(shell find moe_layer/kernels/cpu/csrc -type f)
CONFIGURE_CHECK := cmake -S . -G "Unix Makefiles" --log-level=WARNING -DMOE_LAYER_CHECK=ON -DCMAKE_BUILD_TYPE=Release
ARM_CXX ?= aarch64-linux-gnu-g++
QEMU_ARM ?= qemu-aarch64 -L /usr/aarch64-linux-gnu
# Keeps freed memory in the process, for us and for the peers: fresh pages cost about 1 ms per MiB.
WARM_ALLOCATOR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000
TORCHRUN = OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(WARM_ALLOCATOR) \
  $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS)

.PHONY: train train-megatron finetune quality test test-slow test-megatron-newest lint sanitize fuzz clean
.PHONY: gpu-check npu-check test-arm test-native
.PHONY: bench bench-strategies bench-overlap bench-megatron bench-accuracy bench-fusion bench-granite
.PHONY: bench-scaling bench-options bench-memory

train: .venv/examples.installed
	@$(BIN)/python examples/train.py --dry-run $(TRAIN_ARGS)
	$(TORCHRUN) examples/train.py $(TRAIN_ARGS)

train-megatron: .venv/all.installed
	$(TORCHRUN) examples/train_megatron.py $(TRAIN_ARGS)

finetune: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python examples/finetune.py $(TRAIN_ARGS)

quality: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.quality $(BENCH_ARGS)

# A core for each worker. Where a test asks for more threads, they must not spin while they wait.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses $(JOBS)

test: .venv/all.installed $(NPU_WHEEL)
	$(PYTEST) --dist loadfile -m "not slow" $(TEST_ARGS)

test-slow: .venv/all.installed $(NPU_WHEEL) $(OLDEST_TRITON).installed
	$(PYTEST) --dist loadfile -m slow $(TEST_ARGS)

# In an environment of its own, since the newest megatron-core needs Python 3.12 and triton.
test-megatron-newest:
	test -d $(NEWEST) || $(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet $(TORCH)
	$(NEWEST)/bin/pip install --quiet --upgrade $(TORCH) triton megatron-core --editable '.[examples,test]'
	$(NEWEST)/bin/pytest --suite megatron $(TEST_ARGS)

# These two check the CPU kernels without Python. Each emulated CPU must find just the sets named.
test-arm:
	@for tool in cmake $(firstword $(ARM_CXX)) $(firstword $(QEMU_ARM)); do command -v $$tool >/dev/null || \
	  { echo "$$tool is missing. On Debian: apt install cmake g++-aarch64-linux-gnu qemu-user" >&2; exit 1; }; done
	CXX="$(ARM_CXX)" $(CONFIGURE_CHECK) -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
	$(MAKE) --silent -C build/arm
	$(QEMU_ARM) -cpu max build/arm/check_kernels neon_i8mm neon_dot portable
	$(QEMU_ARM) -cpu neoverse-n1 build/arm/check_kernels neon_dot portable
	$(QEMU_ARM) -cpu cortex-a53 build/arm/check_kernels portable

test-native:
	$(CONFIGURE_CHECK) -B build/native
	$(MAKE) --silent -C build/native
	build/native/check_kernels

# These two run in your own environment, which has the torch for your device.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(BENCH_ARGS)

npu-check:
	PYTHONPATH=tests $(PYTHON) -m pytest -p support.npu.plugin --npu real --suite ascend $(TEST_ARGS)
	$(PYTHON) -m pytest --backend ascend --device npu --suite npu $(TEST_ARGS)

lint: .venv/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC) tests/native/*

# These two test a second copy of the native code, with AddressSanitizer and UBSan built in.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/support/sanitized.py build/sanitized

fuzz: build/sanitized.installed
	$(SANITIZED_PYTEST) --suite fuzz --fuzz-seconds $(FUZZ_SECONDS) --timeout 0 $(TEST_ARGS)

sanitize: build/sanitized.installed
	$(SANITIZED_PYTEST) --suite sanitize $(TEST_ARGS)

bench: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.speed $(BENCH_ARGS)

bench-strategies: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.strategies $(BENCH_ARGS)

bench-overlap: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.overlap $(BENCH_ARGS)

bench-megatron: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.adapter $(BENCH_ARGS)

bench-accuracy: .venv/examples.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.accuracy $(BENCH_ARGS)

bench-options: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.options $(BENCH_ARGS)

bench-memory: .venv/all.installed
	$(BIN)/python -m benchmarks.memory $(BENCH_ARGS)

# These two measure memory first, and only then warm the allocator.
bench-scaling: .venv/all.installed
	$(BIN)/python -m benchmarks.scaling $(BENCH_ARGS)

bench-fusion: .venv/all.installed
	$(BIN)/python -m benchmarks.fusion $(BENCH_ARGS)

bench-granite: .venv/all.installed
	$(WARM_ALLOCATOR) $(BIN)/python -m benchmarks.granite $(BENCH_ARGS)

clean:
	rm -rf .venv build dist

# The tests read it as a zip. It is never installed: without CANN, it breaks `import torch`.
$(NPU_WHEEL): | .venv/torch.installed
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --python-version 3.11 \
	  --platform manylinux_2_28_x86_64 --dest $(@D) torch-npu==2.13.0

# The kernels are compiled with this too, beside the environment's own triton.
$(OLDEST_TRITON).installed: | .venv/torch.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST_TRITON) triton==3.6.0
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
