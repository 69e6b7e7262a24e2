"""The machine's instruction peak, and how near to it each phase of a step comes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from moe_layer.kernels import Int8Rows, PackedWeights, WeightList
from moe_layer.kernels.cpu.kernels import CpuKernels

from .candidates import Candidate
from .measure import median, quiet

_UNITS = {torch.int8: "int8", torch.bfloat16: "bf16", torch.float32: "fp32"}


class Peak:
    """Operations per second of one core. Clocks drift, so it is sampled beside what it judges."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._rates: dict[torch.dtype, list[float]] = defaultdict(list)

    def sample(self) -> None:
        for dtype in _UNITS:
            self._rates[dtype].append(max(self._rate(dtype, tiles) for tiles in (False, True)))

    def _rate(self, dtype: torch.dtype, in_tiles: bool) -> float:
        started = time.perf_counter()
        return self._kernels.multiply_at_peak(dtype, in_tiles) / (time.perf_counter() - started)

    def __getitem__(self, dtype: torch.dtype) -> float:
        return -quiet(-torch.tensor(self._rates[dtype]))

    def __str__(self) -> str:
        return ", ".join(f"{name} {self[dtype] / 1e9:.0f}" for dtype, name in _UNITS.items())


class _Call(NamedTuple):
    phase: str
    seconds: float
    operations: int
    unit: torch.dtype


def _work(kernel: str, arguments: tuple[Any, ...]) -> tuple[int, torch.dtype]:
    """A kernel's multiplications and additions, and the dtype that it does them in."""
    if kernel.endswith("quantize"):
        return 0, torch.int8
    first, weights = arguments[:2]
    assert isinstance(weights, torch.Tensor | WeightList | PackedWeights)
    if kernel.endswith("weight_gradient"):
        rows = sum(int(term.offsets[-1]) for term in first)
        floats = torch.promote_types(first[0].left.dtype, first[0].right.dtype)
        unit = torch.int8 if kernel.startswith("int8") else floats
    else:
        routes = arguments[3 if kernel == "gate_up" else 2]
        rows = int(routes[-1]) if kernel == "matmul" else len(routes)
        unit = torch.int8 if isinstance(first, Int8Rows) else first.dtype
    return 2 * rows * weights.shape[1] * weights.shape[2], unit


def _phase(kernel: str, arguments: tuple[Any, ...], earlier: list[_Call]) -> str:
    if kernel.endswith("quantize"):
        return "rounding x, dy and dz"
    if kernel == "matmul" or len(arguments[1]) == 1:
        return "the router's three matmuls"
    seen = {call.phase for call in earlier}
    first, second = {
        "gate_up": ("z = x W1",) * 2,
        "matmul_sum": ("y = a W2", "dx = dz W1"),
        "down_backward": ("dz from dy W2",) * 2,
    }.get(kernel, ("dW1", "dW2"))
    return second if first in seen else first


@contextmanager
def _recording(kernels: CpuKernels, calls: list[_Call]) -> Iterator[None]:
    def timing(kernel: str) -> Callable[..., Any]:
        real = getattr(kernels, kernel)

        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = real(*arguments)
            seconds = time.perf_counter() - started
            calls.append(
                _Call(_phase(kernel, arguments, calls), seconds, *_work(kernel, arguments))
            )
            return result

        return run

    products = "matmul", "gate_up", "matmul_sum", "down_backward", "weight_gradient"
    with ExitStack() as stack:
        for kernel in (*products, "int8_weight_gradient", "quantize", "dequantize"):
            stack.enter_context(mock.patch.object(kernels, kernel, timing(kernel)))
        yield


def _measure(
    kernels: CpuKernels, candidate: Candidate, rounds: int, peak: Peak
) -> dict[str, tuple[float, float]]:
    """Each phase's seconds, and those that its arithmetic needs at the peak."""
    taken: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(rounds))
    for turn in range(rounds):
        calls: list[_Call] = []
        peak.sample()
        with _recording(kernels, calls):
            _, step = candidate.step()
        for call in calls:
            taken[call.phase][turn] += call.seconds
        taken["routing, planning, Python"][turn] = step - sum(call.seconds for call in calls)
        taken["the step"][turn] = step
    needed = dict.fromkeys(taken, 0.0)
    for call in calls:
        for phase in (call.phase, "the step"):
            needed[phase] += call.operations / peak[call.unit]
    return {phase: (median(seconds), needed[phase]) for phase, seconds in taken.items()}


def report(kernels: CpuKernels, candidates: dict[str, Candidate], rounds: int) -> None:
    """Prints each phase's time on one thread, and its arithmetic's share of the peak."""
    peak = Peak(kernels)
    columns = [_measure(kernels, candidate, rounds, peak) for candidate in candidates.values()]
    print(f"Instruction peak in Gop/s: {peak}")
    print(f"{'ms, and share of the peak':28}" + "".join(f"{name:>18}" for name in candidates))
    for phase in columns[0]:
        cells = (column.get(phase, (0.0, 0.0)) for column in columns)
        print(
            f"{phase:28}"
            + "".join(f"{1e3 * t:12.1f}{f'{n / t:.0%}' if n else '':>6}" for t, n in cells)
        )
