"""Two ranks inside Megatron: its stock layer against ours, alone and in a whole training step."""

import argparse
import time
from functools import partial

import torch
import torch.distributed as dist
from common import megatron_cpu

from . import candidates, network
from .measure import STEP, check, conditions, excess, interleave, quiet
from .workload import SHAPES, Shape, make_workload

ADAPTER, OWN_LAYER = "adapter", "MoELayer"
DISPATCHERS = "alltoall", "allgather"
_CONTEXT = 256


def compare_layers(shape: Shape, dtype: torch.dtype, rounds: int) -> None:
    work = make_workload(shape, dist.get_rank(), dist.get_world_size())
    everyone = {
        f"stock {name}": candidates.megatron_layer(work, dtype, name) for name in DISPATCHERS
    }
    everyone[ADAPTER] = candidates.megatron_layer(work, dtype, "alltoall", with_ours=True)
    everyone[OWN_LAYER] = candidates.ours(work, dtype, dist.group.WORLD)
    wanted = candidates.megatron_layer(work, torch.float32, "alltoall").results()
    for name, candidate in everyone.items():
        rounds_logits = name != OWN_LAYER and dtype != torch.float32
        check(name, candidate.results(), wanted, is_peer=rounds_logits)
    timed = interleave({name: candidate.step for name, candidate in everyone.items()}, rounds)
    report(timed)
    over = excess(timed[ADAPTER][:, STEP], timed[OWN_LAYER][:, STEP])
    print(f"  the adapter takes {over} against MoELayer", flush=True)


def compare_models(shape: Shape, dtype: torch.dtype, rounds: int) -> None:
    """Two layers with attention, under Megatron's DDP, schedule and Adam."""
    from common.megatron_gpt import BYTES, Trainer, stock_spec
    from megatron.core import tensor_parallel

    from moe_layer.integrations.megatron import use_moe_layer

    trainers = {}
    for name in (*(f"stock {dispatcher}" for dispatcher in DISPATCHERS), ADAPTER):
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        dispatcher = "alltoall" if name == ADAPTER else name.split()[1]
        config = candidates.megatron_config(shape, dtype, dispatcher, num_layers=2)
        spec = use_moe_layer(stock_spec(config)) if name == ADAPTER else stock_spec(config)
        trainers[name] = Trainer(config, spec, _CONTEXT, lr=1e-5)
    own_data = torch.Generator().manual_seed(dist.get_rank())
    batch = [torch.randint(BYTES, (shape.tokens // _CONTEXT, _CONTEXT + 1), generator=own_data)]
    firsts = torch.tensor([trainer.step(batch) for trainer in trainers.values()])
    torch.testing.assert_close(firsts, firsts[:1].expand_as(firsts), rtol=0.02, atol=0)

    def step(trainer: Trainer) -> tuple[float, float]:
        started = time.perf_counter()
        trainer.step(batch)
        return 0.0, time.perf_counter() - started

    report(interleave({name: partial(step, trainer) for name, trainer in trainers.items()}, rounds))


def report(timed: dict[str, torch.Tensor]) -> None:
    seconds = {name: times[:, STEP] for name, times in timed.items()}
    for name, times in seconds.items():
        speedup = min(quiet(seconds[f"stock {peer}"]) for peer in DISPATCHERS) / quiet(times)
        print(f"  {name:16}{1e3 * quiet(times):8.0f} ms{speedup:6.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES)[:3])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    network.become_two_ranks("benchmarks.adapter", shaped=False)
    megatron_cpu.enable()
    megatron_cpu.initialize(expert_model_parallel_size=2)

    label, dtype = next(iter(candidates.usable_peer_dtypes().items()))
    print(f"{conditions()}; {label}")
    for name in args.shapes:
        print(f"\nOne layer, {name}: {SHAPES[name]}")
        compare_layers(SHAPES[name], dtype, args.rounds)
    print("\nA training step of a two-layer GPTModel, fine")
    compare_models(SHAPES["fine"], dtype, args.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
