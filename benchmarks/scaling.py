"""The int8 matmul against the peak, and how a step scales with threads, tokens and skew."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from moe_layer import comm
from moe_layer.functional import moe
from moe_layer.kernels import Weights
from moe_layer.kernels.cpu.kernels import CpuKernels, instruction_sets
from moe_layer.kernels.reference import ReferenceKernels

from . import candidates, measure
from .measure import STEP, interleave, quiet, timed
from .phases import Peak
from .workload import SHAPES, TRAINING_SHAPES, Shape, Workload, make_workload

PRECISIONS = "int8", "int8_full"
ROWS_PER_EXPERT = 256
Step = Callable[[], tuple[float, float]]


def matmul_against_peak(instruction_set: str, work: Workload, rounds: int) -> None:
    kernels, weights = CpuKernels(instruction_set), work.gate_up.bfloat16()
    experts, outputs, depth = weights.shape
    offsets = torch.arange(experts + 1) * ROWS_PER_EXPERT
    tokens, rows = torch.arange(int(offsets[-1])) % len(work.x), kernels.quantize(work.x, True)
    wanted = ReferenceKernels().matmul(rows, weights, offsets, weights.dtype, tokens)
    peak, steps = Peak(kernels), {}
    forms: dict[str, Weights] = {"fresh": weights, "packed": kernels.pack(weights, True, False)}
    for name, form in forms.items():
        product = partial(kernels.matmul, rows, form, offsets, weights.dtype, tokens)
        assert torch.equal(product(), wanted), f"{instruction_set}'s product is wrong"
        steps[name] = timed(product)
    seconds = interleave(steps | {"peak": timed(peak.sample)}, rounds)
    rates = [2 * len(tokens) * outputs * depth / quiet(seconds[name][:, STEP]) for name in steps]
    shares = "".join(f"{rate / 1e9:12.0f}{rate / peak[torch.int8]:6.0%}" for rate in rates)
    print(f"{instruction_set:14}{peak[torch.int8] / 1e9:6.0f}{shares}", flush=True)


def ratio(steps: Mapping[str, Step], rounds: int) -> float:
    """The first one's time over the second's."""
    first, second = (seconds[:, STEP] for seconds in interleave(steps, rounds).values())
    return quiet(first) / quiet(second)


def with_threads(threads: int, step: Step) -> Step:
    def run() -> tuple[float, float]:
        torch.set_num_threads(threads)
        try:
            return step()
        finally:
            torch.set_num_threads(1)

    return run


def routed_step(work: Workload, hot_share: float, precision: str) -> Step:
    """The experts alone, with about `hot_share` of the routes on a tenth of them."""
    tokens, _, _, experts, top_k = work.shape
    hot, draws = -(-experts // 10), torch.Generator().manual_seed(0)
    odds = torch.ones(experts)
    odds[:hot] = max(1, hot_share / (1 - hot_share) * (experts - hot) / hot)
    # With repeats, since a tenth of the experts may be fewer than a token's routes.
    ids = odds.multinomial(tokens * top_k, True, generator=draws).view(tokens, top_k)
    probs = torch.rand(tokens, top_k, generator=draws)
    leaves = [t.bfloat16().requires_grad_() for t in (work.x, probs, work.gate_up, work.down)]
    run, dy = partial(moe, precision=precision), work.dy.bfloat16()  # type: ignore[arg-type]
    return timed(lambda: torch.autograd.grad(run(leaves[0], ids, *leaves[1:]), leaves, dy))


def tenfold(work: Workload) -> Workload:
    more = make_workload(Shape(10 * work.shape.tokens, work.shape.hidden_size, 1, 1, 1))
    return replace(work, shape=work.shape._replace(tokens=len(more.x)), x=more.x, dy=more.dy)


def memory_ratio(work: Workload, precision: str) -> float:
    """Of a step's peak with ten times the tokens."""
    steps = (
        candidates.ours(each, torch.bfloat16, precision=precision).step
        for each in (tenfold(work), work)
    )
    many, few = map(measure.peak_bytes, steps)
    return many / few


def compare(work: Workload, precision: str, rounds: int) -> list[float]:
    one, many = (
        candidates.ours(each, torch.bfloat16, precision=precision).step
        for each in (work, tenfold(work))
    )
    routings = {str(share): routed_step(work, share, precision) for share in (0.8, 0)}
    return [
        ratio({"one": one, "two": with_threads(2, one)}, 3 * rounds),
        ratio({"many": many, "few": one}, max(3, rounds // 2)),
        ratio(routings, rounds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=list(SHAPES), default=TRAINING_SHAPES)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    torch.set_num_threads(1)
    comm.init(device="cpu")
    print(measure.conditions())

    measure.return_freed_memory()
    works = {name: make_workload(SHAPES[name]) for name in args.shapes}
    memory = {(n, p): memory_ratio(work, p) for n, work in works.items() for p in PRECISIONS}
    measure.keep_freed_memory()

    print(f"\nThe fine shape's first matmul at {ROWS_PER_EXPERT} rows per expert, in Gop/s")
    print(f"{'':14}{'peak':>6}{'from bf16':>18}{'packed before':>18}")
    fine = works.get("fine") or make_workload(SHAPES["fine"])
    for instruction_set in instruction_sets()[:-1] or ["portable"]:
        matmul_against_peak(instruction_set, fine, args.rounds)

    print(f"\nA step in bf16, with {os.cpu_count()} cores")
    print(f"{'':18}{'two threads':>13}{'10x tokens: time':>18}{'memory':>8}{'skewed: time':>14}")
    for name, precision in memory:
        threads, tokens, skew = compare(works[name], precision, args.rounds)
        print(
            f"{name:8}{precision:10}{threads:12.2f}x{tokens:17.2f}x"
            f"{memory[name, precision]:7.2f}x{skew - 1:+14.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
