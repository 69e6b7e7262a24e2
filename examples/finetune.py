"""Fine-tunes a pretrained transformers MoE model on a text, and saves it for plain transformers.

Start it alone, or with torchrun or mpiexec to shard the experts.
"""

import argparse
import math
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import corpus, divergence, output, pretrained_folder
from common.command_line import positive, positive_number, stop, stop_if_any_failed
from common.machine import bf16_slowdown
from common.stochastic_adam import StochasticAdam
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.utils.logging import disable_progress_bar

import moe_layer
import moe_layer.integrations.transformers
from moe_layer import comm, training

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
IMPLEMENTATIONS = {
    "int8": "moe_layer",
    "int8_full": "moe_layer_int8_full",
    "float": "moe_layer_float",
}
LEARNING_RATES = {"lora": 5e-4, "full": 2e-5}
VALIDATION_WINDOWS = 8
REMEDY = "no model was saved; try a lower --lr"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=GRANITE, help="a hub name or a folder (default: %(default)s)")
    add("--data", type=Path, metavar="FILE", help="plain text (default: Python's own manual)")
    add("--method", choices=["lora", "full"], default="lora", help="lora adapts only the experts")
    add("--layers", type=positive, metavar="N", help="train only the last N layers (default: all)")
    add("--lora-rank", type=positive, default=8, help="default: %(default)s")
    add("--precision", choices=list(IMPLEMENTATIONS), default="int8", help="of the experts")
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
    return parser.parse_args()


def tokenize(args: argparse.Namespace, tokenizer: Any) -> corpus.Corpus:
    try:
        text = corpus.read_text(args.data).decode()
    except UnicodeError as error:
        raise ValueError(f"cannot read {args.data}: {error}; save it as UTF-8") from error
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return corpus.split(torch.tensor(ids), args.context + 1, args.data, "tokens")


def load_model(args: argparse.Namespace, world: comm.World) -> Any:
    """All ranks hold the same batch and the same dense layers, and each a share of the experts."""
    is_slow = torch.tensor(float(world.device.type == "cpu" and bf16_slowdown() > 2))
    dist.all_reduce(is_slow := is_slow.to(world.device))
    sizes = {"tp_size": world.size, "tp_plan": {}, "ep_size": world.size}
    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=args.dtype or ("float32" if is_slow else "bfloat16"),
        experts_implementation=IMPLEMENTATIONS[args.precision],
        distributed_config=DistributedConfig(**sizes, ep_implementation="moe_layer"),
    )
    if not any(hasattr(module, "is_concatenated") for module in model.modules()):
        raise ValueError(f"{args.model} has no experts that transformers lets moe_layer run")
    return model.to(world.device) if world.size == 1 else model


def choose_parameters(model: Any, args: argparse.Namespace) -> list[nn.Parameter]:
    """Leaves only these trainable, and packs the experts that are not."""
    decoder = model.get_decoder()
    layers = getattr(decoder, "model", decoder).layers  # Llama-4 gives itself for its decoder
    trained = layers[-args.layers :] if args.layers else model
    model.requires_grad_(False)
    if args.method == "full":
        trained.requires_grad_()
    fixed = model if args.method == "lora" else layers[: -(args.layers or len(layers))]
    if args.precision != "float" and any(hasattr(m, "is_concatenated") for m in fixed.modules()):
        moe_layer.freeze(fixed)
    if args.method == "lora":
        moe_layer.add_lora(trained, args.lora_rank, alpha=2 * args.lora_rank)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def loss_of(model: Any, windows: Tensor) -> Tensor:
    windows = windows.to(model.device)
    targets = windows[:, 1:].contiguous()
    return model(windows[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss


@torch.no_grad()
def validate(model: Any, data: Tensor, args: argparse.Namespace) -> float:
    windows = corpus.spread_windows(data, VALIDATION_WINDOWS, args.context + 1)
    model.eval()
    return sum(float(loss_of(model, w)) * len(w) for w in windows.split(args.batch)) / len(windows)


def make_optimizer(parameters: list[nn.Parameter], rate: float, seed: int) -> torch.optim.Optimizer:
    if any(parameter.dtype == torch.bfloat16 for parameter in parameters):
        return StochasticAdam(parameters, rate, seed)
    # Sharded experts are DTensors, which cannot be updated in one call with plain tensors.
    kinds = dict.fromkeys(map(type, parameters))
    groups = [{"params": [p for p in parameters if type(p) is kind]} for kind in kinds]
    return torch.optim.AdamW(groups, rate, weight_decay=0, fused=True)


def train(
    model: Any, parameters: list[nn.Parameter], data: Tensor, args: argparse.Namespace
) -> Iterator[float]:
    """Yields each step's loss."""
    rate, warm_up = args.lr or LEARNING_RATES[args.method], math.ceil(args.steps / 10)
    optimizer = make_optimizer(parameters, rate, args.seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1, 2 * (1 - step / args.steps))
    )
    batches = torch.Generator().manual_seed(args.seed)
    model.train()
    for step in range(1, args.steps + 1):
        loss = loss_of(model, corpus.random_windows(data, args.batch, args.context + 1, batches))
        loss.backward()
        norm = training.clip_grad_norm_(model, 1.0).item()
        divergence.stop_unless_finite(
            f"at step {step}", REMEDY, loss=loss.item(), gradient_norm=norm
        )
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()


def save(model: Any, tokenizer: Any, out: Path, before: float, after: float) -> None:
    """A model whose validation loss has risen replaces no other. The first rank decides."""
    moe_layer.thaw(model)
    moe_layer.merge_lora(model)
    verdict = [divergence.has_risen(before, after) and pretrained_folder.holds_model(out)]
    dist.broadcast_object_list(verdict)
    folder = out / "diverged" if verdict[0] else out
    pretrained_folder.save(folder, model, tokenizer)
    if verdict[0]:
        stop(
            f"the validation loss rose from {before:.4f} to {after:.4f}, so the model in {out} "
            f"stays, and this one is in {folder}; try a lower --lr or fewer --steps"
        )


def main() -> None:
    args, fault = parse_arguments(), None
    disable_progress_bar()
    try:
        world = comm.init()
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        text = tokenize(args, tokenizer)
        if not args.no_save and args.out.resolve() == Path(args.model).resolve():
            raise ValueError(f"--out must not be the folder of --model, {args.out}")
    except (ImportError, OSError, ValueError) as error:
        fault = " ".join(str(error).split())
    stop_if_any_failed(fault)
    if not args.no_save:
        output.write(args.out, pretrained_folder.check_writable)
    if args.metrics:
        output.check_log(args.metrics)
    try:
        model = load_model(args, world)
        torch.manual_seed(args.seed)
        parameters = choose_parameters(model, args)
    except (OSError, ValueError) as error:
        fault = " ".join(str(error).split())
    stop_if_any_failed(fault)
    if not args.no_save:
        output.write(args.out, lambda folder: pretrained_folder.check_room(folder, model))
    if args.metrics:
        output.log(args.metrics, [], afresh=True)

    def say(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    say(
        f"{len(text.training):,} tokens; {world.size} rank(s); {model.dtype} with {args.precision} "
        f"experts; training {sum(parameter.numel() for parameter in parameters):,} parameters"
    )
    before = validate(model, text.validation, args)
    say(f"validation loss before: {before:.4f}")
    steps = train(model, parameters, text.training, args)
    bar = tqdm(steps, total=args.steps, unit="step", disable=world.rank > 0)
    for step, loss in enumerate(bar, 1):
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if args.metrics:
            output.log(args.metrics, [{"step": step, "loss": loss}])
    after = validate(model, text.validation, args)
    divergence.stop_unless_finite("in its last step", REMEDY, validation_loss=after)
    say(f"validation loss: {after:.4f} nats per token")

    if not args.no_save:
        save(model, tokenizer, args.out, before, after)
        say(f"wrote {args.out}")
    say(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
