"""Trains a byte-level Mixture-of-Experts language model.

Start it with torchrun, with mpiexec, or alone.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import corpus
import nvidia_apex
import torch
import torch.distributed as dist
from byte_model import ByteModel
from plot import plot_run
from torch import Tensor
from tqdm import tqdm

import moe_layer
from moe_layer import MoEConfig, comm, training

CONTEXT = 64
SEQUENCES_PER_RANK = 16
BLOCKS = 3
LEARNING_RATE = 3e-3
VALIDATION_SEQUENCES = 1024
SAMPLE_BYTES = 240


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="plain text (default: Python's own manual)")
    add("--steps", type=positive, default=300, help="optimizer steps (default: %(default)s)")
    add("--precision", choices=["int8", "float"], default="int8")
    add("--strategy", choices=["auto", "alltoall", "mc2", "fused"], default="auto")
    add("--ep", type=positive, help="ranks that share out one set of experts (default: all)")
    add("--seed", type=int, default=0, help="of the weights and the batches")
    add("--out", type=Path, default=Path("runs/train"), metavar="DIR", help="default: %(default)s")
    add("--dry-run", action="store_true", help="check the data and the output folder, then stop")
    return parser.parse_args()


def prepare(args: argparse.Namespace, writes: bool) -> corpus.Corpus:
    text = corpus.load(args.data, CONTEXT + 1)
    if writes:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / "metrics.jsonl").touch()
        except OSError as error:
            raise ValueError(f"cannot write to {args.out}: {error.strerror}") from error
    return text


def stop_if_any_failed(fault: str | None) -> None:
    """All ranks call this together. One of them says why they stop."""
    faults = [fault]
    if dist.is_initialized():
        faults *= dist.get_world_size()
        dist.all_gather_object(faults, fault)
    if any(faults):
        stop(next(filter(None, faults)))


def stop(reason: str) -> NoReturn:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"error: {reason}", file=sys.stderr, flush=True)
    if dist.is_initialized():
        dist.barrier()  # a launcher kills the other ranks as soon as one has left
        dist.destroy_process_group()
    sys.exit(1)


def total(value: Tensor) -> float:
    """The sum over all ranks."""
    summed = value.detach().clone()
    dist.all_reduce(summed)
    return summed.item()


def train(
    model: ByteModel, data: Tensor, steps: int, seed: int, world: comm.World
) -> Iterator[dict[str, float]]:
    """Yields each step's metrics."""
    optimizer = nvidia_apex.adamw(
        model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.01
    )
    warm_up = math.ceil(steps / 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1, 2 * (1 - step / steps))
    )
    batches, sequences = torch.Generator().manual_seed(seed), SEQUENCES_PER_RANK * world.size
    for step in range(1, steps + 1):
        started = time.perf_counter()
        windows = corpus.random_windows(data, sequences, CONTEXT + 1, batches)
        loss = model.losses(windows.chunk(world.size)[world.rank].to(world.device)).mean()
        loss.backward()
        training.sync_gradients(model, replica_group=world.replica_group)
        training.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        mean_loss = total(loss) / world.size
        speed = sequences * CONTEXT / (time.perf_counter() - started)
        yield {"step": step, "loss": mean_loss, "tokens_per_second": round(speed)}


@torch.no_grad()
def validate(model: ByteModel, data: Tensor, world: comm.World) -> float:
    windows = corpus.spread_windows(data, VALIDATION_SEQUENCES, CONTEXT + 1).to(world.device)
    batches = windows.split(SEQUENCES_PER_RANK * world.size)
    nats = [model.losses(batch.tensor_split(world.size)[world.rank]).sum() for batch in batches]
    return total(torch.stack(nats).sum()) / (len(windows) * CONTEXT)


@torch.no_grad()
def sample(model: ByteModel, prompt: Tensor, world: comm.World) -> str:
    """Rank 0 writes. The other ranks bring no tokens, and only serve their experts."""
    text = prompt.long().to(world.device).expand(int(world.rank == 0), -1)
    for _ in range(SAMPLE_BYTES):
        odds = (model(text[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1)
        text = torch.cat([text, odds.multinomial(1)], dim=1)
    decoded = bytes(text[:, len(prompt) :].flatten().tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c == "\n" else " " for c in decoded)


def main() -> None:
    args = parse_arguments()
    fault = None
    try:
        if args.dry_run:
            prepare(args, writes=True)
            return
        world = comm.init(args.ep)
        text = prepare(args, writes=world.rank == 0)
    except (ImportError, ValueError) as error:
        fault = str(error)
    stop_if_any_failed(fault)

    ep, leads = world.expert_group.size(), world.rank == 0
    config = MoEConfig(
        hidden_size=128,
        expert_size=256,
        num_experts=ep * math.ceil(8 / ep),
        top_k=2,
        balance_loss_coeff=0.01,
        precision=args.precision,
        strategy=args.strategy,
    )
    torch.manual_seed(args.seed)
    model = ByteModel(config, BLOCKS, world.expert_group).to(world.device)
    if leads:
        print(
            f"{len(text.training):,} bytes of text; {world.size} rank(s) on {world.device.type}, "
            f"{config.num_experts} experts over {ep}; {args.precision}, strategy {args.strategy}\n"
            f"back end: {moe_layer.describe_backend(world.device)}",
            flush=True,
        )

    losses, metrics_path = [], args.out / "metrics.jsonl"
    if leads:
        metrics_path.write_text("")
    steps = train(model, text.training, args.steps, args.seed, world)
    for metrics in (bar := tqdm(steps, total=args.steps, unit="step", disable=not leads)):
        losses.append(metrics["loss"])
        bar.set_postfix_str(
            f"loss {losses[-1]:.3f}, {metrics['tokens_per_second']:,} tokens/s", refresh=False
        )
        if leads:
            with metrics_path.open("a") as log:
                print(json.dumps(metrics), file=log)

    load = torch.stack([layer.load_statistics().per_expert for layer in model.moe_layers()])
    model.eval()
    validation_loss = validate(model, text.validation, world)
    generated = sample(model, text.validation[:CONTEXT], world)
    if leads:
        plot_run(args.out / "training.png", losses, validation_loss, load)
        print(f"wrote {metrics_path} and {args.out / 'training.png'}")
        print(f"validation loss: {validation_loss:.4f} nats per byte\nsample:\n{generated}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
