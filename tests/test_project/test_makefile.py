"""What each target of release 0.1.0 runs, according to `make --dry-run`."""

import importlib.util
import re

import pytest
from support.commands import ROOT, run

WARM = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000"
PYTHON = ".venv/bin/python"
TORCHRUN = (
    f"OMP_NUM_THREADS=${{OMP_NUM_THREADS:-1}} {WARM} "
    ".venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3"
)
PYTEST = (
    "OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE .venv/bin/pytest --numprocesses 5 --dist loadfile"
)
SANITIZED = (
    'LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" '
    f"ASAN_OPTIONS=detect_leaks=0 {PYTHON} tests/support/sanitized.py build/sanitized"
)
SETTINGS = [
    *("TRAIN_ARGS=--train", "TEST_ARGS=--test", "BENCH_ARGS=--bench", "RANKS=3", "JOBS=5"),
    *("FUZZ_SECONDS=7", "PYTHON=own-python", "CXX=c++", "QEMU_ARM=qemu"),
    "MAKE=true",  # a line that calls make is run even in a dry run
]
ALL, EXAMPLES = "examples,mpi,bench,test,lint", "examples"
# Each target's extras in .venv, and its last commands.
RELEASED = {
    "train": (
        EXAMPLES,
        f"{PYTHON} examples/train.py --dry-run --train",
        f"{TORCHRUN} examples/train.py --train",
    ),
    "train-megatron": (ALL, f"{TORCHRUN} examples/train_megatron.py --train"),
    "finetune": (ALL, f"{WARM} {PYTHON} examples/finetune.py --train"),
    "test": (ALL, f'{PYTEST} -m "not slow" --test'),
    "test-slow": (ALL, f"{PYTEST} -m slow --test"),
    "test-megatron-newest": (None, "build/newest/bin/pytest --suite megatron --test"),
    "test-arm": (None, "qemu -cpu cortex-a53 build/arm/check_kernels portable"),
    "test-native": (None, "build/native/check_kernels"),
    "gpu-check": (None, "own-python benchmarks/gpu_check.py --bench"),
    "npu-check": (
        None,
        "PYTHONPATH=tests own-python -m pytest -p support.npu.plugin --npu real "
        "--suite ascend --test",
        "own-python -m pytest --backend ascend --device npu --suite npu --test",
    ),
    "fuzz": (ALL, f"{SANITIZED} --suite fuzz --fuzz-seconds 7 --timeout 0 --test"),
    "sanitize": (ALL, f"{SANITIZED} --suite sanitize --test"),
    "clean": (None, "rm -rf .venv build dist"),
}
# Each target's extras, allocator and module.
BENCHMARKS = {
    "quality": (ALL, WARM, "quality"),
    "bench": (ALL, WARM, "speed"),
    "bench-strategies": (ALL, WARM, "strategies"),
    "bench-overlap": (ALL, WARM, "overlap"),
    "bench-megatron": (ALL, WARM, "adapter"),
    "bench-accuracy": (EXAMPLES, WARM, "accuracy"),
    "bench-options": (ALL, WARM, "options"),
    "bench-granite": (ALL, WARM, "granite"),
    "bench-memory": (ALL, "", "memory"),
    "bench-scaling": (ALL, "", "scaling"),
    "bench-fusion": (ALL, "", "fusion"),
}


def make(*words, status=0):
    """Free of the settings of a make that may be running these tests."""
    return run("make", "--no-print-directory", *words, status=status, MAKEFLAGS="").stdout


def commands_of(target):
    """In a fresh clone."""
    lines = make("--dry-run", "--always-make", target, *SETTINGS).replace("\\\n", "").splitlines()
    return [" ".join(line.split()) for line in lines]


def assert_runs(target, extras, *last):
    commands = commands_of(target)
    assert commands[-len(last) :] == list(last)
    installed = re.findall(r"^\.venv/bin/pip .* --editable '\.\[(.*)\]'", "\n".join(commands), re.M)
    assert installed == ([extras] if extras else [])


@pytest.mark.parametrize("target", RELEASED)
def test_a_released_target_runs_the_same_commands(target):
    assert_runs(target, *RELEASED[target])


@pytest.mark.parametrize("target", BENCHMARKS)
def test_a_released_benchmark_runs_the_same_module_with_the_same_allocator(target):
    extras, allocator, module = BENCHMARKS[target]
    assert_runs(target, extras, f"{allocator} {PYTHON} -m benchmarks.{module} --bench".strip())
    assert importlib.util.find_spec(f"benchmarks.{module}")


def test_lint_runs_every_checker():
    tools = [command.split()[0].removeprefix(".venv/bin/") for command in commands_of("lint")]
    assert tools[-4:] == ["ruff", "ruff", "mypy", "clang-format"]


def test_bare_make_only_lists_the_targets():
    assert make("--dry-run") == make("--dry-run", "help")
    listed = make("help")
    names = set(re.findall(r"^  ([\w-]+) ", listed, re.M))
    names |= {f"bench-{name}" for name in re.search(r"NAME\.py: (.*)", listed)[1].split()}
    assert names >= {*RELEASED, *BENCHMARKS, "lint"}


@pytest.mark.parametrize("name", ["measure", "sped"])
def test_a_helper_or_a_typo_is_no_benchmark(name):
    assert (ROOT / "benchmarks" / f"{name}.py").exists() == (name == "measure")
    make("--dry-run", f"bench-{name}", status=2)
