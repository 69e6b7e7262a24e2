"""What a fine-tuning run keeps in order to resume. The weights that it does not train are not
stored, so the checkpoint of adapters is small."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moe_layer import checkpoint

# A resumed run takes all of these as its defaults, and may change only the second kind.
_FIXED = "model", "method", "layers", "lora_rank", "dtype", "context", "batch", "seed"
_FREE = "data", "metrics", "precision", "steps", "lr", "save_every", "adapters_only"


@dataclass
class Run:
    """What its checkpoint holds beside the trained parameters and the optimizer."""

    options: dict[str, Any]
    text_checksum: int
    losses: list[float] = field(default_factory=list)  # of each step so far


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """With paths that hold in any working folder."""
    options = {name: getattr(args, name) for name in (*_FIXED, *_FREE)}
    if Path(args.model).is_dir():
        options["model"] = Path(args.model)
    return {k: str(v.resolve()) if isinstance(v, Path) else v for k, v in options.items()}


def read(out: Path) -> Run:
    if not (out / "checkpoint").exists():
        raise ValueError(f"{out} has no checkpoint; only a run with --save-every can be resumed")
    try:
        return Run(**checkpoint.read_extra(out / "checkpoint"))
    except TypeError:
        raise ValueError(f"{out / 'checkpoint'} was not saved by this program") from None


def check_resumable(run: Run, args: argparse.Namespace, text_checksum: int) -> None:
    options = options_of(args)
    for name in _FIXED:
        if options[name] != (stored := run.options[name]):
            flag = f"--{name.replace('_', '-')}"
            had = f"no {flag}" if stored is None else f"{flag} {stored}"
            raise ValueError(f"the run in {args.out} has {had}")
    if text_checksum != run.text_checksum:
        raise ValueError(f"the run in {args.out} was trained on another text")
    if args.steps < len(run.losses):
        raise ValueError(f"--steps is {args.steps}, but the run is at step {len(run.losses)}")


def _holder(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    return nn.ParameterDict({name.replace(".", "/"): each for name, each in parameters.items()})


def save(
    out: Path, parameters: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer, run: Run
) -> None:
    """All ranks call this together, as they do `load`."""
    checkpoint.save(out / "checkpoint", _holder(parameters), optimizer, extra=vars(run))


def load(
    out: Path, parameters: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer
) -> None:
    checkpoint.load(out / "checkpoint", _holder(parameters), optimizer)
