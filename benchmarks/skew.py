"""Two ranks, with most routes on one of them: what lending wins back."""

import argparse
import timeit
from functools import partial

import torch
import torch.distributed as dist
from common import megatron_cpu

from moe_layer import MoELayer
from moe_layer.engine import forecast
from moe_layer.engine.loans import plan_loans

from . import candidates, network
from .measure import STEP, check, conditions, excess, interleave, quiet
from .workload import SHAPES, make_workload

SHAPE = SHAPES["fine"]
FAVOURS = {"even": 0.0, "skewed": 1.0}  # which gives the first rank about 80% of the routes
_PEER_ROUNDS = 5  # whose steps are long, and differ from ours by far more than the noise


def planner_seconds(experts: int, ranks: int, skew: float) -> float:
    """For 8,192 tokens on each rank, with two slots and a GPU's price."""
    ids = forecast.skewed_routing(experts, 8, skew)[0]
    loads = (ids.flatten().bincount(minlength=experts) * ranks).tolist()
    return min(timeit.repeat(partial(plan_loans, loads, ranks, 2, 1700), number=1, repeat=100))


def busiest_shares(layer: MoELayer) -> str:
    load = layer.load_statistics()
    assert load.computed_per_rank is not None
    chosen, computed = (float(n.max() / n.sum()) for n in (load.per_rank, load.computed_per_rank))
    return f"{chosen:9.1%}{computed:10.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--borrow-experts", type=int, default=8)
    parser.add_argument("--precision", choices=["float", "int8", "int8_full"], default="int8")
    parser.add_argument("--link-gbps", type=float, help="shape the link, instead of using loopback")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    link = network.become_two_ranks("benchmarks.skew", shaped=args.link_gbps is not None)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)
    print(f"{conditions()}\n{SHAPE}, {args.precision}, borrow_experts={args.borrow_experts}")

    label, dtype = next(iter(candidates.usable_peer_dtypes().items()))
    everyone = {}
    for routing, favour in FAVOURS.items():
        work = make_workload(SHAPE, dist.get_rank(), 2, favour=favour)
        options = {"precision": args.precision, "link_gbps": args.link_gbps}
        ours = partial(candidates.ours, work, torch.bfloat16, dist.group.WORLD, **options)
        group = {
            "no lending": ours(),
            "lending": ours(borrow_experts=args.borrow_experts),
            f"Megatron {label}": candidates.megatron_layer(work, dtype, "alltoall"),
        }
        wanted = candidates.megatron_layer(work, torch.float32, "alltoall").results()
        for name, candidate in group.items():
            check(name, candidate.results(), wanted, is_peer=name.startswith("Megatron"))
            everyone[routing, name] = candidate
    if args.link_gbps is not None:
        link.set_speed(args.link_gbps * 1e9 / 8)
    steps = {key: candidate.step for key, candidate in everyone.items()}
    peers = {key: steps.pop(key) for key in everyone if key[1].startswith("Megatron")}
    timed = interleave(steps, args.rounds) | interleave(peers, _PEER_ROUNDS)
    seconds = {key: times[:, STEP] for key, times in timed.items()}

    print(f"{'':54}{'the busier rank':^19}")
    print(f"{'':24}{'step ms':>9}{'against even':>21}{'chosen':>9}{'computed':>10}")
    for (routing, name), times in seconds.items():
        layer = everyone[routing, name].module
        shares = busiest_shares(layer) if isinstance(layer, MoELayer) else ""
        even = seconds["even", "no lending" if shares else name]
        row = f"{routing:8}{name:16}{1e3 * quiet(times):9.1f}{excess(times, even):>21}"
        print(row + shares, flush=True)
    slowest = max(planner_seconds(256, 64, skew) for skew in (0.25, 0.5, 1.0))
    print(f"The planner takes up to {1e3 * slowest:.2f} ms for 256 experts on 64 ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
