"""Two ranks on a slow link: how much of the wire's time each strategy hides."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

from moe_layer import MoEConfig
from moe_layer.autograd.sizes import sizes_of
from moe_layer.comm import cost
from moe_layer.comm.schedules import Strategy

from . import candidates, megatron_cpu, network, timeline
from .candidates import Candidate
from .measure import STEP, check, conditions, interleave, median
from .workload import SHAPES, make_workload

SHAPE = SHAPES["fine"]
FREE, SLOW, SLOWER = "free link", "slow link", "3x slower"
WIRE_SHARE = 1 / 3  # of the blocking schedule's compute time, on the slow link
_LEGS = 4


def bytes_per_step(candidate: Candidate, link: network.Link) -> float:
    before = link.bytes_sent()
    candidate.step()
    return link.bytes_sent() - before


def predict(strategy: str, remote: bool, compute: float, wire: float) -> float:
    """The cost model's seconds for a step, given the blocking schedule's compute and wire time."""
    tokens, hidden, width, experts, top_k = SHAPE
    sizes = sizes_of(hidden, width, 2, experts // 2, top_k, torch.bfloat16, True)
    traffic = cost.even_traffic(tokens, experts, top_k, 2)
    if remote:
        traffic = traffic._replace(own_routes=0, remote_copies=tokens)
    machine, workspace = cost.machine_for("cpu"), MoEConfig(*SHAPE[1:]).workspace_bytes
    choice, _ = cost.choose(cast(Strategy, strategy), sizes, traffic, machine, workspace)
    blocking = cost.estimate(cost.Choice("alltoall"), sizes, traffic, machine, math.inf)
    slowness = compute / blocking.compute
    speed = cost.wire_bytes(sizes, traffic) / wire * slowness
    return cost.estimate(choice, sizes, traffic, machine, speed).total * slowness


def compare(link: network.Link, remote: bool, rounds: int, picture: Path) -> None:
    work = make_workload(SHAPE, dist.get_rank(), 2, remote)
    ours = candidates.each_strategy(work)
    label, dtype = next(iter(candidates.usable_peer_dtypes().items()))
    everyone = ours | {f"Megatron {label}": candidates.megatron_layer(work, dtype, "alltoall")}
    if link.can_be_shaped:
        link.set_speed(math.inf)
    wanted = candidates.megatron_layer(work, torch.float32, "alltoall").results()
    for name, candidate in everyone.items():
        check(name, candidate.results(), wanted, is_peer=name not in ours)
    sent = {name: bytes_per_step(candidate, link) for name, candidate in everyone.items()}

    # Each of the blocking schedule's legs starts after a pause, so its first burst takes no time.
    shaped_bytes = sent["alltoall"] - _LEGS * network.BURST_BYTES
    compute = median(interleave({FREE: ours["alltoall"].step}, 5)[FREE][:, STEP])
    speed = shaped_bytes / (WIRE_SHARE * compute)
    speeds = {FREE: math.inf} | ({SLOW: speed, SLOWER: speed / 3} if link.can_be_shaped else {})

    def on(kind: str, candidate: Candidate) -> Callable[[], tuple[float, float]]:
        def step() -> tuple[float, float]:
            if link.can_be_shaped:
                link.set_speed(speeds[kind])
            return candidate.step()

        return step

    steps = {(name, kind): on(kind, c) for name, c in everyone.items() for kind in speeds}
    timed = interleave({key: step for key, step in steps.items() if key[0] in ours}, rounds)
    if not remote:
        # Megatron's steps are long, and nearly all wire.
        timed |= interleave({key: step for key, step in steps.items() if key not in timed}, 1)
    seconds = {key: times[:, STEP] for key, times in timed.items()}
    blocking = seconds["alltoall", FREE]
    for kind, speed in speeds.items():
        wire = shaped_bytes / speed
        if wire:
            share = wire / median(blocking)
            print(
                f"{kind}: {speed / 1e6:.0f} MB/s; wire {1e3 * wire:.0f} ms = {share:.2f} of compute"
            )
        else:
            print(f"{kind}:")
        print(
            f"  {'':14}{'step ms':>9}"
            + (f"{'hidden':>8}{'model':>7}" if wire else "  sent per token")
        )
        for name in (name for name, link_kind in seconds if link_kind == kind):
            row = f"  {name:14}{1e3 * median(seconds[name, kind]):9.0f}"
            if not wire:
                row += f"{sent[name] / SHAPE.tokens / SHAPE.hidden_size:14.2f} H"
            elif name in ours:
                exposed = median(seconds[name, kind] - blocking)
                predicted = predict(name, remote, median(blocking), wire) - median(blocking)
                row += f"{1 - exposed / wire:8.0%}{1 - predicted / wire:7.0%}"
            print(row, flush=True)

    if not remote:
        kind = SLOW if link.can_be_shaped else FREE
        on(kind, ours["alltoall"])()
        spans = {name: timeline.record(ours[name]) for name in ours if name != "auto"}
        if dist.get_rank() == 0:
            timeline.draw(picture, f"One step on one of two ranks, {kind}", spans)
            print(f"wrote {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", nargs="+", choices=["even", "remote"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="the picture's folder")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    link = network.become_two_ranks("benchmarks.overlap", shaped=True)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)

    print(f"{conditions()}\n{SHAPE}")
    for routing in args.routing or ("even", "remote"):
        print(f"\n{'Every route remote' if routing == 'remote' else 'Even routing'}", flush=True)
        compare(link, routing == "remote", args.rounds, args.out / "timeline.png")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
