"""Two ranks on loopback: what each strategy costs when there is little to hide."""

import argparse
from statistics import geometric_mean

import torch
import torch.distributed as dist
from common import megatron_cpu

from . import candidates, network
from .measure import FORWARD, STEP, check, conditions, excess, interleave, quiet
from .workload import SHAPES, TRAINING_SHAPES, Shape, make_workload

# A short step is noisier, so it gets more rounds.
_ROUNDS_FACTOR = {"decode": 8}


def compare(shape: Shape, rounds: int) -> dict[str, list[float]]:
    """Prints every candidate's row. Returns our speed-ups, in forward and in a step."""
    work = make_workload(shape, dist.get_rank(), dist.get_world_size())
    peers = {
        f"Megatron {dispatcher} {label}": candidates.megatron_layer(work, dtype, dispatcher)
        for label, dtype in candidates.usable_peer_dtypes().items()
        for dispatcher in ("alltoall", "allgather")
    }
    strategies = candidates.each_strategy(work)
    full = candidates.ours(work, torch.bfloat16, dist.group.WORLD, precision="int8_full")
    ours = strategies | {"auto, int8_full": full}
    everyone, wanted = peers | ours, peers["Megatron alltoall fp32"].results()
    for name, candidate in everyone.items():
        check(name, candidate.results(), wanted, is_peer=name in peers)
    timed = interleave({name: candidate.step for name, candidate in everyone.items()}, rounds)
    seconds = {name: times[:, STEP] for name, times in timed.items()}

    def speedup(name: str, part: int) -> float:
        return min(quiet(timed[peer][:, part]) for peer in peers) / quiet(timed[name][:, part])

    speedups = {name: [speedup(name, FORWARD), speedup(name, STEP)] for name in everyone}
    print(f"{'':24}{'step ms':>9}{'forward':>9}{'step':>7}")
    for name, (forward, step) in speedups.items():
        print(f"{name:24}{1e3 * quiet(seconds[name]):9.1f}{forward:8.2f}x{step:6.2f}x")
    best = min(strategies.keys() - {"auto"}, key=lambda name: quiet(seconds[name]))
    print(f"auto takes {excess(seconds['auto'], seconds[best])} against {best}", flush=True)
    return {name: speedups[name] for name in ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    network.become_two_ranks("benchmarks.strategies", shaped=False)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)

    print(conditions())
    results = {}
    for name in args.shapes:
        print(f"\n{name}: {SHAPES[name]}")
        results[name] = compare(SHAPES[name], args.rounds * _ROUNDS_FACTOR.get(name, 1))
    if set(TRAINING_SHAPES) <= set(results):
        print(f"\nGeometric mean of {', '.join(TRAINING_SHAPES)}:")
        for name in results["fine"]:
            columns = zip(*(results[shape][name] for shape in TRAINING_SHAPES), strict=True)
            print("{:16} forward {:.2f}x, step {:.2f}x".format(name, *map(geometric_mean, columns)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
