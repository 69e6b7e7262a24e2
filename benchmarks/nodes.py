"""Four ranks in two network namespaces: the two-level exchange against the flat one."""

import argparse
import math
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from common import megatron_cpu

from . import candidates, network
from .measure import STEP, check, conditions, excess, interleave, quiet
from .overlap import bytes_per_step
from .workload import SHAPES, make_workload

SHAPE = SHAPES["fine"]
WIRE_SHARE = 2  # the flat exchange's time on the slow link, over its step on the free one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    link = network.become_two_nodes("benchmarks.nodes", shaped=True, ranks_per_node=2)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=4)
    print(f"{conditions()}\n{SHAPE}")

    work = make_workload(SHAPE, dist.get_rank(), 4)
    ours = partial(candidates.ours, work, torch.bfloat16, dist.group.WORLD, strategy="fused")
    everyone = {"flat": ours(), "two levels": ours(ranks_per_node=2)}
    link.set_speed(math.inf)
    wanted = candidates.megatron_layer(work, torch.float32, "alltoall").results()
    for name, candidate in everyone.items():
        check(name, candidate.results(), wanted, is_peer=False)

    speeds = {"free link": math.inf}
    if link.can_be_shaped:
        flat, relayed = (bytes_per_step(candidate, link) for candidate in everyone.values())
        print(f"MB from node to node in a step: flat {flat / 1e6:.1f}, ", end="")
        print(f"two levels {relayed / 1e6:.1f} = {relayed / flat:.3f} of that")
        compute = quiet(interleave({"flat": everyone["flat"].step}, 2)["flat"][:, STEP])
        speed = flat / (WIRE_SHARE * compute)
        speeds[f"{speed / 1e6:.1f} MB/s"] = speed

    def step(kind: str, name: str) -> tuple[float, float]:
        link.set_speed(speeds[kind])
        return everyone[name].step()

    timed = interleave({key: partial(step, *key) for key in product(speeds, everyone)}, args.rounds)
    for kind in speeds:
        flat_times, relayed_times = (timed[kind, name][:, STEP] for name in everyone)
        print(f"{kind:12} flat {1e3 * quiet(flat_times):5.0f} ms, ", end="")
        print(
            f"two levels {1e3 * quiet(relayed_times):5.0f} ms: {excess(relayed_times, flat_times)}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
