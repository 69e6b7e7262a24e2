"""Trains a byte-level GPTModel with Megatron-Core, on its stock MoE layer or on ours.

Start it with torchrun, with mpiexec, or alone. Without a GPU it runs on the CPU.
"""

import argparse
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import corpus, megatron_cpu, nvidia_apex, output
from common.command_line import positive, stop_if_any_failed
from tqdm import tqdm
from train import CONTEXT, SEQUENCES_PER_RANK, prepare

from moe_layer import comm

if TYPE_CHECKING:
    from common.megatron_gpt import Trainer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layer", choices=["ours", "stock"], default="ours", help="default: %(default)s")
    add("--precision", choices=["int8", "int8_full", "float"], default="int8", help="of our layer")
    add("--strategy", choices=["auto", "alltoall", "mc2", "fused"], default="auto")
    add("--data", type=Path, metavar="FILE", help=corpus.HELP)
    add("--steps", type=positive, default=200, help="optimizer steps (default: %(default)s)")
    add("--ep", type=positive, help="ranks over which the experts are sharded (default: all)")
    add("--seed", type=positive, default=1, help="of the weights and the batches")
    add("--out", type=Path, default=Path("runs/megatron"), metavar="DIR")
    return parser.parse_args()


def build(args: argparse.Namespace, ep: int) -> "Trainer":
    nvidia_apex.hide_unless_usable()
    if not torch.cuda.is_available():
        megatron_cpu.enable()
    from common.megatron_gpt import Trainer, stock_spec
    from megatron.core.transformer import TransformerConfig

    from moe_layer.integrations.megatron import use_moe_layer

    megatron_cpu.initialize(args.seed, expert_model_parallel_size=ep)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        num_moe_experts=ep * math.ceil(8 / ep),
        moe_ffn_hidden_size=256,
        moe_router_topk=2,
        moe_aux_loss_coeff=0.01,
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=ep,
    )
    spec = stock_spec(config)
    if args.layer == "ours":
        spec = use_moe_layer(spec, precision=args.precision, strategy=args.strategy)
    return Trainer(config, spec, CONTEXT, lr=2e-3, adam_beta2=0.95)


def main() -> None:
    args, fault = parse_arguments(), None
    try:
        world = comm.init(args.ep, device="cuda" if torch.cuda.is_available() else "cpu")
        text = prepare(args, writes=world.rank == 0)
        trainer = build(args, world.expert_group.size())
    except (ImportError, ValueError) as error:
        fault = str(error)
    stop_if_any_failed(fault)

    leads, metrics_path = world.rank == 0, args.out / "metrics.jsonl"
    output.log(metrics_path, [], afresh=True)
    if leads:
        print(f"{args.layer} MoE layer; {world.size} rank(s) on {world.device.type}", flush=True)
    batches, sequences = torch.Generator().manual_seed(args.seed), SEQUENCES_PER_RANK * world.size
    for step in (bar := tqdm(range(1, args.steps + 1), unit="step", disable=not leads)):
        started = time.perf_counter()
        windows = corpus.random_windows(text.training, sequences, CONTEXT + 1, batches)
        loss, norm = trainer.step([windows.chunk(world.size)[world.rank]])
        speed = round(sequences * CONTEXT / (time.perf_counter() - started))
        bar.set_postfix_str(f"loss {loss:.3f}, {speed:,} tokens/s", refresh=False)
        metrics = {"step": step, "loss": loss, "grad_norm": norm, "tokens_per_second": speed}
        output.log(metrics_path, [metrics])

    validation_loss = trainer.evaluate([corpus.spread_windows(text.validation, 128, CONTEXT + 1)])
    if leads:
        print(f"wrote {metrics_path}\nvalidation loss: {validation_loss:.4f} nats per byte")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
