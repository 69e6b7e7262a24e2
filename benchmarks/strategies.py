"""Two ranks on loopback: what each strategy costs when there is little to hide."""

import argparse

import megatron_cpu
import torch.distributed as dist

from . import candidates, network
from .measure import STEP, check, conditions, excess, interleave, quiet
from .workload import SHAPES, Shape, make_workload

# A short step is noisier, so it gets more rounds.
_ROUNDS_FACTOR = {"decode": 8}


def compare(shape: Shape, rounds: int) -> None:
    work = make_workload(shape, dist.get_rank(), dist.get_world_size())
    peers = {
        f"Megatron {dispatcher} {label}": candidates.megatron_layer(work, dtype, dispatcher)
        for label, dtype in candidates.usable_peer_dtypes().items()
        for dispatcher in ("alltoall", "allgather")
    }
    ours = candidates.each_strategy(work)
    everyone, wanted = peers | ours, peers["Megatron alltoall fp32"].results()
    for name, candidate in everyone.items():
        check(name, candidate.results(), wanted, is_peer=name in peers)
    timed = interleave({name: candidate.step for name, candidate in everyone.items()}, rounds)
    seconds = {name: times[:, STEP] for name, times in timed.items()}

    print(f"{'':24}{'step ms':>9}{'speed-up':>10}")
    for name, times in seconds.items():
        speedup = min(quiet(seconds[peer]) for peer in peers) / quiet(times)
        print(f"{name:24}{1e3 * quiet(times):9.1f}{speedup:9.2f}x")
    best = min(ours.keys() - {"auto"}, key=lambda name: quiet(seconds[name]))
    print(f"auto takes {excess(seconds['auto'], seconds[best])} against {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    network.become_two_ranks("benchmarks.strategies", shaped=False)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)

    print(conditions())
    for name in args.shapes:
        print(f"\n{name}: {SHAPES[name]}")
        compare(SHAPES[name], args.rounds * _ROUNDS_FACTOR.get(name, 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
