"""Two ranks on a slow link: how much of the wire's time each strategy hides."""

import argparse
import math
from functools import partial
from itertools import product
from pathlib import Path
from typing import cast, get_args

import torch
import torch.distributed as dist
from common import megatron_cpu

from moe_layer import MoEConfig
from moe_layer.comm.schedules import Strategy
from moe_layer.engine import cost
from moe_layer.engine.cost import cost_inputs

from . import candidates, network, timeline
from .candidates import Candidate
from .measure import STEP, check, conditions, interleave, quiet, quiet_difference
from .workload import SHAPES, make_workload

SHAPE = SHAPES["fine"]
FREE, SLOW, SLOWER = "free link", "slow link", "3x slower"
WIRE_SHARE = 1 / 3  # of the blocking schedule's compute time, on the slow link
LEGS = 4
STRATEGIES = get_args(Strategy)
Seconds = dict[tuple[str, str], torch.Tensor]  # of each round, by candidate and link


def bytes_per_step(candidate: Candidate, link: network.Link) -> float:
    before = link.bytes_sent()
    candidate.step()
    return link.bytes_sent() - before


def predict(strategy: str, remote: bool, compute: float, wire: float) -> float:
    """The cost model's seconds for a step, given the blocking schedule's compute and wire time."""
    tokens, hidden, width, experts, top_k = SHAPE
    sizes = cost_inputs(hidden, width, 2, experts // 2, top_k, torch.bfloat16, "int8")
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
    peer = f"Megatron {label}"
    everyone = ours | {peer: candidates.megatron_layer(work, dtype, "alltoall")}
    link.set_speed(math.inf)
    wanted = candidates.megatron_layer(work, torch.float32, "alltoall").results()
    for name, candidate in everyone.items():
        check(name, candidate.results(), wanted, is_peer=name == peer)
    sent = {name: bytes_per_step(candidate, link) for name, candidate in everyone.items()}
    per_token = (f"{n} {sent[n] / SHAPE.tokens / SHAPE.hidden_size:.2f} H" for n in sent)
    print(f"bytes sent per token and step: {', '.join(per_token)}", flush=True)

    # Each of the blocking schedule's legs starts after a pause, so its first burst takes no time.
    shaped_bytes = sent["alltoall"] - LEGS * network.BURST_BYTES
    compute = quiet(interleave({FREE: ours["alltoall"].step}, rounds)[FREE][:, STEP])
    speed = shaped_bytes / (WIRE_SHARE * compute)
    speeds = {FREE: math.inf} | ({SLOW: speed, SLOWER: speed / 3} if link.can_be_shaped else {})

    def step(name: str, kind: str) -> tuple[float, float]:
        link.set_speed(speeds[kind])
        return everyone[name].step()

    def measure(keys: list[tuple[str, str]], rounds: int) -> Seconds:
        timed = interleave({key: partial(step, *key) for key in keys}, rounds)
        return {key: times[:, STEP] for key, times in timed.items()}

    seconds = measure(list(product(ours, speeds)), rounds)
    if not remote:
        seconds |= measure([(peer, kind) for kind in speeds], 1)  # long steps, nearly all wire
    for kind, speed in speeds.items():
        report(seconds, kind, speed, shaped_bytes / speed, remote)

    if not remote:
        kind = SLOW if link.can_be_shaped else FREE
        link.set_speed(speeds[kind])
        spans = timeline.record({name: ours[name] for name in ours if name != "auto"})
        if dist.get_rank() == 0:
            timeline.draw(picture, f"One step on one of two ranks, {kind}", spans)
            print(f"wrote {picture}")


def report(seconds: Seconds, kind: str, speed: float, wire: float, remote: bool) -> None:
    # The baseline is the fastest strategy. The blocking one also waits for a late rank, so a
    # schedule that saved those waits would seem to hide more than the whole wire.
    fastest = min((seconds[name, FREE] for name in STRATEGIES), key=quiet)
    compute = quiet(fastest)
    details = f"{speed / 1e6:.1f} MB/s, wire {1e3 * wire:.0f} ms = {wire / compute:.2f} of compute"
    print(f"{kind}: {details if wire else 'not shaped'}")
    for name in (name for name, link_kind in seconds if link_kind == kind):
        row = f"  {name:14}{1e3 * quiet(seconds[name, kind]):6.0f} ms"
        if wire and name in STRATEGIES:
            exposed, error = quiet_difference(seconds[name, kind], fastest)
            predicted = 1 - (predict(name, remote, compute, wire) - compute) / wire
            row += f"  hides {1 - exposed / wire:4.0%} +- {error / wire:3.0%}"
            row += f"  (cost model: {round(100 * predicted)}%)"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", nargs="+", choices=["even", "remote"])
    parser.add_argument("--rounds", type=int, default=21)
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
