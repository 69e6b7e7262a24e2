"""Times each kernel's candidate tiles on one GPU, and prints the best as rows of `tiles.py`.

    python -m benchmarks.gpu_tune [--shape qwen3] [--jobs int8_matmul ...] [--seconds 390]

A candidate counts only if its results are those of the small tile that unknown GPUs take. One that
does not compile, crashes or hangs is reported, and the others still run.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import lru_cache, partial
from typing import Any, get_args
from unittest import mock

import torch
import triton
from torch import Tensor

from moe_layer.kernels import Activation, Int8Rows, Kernels, OuterProduct, Routes, int8
from moe_layer.kernels.backends import why_not
from moe_layer.kernels.triton import tiles
from moe_layer.kernels.triton.kernels import TritonKernels
from moe_layer.kernels.triton.launch import Launcher
from moe_layer.kernels.triton.tiles import QuantizingTile, Tile

from . import gpu
from .workload import Shape

Candidate = Tile | QuantizingTile | None  # None leaves the row out of the table
QUANTIZERS = get_args(tiles.QuantizingJob)
JOBS = (*sorted(get_args(tiles.Job), key=lambda job: "int8" not in job), *QUANTIZERS)
# The tiny one is to try this script. It is just large enough for the table's tiles.
SHAPES = gpu.SHAPES | {"tiny": Shape(80, 256, 256, 2, 2)}
_SECONDS_PER_CANDIDATE = 60
_ERROR_LIMIT = 2**-8  # one rounding to bf16
_EXACT = "int8_matmul", "int8_gate_up"  # their tile follows the batch, so it must not change a bit
_REPEATS = 5  # of the launches in one timing, so that the host's share is hidden
_NOISE = 0.02  # a smaller gain than this leaves a row as it is


def _products(architecture: str, job: str) -> list[Tile]:
    """One resident or two, each with the main loops and the loads that the GPU has."""
    is_int8 = "int8" in job or job == "quantizing_gate_up"
    strips = 4 if "matmul" in job else 8
    if architecture.startswith("gfx"):
        return [
            Tile(128, n, d, 8, s, 1) for n in (128, 256) for d, s in ((64, 2), (128, 2), (64, 3))
        ]
    if architecture not in ("sm_90", *tiles.BLACKWELL):
        loop: tiles.Loop = "paired" if is_int8 and architecture.startswith("sm_8") else "plain"
        stages = 3 if loop == "paired" else 4
        found = [
            Tile(128, 256, 64, 8, stages, 1, strips, loop=loop),
            Tile(128, 128, 64, 4, stages, 2, strips, loop=loop),
            Tile(64, 128, 64, 4, stages, 2, loop=loop),
            Tile(128, 128, 128, 8, 3, 1),
        ]
        has_tma = architecture.startswith("sm_12")
        return found + [tile._replace(descriptors=True) for tile in found[:2] if has_tma]
    columns = 128 if "down_backward" in job else 256
    one, two = Tile(128, columns, 128, 8, 4, 1, strips), Tile(128, 128, 128, 4, 3, 2, strips)
    two = two._replace(rows=64) if "down_backward" in job else two  # or its epilogue would spill
    found = [
        one,
        one._replace(descriptors=True),
        one._replace(descriptors=True, loop="flat"),
        two._replace(descriptors=True),
    ]
    if is_int8 and architecture == "sm_90":
        found += [tile._replace(loop="asynchronous") for tile in (one, two)]
    return found


def _weight_gradients(architecture: str, job: str) -> list[Tile]:
    has_tma = architecture in ("sm_90", *tiles.BLACKWELL)
    if job == "int8_weight_gradient":  # which holds two sets of sums
        step = 64 if architecture.startswith("sm_8") else 128
        return [
            Tile(128, 128, step, 8, 3, 1),
            Tile(64, 128, step, 4, 3, 2, descriptors=has_tma),
            Tile(128, 64, step, 4, 3, 2, descriptors=has_tma),
        ]
    step, stages = 128 if has_tma else 64, 2 if architecture.startswith("gfx") else 5
    return [
        Tile(128, 256, step, 8, stages, 1),
        Tile(128, 128, step, 4, stages, 2, descriptors=has_tma),
        Tile(128, 256, 64, 8, stages + 2, 1, descriptors=has_tma),
    ]


def _table(job: str) -> dict[str, dict[Any, Any]]:
    return tiles.QUANTIZING if job in QUANTIZERS else tiles.LARGE


def candidates(architecture: str, job: str) -> list[Candidate]:
    """The table's own comes first."""
    others: Sequence[Candidate]
    if job in QUANTIZERS:
        stages = 5 if job == "columns" else 3
        sizes = (64, 4, 2), (64, 8, stages), (128, 8, stages)
        others = [QuantizingTile(lines, 1, *rest) for lines, *rest in sizes]
    elif job == "quantizing_gate_up":
        others = [None]
    elif "weight_gradient" in job:
        others = _weight_gradients(architecture, job)
    else:
        others = _products(architecture, job)
    return list(dict.fromkeys([_table(job).get(architecture, {}).get(job), *others]))


@contextmanager
def in_the_table(architecture: str, job: str, candidate: Candidate) -> Iterator[None]:
    """Without a row, a product takes the small tile, and a quantiser that of an unknown GPU."""
    rows = {name: tile for name, tile in _table(job).get(architecture, {}).items() if name != job}
    with mock.patch.dict(
        _table(job), {architecture: rows | {job: candidate} if candidate else rows}
    ):
        if not candidate and job in QUANTIZERS:
            del tiles.QUANTIZING[architecture]
        yield


def workload(job: str, kernels: Kernels, shape: Shape, device: torch.device) -> Callable[[], Any]:
    """The job's calls in a step of the layer, on random values and with uneven experts."""
    tokens, hidden, width, experts, top_k = shape
    width = int8.BLOCK if job == "quantizing_gate_up" else width
    is_int8 = job.startswith(("int8", "quantizing"))

    def values(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=device)

    def rows(*sizes: int) -> Tensor | Int8Rows:
        return kernels.quantize(values(*sizes), True) if is_int8 else values(*sizes)

    def weights(outputs: int, inputs: int, transposed: bool = False) -> Any:
        stack = values(experts, outputs, inputs).mul_(inputs**-0.5)
        stack = stack.mT if transposed else stack
        return kernels.pack(stack, True, False) if is_int8 else stack

    torch.manual_seed(0)
    ids = torch.rand(tokens, experts, device=device).topk(top_k).indices
    routes, height = Routes.sort(ids, experts, spare=True), tokens * top_k
    probs, swiglu = torch.rand(height, device=device), Activation.named("swiglu")
    if job.endswith("gate_up"):
        tokens_in, gate_up = rows(tokens, hidden), weights(2 * width, hidden)
        return lambda: kernels.gate_up(
            tokens_in, gate_up, None, routes, probs, swiglu, torch.bfloat16
        )
    if job.endswith("down_backward"):
        dy, z = rows(tokens, hidden), values(height, 2 * width)
        back = weights(hidden, width, transposed=True)
        return lambda: kernels.down_backward(dy, back, routes, probs, swiglu, z)
    if job.endswith("matmul"):
        down = rows(height, width), weights(hidden, width)
        dgrad = rows(height, 2 * width), weights(2 * width, hidden, transposed=True)
        return lambda: [kernels.matmul(*it, routes.offsets, torch.bfloat16) for it in (down, dgrad)]
    if job == "rows":
        both = values(tokens, hidden), values(height, width)
        return lambda: [kernels.quantize(each, True) for each in both]
    if job == "transposed":
        stack = weights(2 * width, hidden, transposed=True)
        return lambda: [(it.values, it.scales) for it in [kernels.pack(stack, True, False)]]
    dz, x = values(height, 2 * width), values(tokens, hidden)
    terms = [OuterProduct(dz, x, routes.offsets, right_gather=routes.tokens)]

    def weight_gradient() -> Tensor:
        out = x.new_empty(experts, 2 * width, hidden)
        if job == "weight_gradient":
            kernels.weight_gradient(terms, out, False)
        else:
            kernels.int8_weight_gradient(terms, out, False, True)
        return out

    return weight_gradient


@dataclass(frozen=True)
class _Recorder(Launcher):
    """Keeps each launch by its kernel's name, to be repeated without the host's other work."""

    launches: list[tuple[str, Callable[[], None]]] = field(default_factory=list)

    def __call__(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        launch = partial(Launcher.__call__, self, kernel, *arguments, **options)
        self.launches.append((kernel.__name__, launch))
        launch()


def _is_timed(job: str, kernel: str) -> bool:
    """A fold is timed with the quantiser that it would save, and any other job alone."""
    if job in QUANTIZERS:
        return kernel.startswith("quantize")
    return job == "quantizing_gate_up" or not kernel.startswith(("quantize", "list_", "_write"))


def _tensors(results: Any) -> list[Tensor]:
    if isinstance(results, Int8Rows):
        return [results.values, results.scales]
    return [results] if isinstance(results, Tensor) else [t for r in results for t in _tensors(r)]


def _poisoned(call: Callable[[], Any]) -> list[Tensor]:
    """Fresh tensors hold NaN, where they might otherwise hold the last candidate's results."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return _tensors(call())
    finally:
        torch.use_deterministic_algorithms(False)


@lru_cache(maxsize=1)
def _prepared(
    job: str, shape: Shape, launcher: Launcher
) -> tuple[_Recorder, Callable[[], Any], list[Tensor]]:
    """The job's calls, and their right results."""
    recorder = _Recorder(*astuple(launcher))
    call = workload(job, TritonKernels(recorder), shape, launcher.device)
    with in_the_table(launcher.architecture, job, None):
        return recorder, call, _poisoned(call)


def _agree(got: Tensor, wanted: Tensor, limit: float) -> bool:
    """In each of several runs of rows, so that one wrong tile is not lost among the right ones."""
    pairs = zip(got.flatten().chunk(256), wanted.flatten().chunk(256), strict=True)
    verdicts = [(a.float() - b).norm() <= limit * b.float().norm() for a, b in pairs]
    return bool(torch.stack(verdicts).all())


def measure(job: str, candidate: Candidate, shape: Shape, launcher: Launcher, rounds: int) -> float:
    """The candidate's seconds. Raises if its results are wrong, or differ between two runs."""
    recorder, call, wanted = _prepared(job, shape, launcher)
    with in_the_table(launcher.architecture, job, candidate), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first = _poisoned(call)
        recorder.launches.clear()
        second = _poisoned(call)
    timed = [launch for name, launch in recorder.launches if _is_timed(job, name)]
    if not all(map(partial(_agree, limit=0 if job in _EXACT else _ERROR_LIMIT), first, wanted)):
        raise ArithmeticError("its results are wrong")
    if not all(map(torch.equal, first, second)):
        raise ArithmeticError("its results differ from run to run")
    repeats = _REPEATS if launcher.device.type == "cuda" else 1
    seconds = gpu.seconds(lambda: [launch() for launch in timed * repeats], launcher.device, rounds)
    recorder.launches.clear()
    return seconds / repeats


def as_source(candidate: Candidate) -> str:
    """As the table spells it."""
    if candidate is None:
        return "no row"
    words, defaults = [], candidate._field_defaults
    for name, value in candidate._asdict().items():
        if name not in defaults:
            words.append(str(value))
        elif value != defaults[name]:
            words.append(f"{name}={value!r}".replace("'", '"'))
    return f"{type(candidate).__name__}({', '.join(words)})"


def tune(
    worker: Callable[..., float],
    job: str,
    shape: Shape,
    launcher: Launcher,
    rounds: int,
    deadline: float,
) -> tuple[Candidate, bool]:
    """Prints each candidate's time. Returns the best, and whether the table's own did not fail."""
    print(job, flush=True)
    every, times, passed = candidates(launcher.architecture, job), {}, True
    for index, candidate in enumerate(every):
        label = f"{as_source(candidate):76}"
        if time.monotonic() > deadline:
            print(f"  {label} not tried: out of time", flush=True)
        elif getattr(candidate, "loop", None) == "asynchronous" and launcher.device.type == "cpu":
            print(f"  {label} not tried: the interpreter cannot run it", flush=True)
        else:
            try:
                seconds = worker(measure, job, candidate, shape, launcher, rounds)
            except Exception as failure:
                gpu.report(label, "FAILED", failure)
                passed &= index > 0
                continue
            times[candidate] = seconds * (1 + _NOISE * (index > 0))
            print(f"  {label} {seconds * 1e3:9.3f} ms", flush=True)
    return min(times, key=times.__getitem__, default=every[0]), passed


def _print_rows(architecture: str, best: dict[str, Candidate]) -> None:
    for table in ("LARGE", "QUANTIZING"):
        print(f'\nThe rows of {table}["{architecture}"] in moe_layer/kernels/triton/tiles.py:')
        for job, tile in best.items():
            if tile and (job in QUANTIZERS) == (table == "QUANTIZING"):
                print(f'    "{job}": {as_source(tile)},')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=390, help="after which no candidate starts")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument(
        "--architecture", choices=tiles.LARGE, help="whose tiles the interpreter tries, on a CPU"
    )
    arguments, started = parser.parse_args(), time.monotonic()
    if min(arguments.rounds, arguments.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if obstacle := why_not("triton", arguments.device):
        parser.error(f"the Triton back end cannot run: {obstacle}")
    launcher = Launcher.of(arguments.device)
    if (arguments.device.type == "cpu") != bool(arguments.architecture):
        parser.error("--architecture goes with --device cpu, and only with that")
    architecture = arguments.architecture or launcher.architecture
    launcher = Launcher(launcher.device, architecture, launcher.multiprocessors)
    shape = gpu.fitting(SHAPES[arguments.shape], launcher.device)
    print(f"{architecture} on {launcher.device}, triton {triton.__version__}: {shape}", flush=True)

    best, failed = {}, []
    with closing(gpu.Worker(_SECONDS_PER_CANDIDATE)) as worker:
        for job in arguments.jobs:
            rest = shape, launcher, arguments.rounds, started + arguments.seconds
            best[job], passed = tune(worker, job, *rest)
            failed += [] if passed else [job]
    _print_rows(architecture, best)
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    raise SystemExit(f"the table's own tiles failed for: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
