"""Fine-tunes a pretrained transformers MoE model on a text, and saves it for transformers or PEFT.

Start it alone, or with torchrun or mpiexec to shard the experts.
"""

import argparse
import math
import resource
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import corpus, divergence, finetune_run, output, pretrained_folder, pretrained_model
from common.command_line import positive, positive_number, stop, stop_if_any_failed
from common.finetune_run import Run
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import moe_layer
from moe_layer import checkpoint, comm, training

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LEARNING_RATES = {"lora": 5e-4, "full": 2e-5}
VALIDATION_WINDOWS = 8
REMEDY = "no model was saved; try a lower --lr"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=GRANITE, help="a hub name or a folder (default: %(default)s)")
    add("--data", type=Path, metavar="FILE", help=corpus.HELP)
    add("--method", choices=["lora", "full"], default="lora", help="lora adapts only the experts")
    add("--layers", type=positive, metavar="N", help="train only the last N layers (default: all)")
    add("--lora-rank", type=positive, default=8, help="default: %(default)s")
    add(
        "--precision",
        choices=list(pretrained_model.IMPLEMENTATIONS),
        default="int8",
        help="of the experts",
    )
    add(
        "--dtype", choices=["bfloat16", "float32"], help="default: bfloat16, unless it is slow here"
    )
    add("--steps", type=positive, default=50, help="optimizer steps (default: %(default)s)")
    add("--context", type=positive, default=256, help="tokens a sequence (default: %(default)s)")
    add("--batch", type=positive, default=2, help="sequences a step (default: %(default)s)")
    add("--lr", type=positive_number, help=f"default: {LEARNING_RATES}")
    add("--seed", type=int, default=0, help="of the adapters and the batches")
    add(
        "--out",
        type=Path,
        default=Path("runs/finetune"),
        metavar="DIR",
        help="default: %(default)s",
    )
    add("--no-save", action="store_true", help="only report the validation loss")
    add("--metrics", type=Path, metavar="FILE", help="write each step's loss there, as JSON lines")
    add("--adapters-only", action="store_true", help="write them for PEFT, and not the whole model")
    add(
        "--save-every", type=positive, metavar="STEPS", help="keep a checkpoint in --out, to resume"
    )
    add("--resume", action="store_true", help="continue the run in --out, on any number of ranks")
    return parser


def check_options(args: argparse.Namespace) -> None:
    if args.adapters_only and args.method != "lora":
        raise ValueError("--adapters-only needs --method lora")
    if args.no_save:
        if args.save_every or args.resume or args.adapters_only:
            raise ValueError("--no-save rules out --save-every, --resume and --adapters-only")
    elif args.out.resolve() == Path(args.model).resolve():
        raise ValueError(f"--out must not be the folder of --model, {args.out}")
    else:
        pretrained_folder.check_unmixed(args.out, args.adapters_only)


def start() -> tuple[argparse.Namespace, comm.World, Any, corpus.Corpus, Run]:
    """Checks all input before the model is loaded. Gives the tokenizer too."""
    parser, fault, resumed = make_parser(), None, None
    args = parser.parse_args()
    try:
        world = comm.init()
        if args.resume:
            resumed = finetune_run.read(args.out)
            parser.set_defaults(**resumed.options)
            args = parser.parse_args()
        check_options(args)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        ids = torch.tensor(corpus.read_tokens(args.data, tokenizer))
        text = corpus.split(ids, args.context + 1, args.data, "tokens")
        if resumed:
            finetune_run.check_resumable(resumed, args, corpus.checksum(text))
    except (ImportError, OSError, ValueError, checkpoint.CheckpointError) as error:
        fault = " ".join(str(error).split())
    stop_if_any_failed(fault)
    if not args.no_save:
        output.write(args.out, pretrained_folder.check_writable)
    if args.metrics:
        output.check_log(args.metrics)
    args.dtype = args.dtype or pretrained_model.default_dtype(world)
    args.lr = args.lr or LEARNING_RATES[args.method]
    run = Run(
        finetune_run.options_of(args), corpus.checksum(text), resumed.losses if resumed else []
    )
    return args, world, tokenizer, text, run


def build(args: argparse.Namespace, world: comm.World) -> tuple[Any, dict[str, nn.Parameter]]:
    """The model, and the parameters to train."""
    fault, lora_rank = None, args.lora_rank if args.method == "lora" else None
    try:
        model = pretrained_model.load(args.model, args.dtype, args.precision, world)
        torch.manual_seed(args.seed)
        trained = pretrained_model.choose_parameters(model, args.layers, lora_rank, args.precision)
    except (OSError, ValueError) as error:
        fault = " ".join(str(error).split())
    stop_if_any_failed(fault)
    if not args.no_save:
        written = list(trained.values() if args.adapters_only else model.parameters())
        if args.save_every:  # each with Adam's two moments, and the last checkpoint beside the new
            written += list(trained.values()) * (3 if args.resume else 6)
        output.write(args.out, lambda folder: pretrained_folder.check_room(folder, written))
    return model, trained


def loss_of(model: Any, windows: Tensor) -> Tensor:
    windows = windows.to(model.device)
    targets = windows[:, 1:].contiguous()
    return model(windows[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss


@torch.no_grad()
def validate(model: Any, data: Tensor, args: argparse.Namespace) -> float:
    windows = corpus.spread_windows(data, VALIDATION_WINDOWS, args.context + 1)
    model.eval()
    return sum(float(loss_of(model, w)) * len(w) for w in windows.split(args.batch)) / len(windows)


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Rises over the first tenth of the run, and falls over its second half."""
    return args.lr * min(step / math.ceil(args.steps / 10), 1, 2 * (1 - (step - 1) / args.steps))


def train(
    model: Any,
    optimizer: torch.optim.Optimizer,
    data: Tensor,
    args: argparse.Namespace,
    run: Run,
    save_checkpoint: Callable[[], None],
) -> Iterator[dict[str, float]]:
    """Yields each remaining step's metrics, with `run` brought up to date."""
    batches, resumed_at = torch.Generator().manual_seed(args.seed), len(run.losses)
    model.train()
    for step in range(1, args.steps + 1):
        windows = corpus.random_windows(data, args.batch, args.context + 1, batches)
        if step <= resumed_at:
            continue
        torch.manual_seed(hash((args.seed, step)))  # so that a resumed run has the same dropout
        loss = loss_of(model, windows)
        loss.backward()
        norm = training.clip_grad_norm_(model, 1.0).item()
        divergence.stop_unless_finite(
            f"at step {step}", REMEDY, loss=loss.item(), gradient_norm=norm
        )
        # Only this loss shows that the step before left weights that are worth keeping.
        if args.save_every and step - 1 > resumed_at and (step - 1) % args.save_every == 0:
            save_checkpoint()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, args)
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        yield {"step": step, "loss": loss.item()}


def as_first_rank_finds(verdict: bool) -> bool:
    shared = [verdict]
    dist.broadcast_object_list(shared)
    return shared[0]


def save(model: Any, tokenizer: Any, args: argparse.Namespace, before: float, after: float) -> None:
    """A model whose validation loss has risen replaces no other."""
    is_taken = pretrained_folder.holds_model(args.out) or pretrained_folder.holds_adapters(args.out)
    is_set_aside = as_first_rank_finds(divergence.has_risen(before, after) and is_taken)
    folder = args.out / "diverged" if is_set_aside else args.out
    if args.adapters_only:
        pretrained_folder.save_adapters(folder, model)
    else:
        moe_layer.thaw(model)
        moe_layer.merge_lora(model)
        pretrained_folder.save(folder, model, tokenizer)
    if is_set_aside:
        stop(
            f"the validation loss rose from {before:.4f} to {after:.4f}, so the model in "
            f"{args.out} stays, and this one is in {folder}; try a lower --lr or fewer --steps"
        )


def main() -> None:
    disable_progress_bar()
    args, world, tokenizer, text, run = start()
    model, trained = build(args, world)
    optimizer = pretrained_model.make_optimizer(model, args.lr, args.seed)
    save_checkpoint = partial(finetune_run.save, args.out, trained, optimizer, run)

    def say(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    say(
        f"{len(text.training):,} tokens; {world.size} rank(s); {model.dtype} with {args.precision} "
        f"experts; training {sum(parameter.numel() for parameter in trained.values()):,} parameters"
    )
    before = validate(model, text.validation, args)
    say(f"validation loss before: {before:.4f}")
    if args.resume:
        finetune_run.load(args.out, trained, optimizer)
    if args.metrics:  # later steps than the saved are taken again
        rows = [{"step": step, "loss": loss} for step, loss in enumerate(run.losses, 1)]
        output.log(args.metrics, rows, afresh=True)
    steps = train(model, optimizer, text.training, args, run, save_checkpoint)
    bar = tqdm(
        steps, total=args.steps, initial=len(run.losses), unit="step", disable=world.rank > 0
    )
    for metrics in bar:
        bar.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)
        if args.metrics:
            output.log(args.metrics, [metrics])
    after = validate(model, text.validation, args)
    divergence.stop_unless_finite("in its last step", REMEDY, validation_loss=after)
    say(f"validation loss: {after:.4f} nats per token")

    if args.save_every and not as_first_rank_finds(divergence.has_risen(before, after)):
        save_checkpoint()
    optimizer.state.clear()  # saving the model needs the memory
    if not args.no_save:
        save(model, tokenizer, args, before, after)
        say(f"wrote {args.out}")
    say(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except checkpoint.CheckpointError as error:  # all ranks raise it together
        stop(str(error))
