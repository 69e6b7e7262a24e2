"""Training a model with native `MoELayer`s under transformers' Trainer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers.trainer_callback import TrainerCallback

from ... import training
from ...sharding import trainer_guard
from ...sharding.trainer_guard import plain_shards, sharded_modules, trains_plain_shards
from . import trainer_checkpoints


class MoELayerCallback(TrainerCallback):  # type: ignore[misc]
    """Makes Trainer's steps those of one process that took all ranks' micro-batches.

    It averages the balance losses over a step's micro-batches, gives them fp16's loss scale, and
    moves the balancing biases. For sharded experts it also prepares DDP, clips by the norm over all
    experts, and saves and loads all of them. Give it to Trainer's constructor, on all ranks.
    """

    def on_init_end(self, *_: object, **__: object) -> None:
        _take_over(_running_trainer())

    def on_train_begin(self, args: Any, *_: object, **__: object) -> None:
        trainer = _running_trainer()
        _take_over(trainer)  # `add_callback` comes after `on_init_end`
        _replace(trainer, trainer.accelerator, "clip_grad_norm_", _clip_grad_norm)
        routers = trainer_guard.routers(trainer.model)
        if routers and args.n_gpu > 1:
            raise ValueError(
                f"Trainer would copy the routers to {args.n_gpu} devices with DataParallel, which "
                "loses their counts; start a process for each device, with torchrun"
            )
        has_loss = any(map(trainer_guard.has_balance_loss, routers))
        if has_loss and trainer.is_deepspeed_enabled and args.fp16:
            raise ValueError(
                "DeepSpeed's fp16 loss scale cannot reach the balance losses; use bf16"
            )
        trainer_guard.refuse_unaveraged(trainer)
        self._replica_group = _replica_group(trainer) if routers else None

    def on_step_begin(self, *_: object, **__: object) -> None:
        trainer = _running_trainer()
        scaler = trainer.accelerator.scaler
        scale = 1 if scaler is None else scaler.get_scale()
        # An epoch's last step may have fewer micro-batches than the others.
        training.set_loss_scale(trainer.model, scale / trainer.current_gradient_accumulation_steps)

    def on_optimizer_step(self, *_: object, model: nn.Module, **__: object) -> None:
        if any(router.config.bias_update_rate for router in trainer_guard.routers(model)):
            training.update_balancing_bias(model, replica_group=self._replica_group)

    def on_train_end(self, *_: object, model: nn.Module, **__: object) -> None:
        training.set_loss_scale(model, 1)


def _running_trainer() -> Any:
    """No event is given the Trainer, and only it knows the size of a step."""
    call = trainer_guard.trainer_call("__init__", "train")
    if call is None:
        raise RuntimeError("MoELayerCallback works only inside transformers' Trainer")
    return call["self"]


def _take_over(trainer: Any) -> None:
    """Trainer has no events for wrapping, saving and loading, so this one's methods are wrapped."""
    _replace(trainer, trainer, "_wrap_model", _wrap_model)
    for name, replacement in trainer_checkpoints.REPLACEMENTS.items():
        _replace(trainer, trainer, name, replacement)


def _replace(trainer: Any, owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the Trainer and the original method before its own arguments."""
    method = getattr(owner, name)
    if getattr(method, "func", None) is not replacement:
        setattr(owner, name, partial(replacement, trainer, method))


def _wrap_model(trainer: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The last call before DDP takes the model, which `model_init` may only just have built."""
    gets_ddp = trainer.accelerator.distributed_type.value.startswith("MULTI_")
    is_unprepared = any(module.preparation is None for module in plain_shards(trainer.model))
    if gets_ddp and is_unprepared and options.get("training", True):
        training.prepare_for_ddp(trainer.model, replica_group=_replica_group(trainer))
    return original(*arguments, **options)


def _replica_group(trainer: Any) -> "dist.ProcessGroup | None":
    """The ranks that hold the same experts as this one. All ranks call this together."""
    sharded = sharded_modules(trainer.model)
    if not sharded:
        return dist.group.WORLD if trainer.args.world_size > 1 else None
    transport, preparation = sharded[0].transport, sharded[0].preparation
    if preparation and preparation.across_replicas:
        return preparation.across_replicas.group
    if transport.size == dist.get_world_size():
        return None
    places = [None] * dist.get_world_size()
    dist.all_gather_object(places, transport.rank)
    members = [[r for r, p in enumerate(places) if p == place] for place in range(transport.size)]
    return dist.new_subgroups_by_enumeration(members)[0]


def _clip_grad_norm(
    trainer: Any,
    original: Callable[..., Any],
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Any:
    if not trains_plain_shards(trainer.model):
        return original(parameters, max_norm, norm_type)
    if norm_type != 2:
        raise ValueError(f"sharded experts are clipped by the L2 norm, got norm_type={norm_type}")
    trainer.accelerator.unscale_gradients()
    return training.clip_grad_norm_(trainer.model, max_norm)
