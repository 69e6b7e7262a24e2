"""What `reuse_packed_weights` saves over micro-batches, and what `batch_invariant` costs."""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layer import reuse_packed_weights

from . import network
from .candidates import Candidate, ours
from .measure import FORWARD, STEP, check, conditions, excess, interleave, quiet, timed
from .workload import SHAPES, Shape, make_workload

_MICRO_BATCHES = 8
_SMALL_TOKENS = 64
_MIB = 1 << 20


def _accumulate(candidate: Candidate, reuse: bool) -> list[Tensor]:
    """One step. Returns the last output, and the sums of the weights' gradients."""
    module = candidate.module
    with reuse_packed_weights(module) if reuse else nullcontext():
        for x, dy in zip(
            candidate.x.detach().chunk(_MICRO_BATCHES),
            candidate.dy.chunk(_MICRO_BATCHES),
            strict=True,
        ):
            y = module(x.requires_grad_())
            y.backward(dy)
    gradients = [tensor.grad for tensor in (x, *module.parameters()) if tensor.grad is not None]
    module.zero_grad()
    return [y.detach(), *gradients]


def time_reuse(name: str, shape: Shape, rounds: int) -> None:
    work = make_workload(shape._replace(tokens=_MICRO_BATCHES * shape.tokens))
    for precision in ("int8", "int8_full"):
        candidate = ours(work, torch.bfloat16, precision=precision)
        steps = {reuse: partial(_accumulate, candidate, reuse) for reuse in (False, True)}
        if not all(map(torch.equal, steps[False](), steps[True]())):
            raise AssertionError(f"{name}, {precision}: reuse changed a result")
        seconds = interleave({reuse: timed(step) for reuse, step in steps.items()}, rounds)
        usual, reusing = seconds[False][:, STEP], seconds[True][:, STEP]
        print(
            f"{name:8}{shape.tokens:7}  {precision:10}{1e3 * quiet(usual):10.1f}"
            f"{1e3 * quiet(reusing):10.1f}  {excess(reusing, usual)}",
            flush=True,
        )


def _bytes_of(step: Callable[[], object], link: network.Link) -> float:
    before = link.bytes_sent()
    step()
    return link.bytes_sent() - before


def time_invariance(name: str, rounds: int, link: network.Link | None) -> None:
    work, group = (
        make_workload(SHAPES[name], dist.get_rank(), dist.get_world_size()),
        dist.group.WORLD,
    )
    both = {flag: ours(work, torch.bfloat16, group, batch_invariant=flag) for flag in (False, True)}
    wanted = ours(work, torch.float32, group, precision="float").results()
    for flag, candidate in both.items():
        check(f"{name}, batch_invariant={flag}", candidate.results(), wanted, is_peer=False)
    with torch.no_grad():
        forward, x = both[True].forward, both[True].x
        if not torch.equal(forward(x[:1]), forward(x)[:1]):
            raise AssertionError(f"{name}: a token alone got other bits than in its batch")

    seconds = interleave({flag: candidate.step for flag, candidate in both.items()}, rounds)
    line = f"{name:8}{dist.get_world_size():6}"
    for phase in (FORWARD, STEP):
        usual, invariant = seconds[False][:, phase], seconds[True][:, phase]
        line += (
            f"{1e3 * quiet(usual):9.1f}{1e3 * quiet(invariant):9.1f}  {excess(invariant, usual):18}"
        )
    if link is not None:
        line += "".join(f"{_bytes_of(each.step, link) / _MIB:8.2f}" for each in both.values())
    print(line.rstrip(), flush=True)


def on_one_rank(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.set_num_threads(1)
    print(f"{conditions()}; one thread per rank, bf16")
    if "reuse" in args.parts:
        print(f"\nA step of {_MICRO_BATCHES} micro-batches, without and with reuse_packed_weights")
        print(f"{'shape':8}{'tokens':>7}  {'precision':10}{'off ms':>10}{'on ms':>10}  change")
        for name in (name for name in args.shapes if name != "decode"):
            for tokens in (SHAPES[name].tokens, _SMALL_TOKENS):
                time_reuse(name, SHAPES[name]._replace(tokens=tokens), args.rounds)
    if "invariance" in args.parts:
        print("\nint8, without and with batch_invariant")
        print(f"{'':14}{'forward ms':>18}{'':20}{'step ms':>18}{'':20}{'MiB sent':>16}")
        times = f"{'off':>9}{'on':>9}  {'change':18}"
        print(f"{'shape':8}{'ranks':>6}{times}{times}{'off':>8}{'on':>8}", flush=True)
        for name in args.shapes:
            time_invariance(name, args.rounds, None)
    dist.destroy_process_group()


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["reuse", "invariance"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        on_one_rank(args)
    if "invariance" in args.parts:
        link = network.become_two_ranks("benchmarks.options", shaped=False)
        for name in args.shapes:
            time_invariance(name, args.rounds, link)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
