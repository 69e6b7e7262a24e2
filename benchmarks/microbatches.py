"""Every route remote, on a slow link: how much of the wire Megatron's overlap schedule hides."""

import argparse
import math
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from common import megatron_cpu
from torch import Tensor

from . import candidates, network
from .measure import conditions, interleave, median, quiet, quiet_difference
from .overlap import FREE, LEGS, SHAPE, SLOW, WIRE_SHARE
from .workload import make_workload

BLOCKING, IN_LAYER, SCHEDULE, STOCK = "blocking", "in the layer", "schedule", "stock, schedule"
# Each candidate's strategy, and whether it runs under the overlap schedule.
CANDIDATES = {
    BLOCKING: ("alltoall", False),
    IN_LAYER: ("fused", False),
    SCHEDULE: ("auto", True),
    STOCK: (None, True),
}
_IDLE, _STEP = 0, 1


def make_trainer(strategy: Any, interleaves: bool, dtype: torch.dtype) -> Any:
    """One layer with attention. Nothing but its routes crosses the link: the dense gradients are
    not reduced, so the learning rate is 0."""
    from common.megatron_gpt import Trainer, stock_spec
    from megatron.core import tensor_parallel

    from moe_layer.integrations.megatron import use_moe_layer

    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = candidates.megatron_config(SHAPE, dtype, "alltoall", num_layers=1)
    config.overlap_moe_expert_parallel_comm = interleaves  # its constructor would insist on 16 bits
    spec = use_moe_layer(stock_spec(config), strategy=strategy) if strategy else stock_spec(config)
    trainer = Trainer(config, spec, SHAPE.tokens, transform=_send_every_route_away, lr=0.0)
    config.finalize_model_grads_func = None
    return trainer


@torch.no_grad()
def _send_every_route_away(model: Any) -> None:
    (layer,), half = model.decoder.layers, SHAPE.num_experts // 2
    norm, router = layer.pre_mlp_layernorm, layer.mlp.router
    norm.weight[0], norm.bias[0] = 0, 1 if dist.get_rank() else -1
    router.weight[:half, 0], router.weight[half:, 0] = 8, -8


def link_speed(link: network.Link, dtype: torch.dtype) -> float:
    """As in `overlap`: the wire takes a third of the time that the blocking MoE layer computes."""
    work = make_workload(SHAPE, dist.get_rank(), 2, remote=True)
    layer = candidates.ours(work, dtype, dist.group.WORLD, strategy="alltoall")
    before = link.bytes_sent()
    layer.step()
    shaped_bytes = link.bytes_sent() - before - LEGS * network.BURST_BYTES
    return shaped_bytes / (WIRE_SHARE * quiet(interleave({0: layer.step}, 3)[0][:, _STEP]))


def compare(link: network.Link, micro_batches: int, rounds: int) -> None:
    label, dtype = next(iter(candidates.usable_peer_dtypes().items()))
    print(f"{conditions()}; {label}\n{SHAPE}, {micro_batches} micro-batches")
    link.set_speed(math.inf)
    speeds = {FREE: math.inf, SLOW: link_speed(link, dtype)}
    own_data = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(256, (micro_batches, 1, SHAPE.tokens + 1), generator=own_data).unbind()

    trainers, firsts, wire = {}, {}, {}
    for name, choice in CANDIDATES.items():
        trainers[name], before = make_trainer(*choice, dtype), link.bytes_sent()
        firsts[name] = torch.tensor(trainers[name].step(batches))
        shaped_bytes = link.bytes_sent() - before - micro_batches * LEGS * network.BURST_BYTES
        wire[name] = shaped_bytes / speeds[SLOW]
    for first in firsts.values():
        torch.testing.assert_close(first, firsts[STOCK], rtol=0.02, atol=0)

    def step(name: str, kind: str) -> tuple[float, float]:
        link.set_speed(speeds[kind])
        started, busy = time.perf_counter(), time.process_time()
        trainers[name].step(batches)
        seconds = time.perf_counter() - started
        # The faster rank also waits for the slower one, which waits only for the wire.
        idle = torch.tensor(seconds - (time.process_time() - busy))
        dist.all_reduce(idle, dist.ReduceOp.MIN)
        return float(idle), seconds

    keys = [(BLOCKING, FREE), *((name, SLOW) for name in (BLOCKING, IN_LAYER, SCHEDULE))]
    timed = interleave({key: partial(step, *key) for key in keys}, rounds, warm_up=False)
    stock = {(STOCK, kind): partial(step, STOCK, kind) for kind in speeds}
    timed |= interleave(stock, 1, warm_up=False)  # long steps, nearly all wire
    print(f"slow link: {speeds[SLOW] / 1e6:.1f} MB/s")
    for name in CANDIDATES:
        free = timed[STOCK if name == STOCK else BLOCKING, FREE]
        report(name, timed[name, SLOW], free, wire[name])


def report(name: str, slow: Tensor, free: Tensor, wire: float) -> None:
    exposed, error = quiet_difference(slow[:, _STEP], free[:, _STEP])
    idle = median(slow[:, _IDLE])
    print(
        f"  {name:16}{1e3 * quiet(slow[:, _STEP]):6.0f} ms, {1e3 * quiet(free[:, _STEP]):.0f} on "
        f"the free link; wire {1e3 * wire:.0f} ms; hides {1 - exposed / wire:.0%} +- "
        f"{error / wire:.0%}; idle {1e3 * idle:.0f} ms, by which it hides {1 - idle / wire:.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    link = network.become_two_ranks("benchmarks.microbatches", shaped=True)
    if not link.can_be_shaped:
        raise SystemExit("there is no wire to hide on loopback")
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)
    compare(link, args.micro_batches, args.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
