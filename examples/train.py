"""Trains a byte-level Mixture-of-Experts language model.

Start it with torchrun, with mpiexec, or alone.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from common import corpus, divergence, nvidia_apex, output
from common.byte_model import ByteModel
from common.command_line import positive, stop, stop_if_any_failed
from common.plot import plot_run
from torch import Tensor
from tqdm import tqdm

import moe_layer
from moe_layer import MoEConfig, checkpoint, comm, training

CONTEXT = 64
SEQUENCES_PER_RANK = 16
BLOCKS = 3
LEARNING_RATE = 3e-3
VALIDATION_SEQUENCES = 1024
SAMPLE_BYTES = 240
REMEDY = "any earlier checkpoint stays; try --resume with --precision float"


@dataclass
class Run:
    """What a checkpoint needs beside the model and the optimizer."""

    options: dict[str, str | int | None]  # the defaults of a resumed run
    text_checksum: int
    # These two follow the number of ranks that began the run, and then stay.
    num_experts: int
    sequences: int
    batches: Tensor  # the state of the generator that draws them
    metrics: list[dict[str, float]]  # of each step so far


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help=corpus.HELP)
    add("--steps", type=positive, default=300, help="optimizer steps (default: %(default)s)")
    add("--precision", choices=["int8", "int8_full", "float"], default="int8")
    add("--strategy", choices=["auto", "alltoall", "mc2", "fused"], default="auto")
    add("--ep", type=positive, help="ranks over which the experts are sharded (default: all)")
    add("--borrow-experts", type=int, default=0, metavar="N", help="that an idle rank may borrow")
    add("--ranks-per-node", type=positive, metavar="N", help="send a token to each node only once")
    add("--link-gbps", type=float, metavar="SPEED", help="for --strategy auto, and for lending")
    add("--seed", type=int, default=0, help="of the weights and the batches")
    add("--out", type=Path, default=Path("runs/train"), metavar="DIR", help="default: %(default)s")
    add("--save-every", type=positive, default=100, metavar="STEPS", help="default: %(default)s")
    add("--resume", action="store_true", help="continue the run in --out, on any number of ranks")
    add("--dry-run", action="store_true", help="check the data and the output folder, then stop")
    return parser


def read_run(folder: Path) -> Run:
    extra = checkpoint.read_extra(folder)
    try:
        return Run(**extra)
    except TypeError:
        raise ValueError(f"{folder} was not saved by this program") from None


def new_run(args: argparse.Namespace, text: corpus.Corpus, world: comm.World) -> Run:
    ep, batches = world.expert_group.size(), torch.Generator().manual_seed(args.seed)
    experts, sequences = ep * math.ceil(8 / ep), SEQUENCES_PER_RANK * world.size
    return Run({}, corpus.checksum(text), experts, sequences, batches.get_state(), [])


def check_resumable(run: Run, args: argparse.Namespace, text: corpus.Corpus) -> None:
    if corpus.checksum(text) != run.text_checksum:
        raise ValueError(f"the run in {args.out} was trained on another text")
    if args.seed != run.options["seed"]:
        raise ValueError(f"the run in {args.out} has --seed {run.options['seed']}")
    if args.steps < len(run.metrics):
        raise ValueError(f"--steps is {args.steps}, but the run is at step {len(run.metrics)}")


def prepare(args: argparse.Namespace, writes: bool, resumed: Run | None = None) -> corpus.Corpus:
    text = corpus.load(args.data, CONTEXT + 1)
    if resumed:
        check_resumable(resumed, args, text)
    if writes:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / "metrics.jsonl").touch()
        except OSError as error:
            raise ValueError(f"cannot write to {args.out}: {error.strerror}") from error
    return text


def total(value: Tensor) -> float:
    """The sum over all ranks."""
    summed = value.detach().clone()
    dist.all_reduce(summed)
    return summed.item()


def learning_rate(step: int, steps: int) -> float:
    """Rises over the first twentieth of the run, and falls over its second half."""
    return LEARNING_RATE * min(step / math.ceil(steps / 20), 1, 2 * (1 - (step - 1) / steps))


def train(
    model: ByteModel,
    optimizer: torch.optim.Optimizer,
    data: Tensor,
    run: Run,
    steps: int,
    world: comm.World,
) -> Iterator[dict[str, float]]:
    """Yields each remaining step's metrics, with `run` brought up to date."""
    batches = torch.Generator().set_state(run.batches)
    for step in range(len(run.metrics) + 1, steps + 1):
        started = time.perf_counter()
        windows = corpus.random_windows(data, run.sequences, CONTEXT + 1, batches)
        own = windows.tensor_split(world.size)[world.rank].to(world.device)
        # A resumed run's batch may not divide evenly, so each rank counts by its share.
        training.set_loss_scale(model, len(own) * world.size / run.sequences)
        loss = model.losses(own).sum() * (world.size / (run.sequences * CONTEXT))
        loss.backward()
        training.sync_gradients(model, replica_group=world.replica_group)
        norm = training.clip_grad_norm_(model, 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = total(loss) / world.size
        speed = run.sequences * CONTEXT / (time.perf_counter() - started)
        divergence.stop_unless_finite(
            f"at step {step}", REMEDY, loss=mean_loss, gradient_norm=norm.item()
        )
        run.batches = batches.get_state()
        run.metrics.append({"step": step, "loss": mean_loss, "tokens_per_second": round(speed)})
        yield run.metrics[-1]


def save(folder: Path, model: ByteModel, optimizer: torch.optim.Optimizer, run: Run) -> None:
    """Unless the run has diverged. No loss has shown yet what the last step did to the weights."""
    when = f"at step {len(run.metrics)}"
    largest = torch.stack([p.detach().abs().max() for p in model.parameters()]).max().item()
    divergence.stop_unless_finite(when, REMEDY, largest_weight=largest)
    first, last = run.metrics[0]["loss"], run.metrics[-1]["loss"]
    if divergence.has_risen(first, last):
        stop(f"the run diverged {when}: its loss rose from {first:.3g} to {last:.3g}; {REMEDY}")
    checkpoint.save(folder, model, optimizer, extra=vars(run))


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


def layer_config(args: argparse.Namespace, num_experts: int) -> MoEConfig:
    return MoEConfig(
        hidden_size=128,
        expert_size=256,
        num_experts=num_experts,
        top_k=2,
        balance_loss_coeff=0.01,
        precision=args.precision,
        strategy=args.strategy,
        borrow_experts=args.borrow_experts,
        ranks_per_node=args.ranks_per_node,
        link_gbps=args.link_gbps,
    )


def start() -> tuple[argparse.Namespace, comm.World, corpus.Corpus, Run]:
    """Checks all input before anything is trained or overwritten."""
    parser, fault, resumed = make_parser(), None, None
    args = parser.parse_args()
    try:
        layer_config(args, num_experts=8)
        if not args.dry_run:
            world = comm.init(args.ep)
        if args.resume:
            resumed = read_run(args.out / "checkpoint")
            parser.set_defaults(**resumed.options)
            args = parser.parse_args()
        text = prepare(args, writes=args.dry_run or world.rank == 0, resumed=resumed)
        if args.dry_run:
            sys.exit()
        run = resumed or new_run(args, text, world)
        if run.num_experts % (ep := world.expert_group.size()):
            raise ValueError(f"{ep} ranks cannot shard {run.num_experts} experts; set --ep")
        if args.ranks_per_node and ep % args.ranks_per_node and args.ranks_per_node % ep:
            raise ValueError(f"{ep} ranks do not fill nodes of {args.ranks_per_node}; set --ep")
    except (ImportError, ValueError, checkpoint.CheckpointError) as error:
        fault = str(error)
    stop_if_any_failed(fault)
    kept = "steps", "precision", "strategy", "borrow_experts", "seed", "save_every"
    run.options = {name: getattr(args, name) for name in kept}
    run.options["data"] = args.data and str(args.data.resolve())
    return args, world, text, run


def main() -> None:
    args, world, text, run = start()
    ep, leads = world.expert_group.size(), world.rank == 0
    config = layer_config(args, run.num_experts)
    torch.manual_seed(args.seed)
    model = ByteModel(config, BLOCKS, world.expert_group).to(world.device)
    optimizer = nvidia_apex.adamw(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    if args.resume:
        checkpoint.load(args.out / "checkpoint", model, optimizer)
    if leads:
        print(
            f"{len(text.training):,} bytes of text; {world.size} rank(s) on {world.device.type}, "
            f"{config.num_experts} experts over {ep}; {args.precision}, strategy {args.strategy}\n"
            f"back end: {moe_layer.describe_backend(world.device)}",
            flush=True,
        )

    metrics_path = args.out / "metrics.jsonl"
    output.log(metrics_path, run.metrics, afresh=True)  # later steps than the saved are taken again
    steps = train(model, optimizer, text.training, run, args.steps, world)
    bar = tqdm(steps, total=args.steps, initial=len(run.metrics), unit="step", disable=not leads)
    for metrics in bar:
        bar.set_postfix_str(
            f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,} tokens/s", refresh=False
        )
        output.log(metrics_path, [metrics])
        if metrics["step"] % args.save_every == 0 or metrics["step"] == args.steps:
            save(args.out / "checkpoint", model, optimizer, run)

    loads = [layer.load_statistics() for layer in model.moe_layers()]
    model.eval()
    validation_loss = validate(model, text.validation, world)
    generated = sample(model, text.validation[:CONTEXT], world)
    losses, plot_path = [metrics["loss"] for metrics in run.metrics], args.out / "training.png"
    output.write(plot_path, lambda path: plot_run(path, losses, validation_loss, loads))
    if leads:
        print(f"wrote {metrics_path} and {plot_path}")
        print(f"validation loss: {validation_loss:.4f} nats per byte\nsample:\n{generated}")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except checkpoint.CheckpointError as error:  # all ranks raise it together
        stop(str(error))
