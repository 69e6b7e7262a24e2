"""Checking and timing candidates side by side."""

import ctypes
import platform
import random
import re
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import moe_layer

Key = TypeVar("Key", bound=Hashable)
FORWARD, STEP = 0, 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_QUIET = 0.2
_ERROR_LIMIT = 0.035
_RESULTS = "output", "input gradient", "router gradient", "gate_up gradient", "down gradient"


def conditions() -> str:
    cpu, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        pairs = (line.partition(":") for line in info.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in pairs}
        if "model name" in facts:
            model = f"family {facts.get('cpu family')}, model {facts.get('model')}"
            cpu = f"{facts['model name']} ({model})"
    packages = (f"{p} {metadata.version(p)}" for p in ("torch", "megatron-core", "transformers"))
    return f"{cpu}; back end {moe_layer.describe_backend()}; {', '.join(packages)}"


def check(name: str, got: Sequence[Tensor], wanted: Sequence[Tensor], is_peer: bool) -> float:
    """Returns the worst relative L2 error. A peer's 16-bit logits send a few tokens to other
    experts, so a peer is judged by its median token."""
    errors = {}
    results = list(zip(_RESULTS[: len(wanted)], got, wanted, strict=True))
    for what, mine, right in results[: 2 if is_peer else None]:
        difference = mine.float() - right
        rows = difference.norm(dim=1) / right.norm(dim=1)
        errors[what] = float(rows.median() if is_peer else difference.norm() / right.norm())
        if not errors[what] < _ERROR_LIMIT:
            raise AssertionError(f"{name}: the {what} is off by {errors[what]:.1%}")
    return max(errors.values())


def interleave(
    steps: Mapping[Key, Callable[[], tuple[float, float]]], rounds: int, warm_up: bool = True
) -> dict[Key, Tensor]:
    """Seconds [rounds, 2] of forward and of the step, on the slowest rank. Each round runs every
    candidate once, in a new order; one more round comes first, to `warm_up`."""
    keys, order = list(steps), random.Random(0)
    seconds = torch.empty(len(keys), rounds + warm_up, 2, dtype=torch.float64)
    for turn in range(rounds + warm_up):
        for index in order.sample(range(len(keys)), len(keys)):
            dist.barrier()
            seconds[index, turn] = torch.tensor(steps[keys[index]]())
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(keys, seconds[:, -rounds:], strict=True))


def timed(function: Callable[[], object]) -> Callable[[], tuple[float, float]]:
    """For `interleave`, of a function that is timed as a whole."""

    def run() -> tuple[float, float]:
        started = time.perf_counter()
        function()
        return (time.perf_counter() - started,) * 2

    return run


def peak_bytes(function: Callable[[], object]) -> int:
    """How far a call raises the resident size, so native code's scratch counts too. Needs glibc,
    and `return_freed_memory`."""

    def status(field: str) -> int:
        found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[0]) << 10

    function()  # libraries keep some buffers from their first call
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def return_freed_memory() -> None:
    """From here on. Call it early, since the holes of a large heap would stay resident."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 14)


def keep_freed_memory() -> None:
    """What the Makefile's WARM_ALLOCATOR does, from here on."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def median(values: Tensor) -> float:
    return float(values.quantile(0.5))


def quiet(seconds: Tensor) -> float:
    """The 20th percentile. A step on two ranks is slowed by other work on either's core, often by
    more than the differences to be measured, and is never made faster by it."""
    return float(seconds.quantile(_QUIET))


def quiet_difference(seconds: Tensor, baseline: Tensor) -> tuple[float, float]:
    """With its standard error, from resampling the rounds."""
    rounds = torch.randint(len(seconds), (1000, len(seconds)))
    again = seconds[rounds].quantile(_QUIET, 1) - baseline[rounds].quantile(_QUIET, 1)
    return quiet(seconds) - quiet(baseline), float(again.std())


def excess(seconds: Tensor, baseline: Tensor) -> str:
    difference, error = (value / quiet(baseline) for value in quiet_difference(seconds, baseline))
    return f"{difference:+.1%} +- {error:.1%}"


def kept_bytes(function: Callable[[], object], apart_from: Iterable[Tensor]) -> int:
    """What autograd saves during a call, not counting the memory of the tensors `apart_from`."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function()
    for tensor in apart_from:
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())
