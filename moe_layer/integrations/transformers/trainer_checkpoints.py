"""Trainer's checkpoints of sharded experts, which load on any number of ranks.

The model's file holds all experts, as one process would write it. The optimizer's state is never
gathered: it goes into a `moe_layer.checkpoint` in a subfolder. Each function in `REPLACEMENTS`
stands in for a method of Trainer, and gets the Trainer and that method first.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ... import checkpoint
from ...sharding import labels
from ...sharding.discovery import find_experts
from ...sharding.trainer_guard import (
    OPTIMIZER_FILE,
    OPTIMIZER_FOLDER,
    plain_shards,
    trains_plain_shards,
)

_Method = Callable[..., Any]


def _save_model(
    trainer: Any,
    original: _Method,
    output_dir: str | None = None,
    state_dict: dict[str, Any] | None = None,
) -> None:
    if sharded := plain_shards(trainer.model):
        transport = sharded[0].transport
        state_dict = dict(trainer.model.state_dict() if state_dict is None else state_dict)
        for key, value in state_dict.items():
            if isinstance(value, labels.LabelledShard):
                own = labels.unlabelled(value).contiguous()
                whole = own.new_empty(transport.size * len(own), *own.shape[1:])
                dist.all_gather(list(whole.chunk(transport.size)), own, transport.group)
                state_dict[key] = whole.cpu() if trainer.args.should_save else None
    original(output_dir, state_dict=state_dict)


def _load_model(trainer: Any, original: _Method, *arguments: Any, **options: Any) -> None:
    with trainer.model.register_load_state_dict_pre_hook(_keep_own_experts):
        original(*arguments, **options)


def _keep_own_experts(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    sharded = plain_shards(model)
    for path, accessor in find_experts(model).items():
        if accessor.module not in sharded:
            continue
        transport, experts = accessor.transport, accessor.module.config.num_experts
        for key, value in state.items():
            if key.startswith(f"{prefix}{path}.") and labels.is_plain_shard(value):
                if len(value) != experts:
                    raise checkpoint.CheckpointError(
                        f"{key} holds {len(value)} experts, not {experts}. Without "
                        "MoELayerCallback, Trainer saves only its first rank's"
                    )
                state[key] = value.chunk(transport.size)[transport.rank]


def _save_optimizer(trainer: Any, original: _Method, output_dir: str) -> None:
    folder = Path(output_dir, OPTIMIZER_FOLDER)
    if trains_plain_shards(trainer.model):
        schedule = trainer.lr_scheduler.state_dict()
        checkpoint.save(folder, trainer.model, trainer.optimizer, extra=schedule)
        if trainer.args.should_save:
            Path(output_dir, OPTIMIZER_FILE).unlink(missing_ok=True)  # an earlier run's
    else:
        original(output_dir)


def _load_optimizer(trainer: Any, original: _Method, folder: str) -> None:
    if Path(folder, OPTIMIZER_FILE).exists():
        if trains_plain_shards(trainer.model):
            raise checkpoint.CheckpointError(
                f"the optimizer's state in {folder} is not sharded, and the experts are; resume "
                f"with group=None, or remove {OPTIMIZER_FILE} to go on with a new optimizer"
            )
    elif (ours := Path(folder, OPTIMIZER_FOLDER)).is_dir():
        trainer.lr_scheduler.load_state_dict(
            checkpoint.load(ours, trainer.model, trainer.optimizer)
        )
        return
    original(folder)


REPLACEMENTS: dict[str, _Method] = {
    "_save": _save_model,
    "_load_from_checkpoint": _load_model,
    "_load_best_model": _load_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_optimizer_and_scheduler": _load_optimizer,
}
