"""Stopping transformers' Trainer where it would train a `MoELayer` wrongly.

Trainer calls `train()` on the model before each micro-batch. That is how the experts find it, with
no import of transformers and no work in `forward`. A program may do the callback's work by hand, so
the checks look at what has been done, and not at who did it.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..torch_support import is_dtensor
from .discovery import experts_in

CALLBACK = (
    "give Trainer's constructor callbacks=[MoELayerCallback()], from "
    "moe_layer.integrations.transformers"
)
# A checkpoint holds the optimizer's state in Trainer's file or, if it is sharded, in our folder.
OPTIMIZER_FILE, OPTIMIZER_FOLDER = "optimizer.pt", "moe_layer"
_TRAINER_MODULE = "transformers.trainer"


def trainer_call(*methods: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running call to one of these methods of Trainer."""
    if _TRAINER_MODULE not in sys.modules or torch.compiler.is_compiling():
        return None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in methods and frame.f_globals.get("__name__") == _TRAINER_MODULE:
            return frame.f_locals
    return None


def sharded_modules(model: nn.Module) -> list[Any]:
    """Each `MoEExperts` that is one rank's part of several."""
    found = (accessor for _, accessor in experts_in(model) if accessor.library == "moe_layer")
    return [accessor.module for accessor in found if accessor.transport.size > 1]


def plain_shards(model: nn.Module) -> list[Any]:
    """Those that Trainer takes for whole, since they are no DTensors."""
    return [m for m in sharded_modules(model) if not any(map(is_dtensor, m.parameters()))]


def trains_plain_shards(model: nn.Module) -> bool:
    return any(p.requires_grad for module in plain_shards(model) for p in module.parameters())


def routers(model: nn.Module) -> list[Any]:
    """Known by their attributes, since their class lies above this part of the package."""
    return [m for m in model.modules() if hasattr(type(m), "counters") and hasattr(m, "z_loss")]


def has_balance_loss(router: Any) -> bool:
    return bool(router.config.balance_loss_coeff or router.config.z_loss_coeff)


def refuse_unaveraged(trainer: Any) -> None:
    """Raises if Trainer has put sharded experts under no wrapper that averages their gradients."""
    for module in sharded_modules(trainer.model):
        if module.preparation is None and any(p.requires_grad for p in module.parameters()):
            raise ValueError(
                f"{module.transport.name} is sharded over {module.transport.size} ranks, and "
                f"Trainer, which counts {trainer.args.world_size} process(es), would not average "
                f"its gradients. Build it with a group, not with shard_experts; {CALLBACK}; and "
                "start with torchrun, on CPUs with use_cpu=True"
            )


def refuse_partial_save(name: str, is_frozen: bool) -> None:
    """For a state dict with plain shards, of which Trainer would write only the first rank's."""
    call = trainer_call("_save")
    if call and not (is_frozen and _saves_only_adapters(call["self"].model)):
        raise ValueError(
            f"{name}: each rank holds different experts, and Trainer would save only its first "
            f"rank's; {CALLBACK}, or use moe_layer.checkpoint.save"
        )


def _saves_only_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def watch_running_trainer() -> None:
    """Only from inside its loop: before that, the model may not be prepared yet."""
    if call := trainer_call("training_step", "_run_epoch"):
        trainer = call["self"]
        is_watched = any(isinstance(each, _Watcher) for each in trainer.callback_handler.callbacks)
        if not is_watched and trainer_call("train"):
            watcher = _Watcher()
            watcher.on_train_begin()
            trainer.add_callback(watcher)


def _stop(fault: str, alternative: str) -> ValueError:
    return ValueError(f"Trainer {fault}; {CALLBACK}, or {alternative}")


def _is_stock(owner: object, *methods: str) -> bool:
    """Whether neither a subclass nor the callback has replaced any of these."""
    homes = (getattr(getattr(owner, name, None), "__module__", "") for name in methods)
    return all(home in (_TRAINER_MODULE, "accelerate.accelerator") for home in homes)


class _Watcher:
    """A callback that changes nothing. It comes last, and so sees what the others have done."""

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    @property
    def _call(self) -> Mapping[str, Any]:
        call = trainer_call("train")
        assert call is not None
        return call

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer, resumed = self._call["self"], self._call.get("resume_from_checkpoint")
        model, args = trainer.model, trainer.args
        self._routers = routers(model)
        self._awaits_bias_update = self._has_seen_bias_update = False
        refuse_unaveraged(trainer)
        is_trained = trains_plain_shards(model)
        if (
            is_trained
            and args.max_grad_norm > 0
            and _is_stock(trainer, "_clip_grad_norm")
            and _is_stock(trainer.accelerator, "clip_grad_norm_")
        ):
            raise _stop(
                "would clip each rank's gradients by the norm of its own experts alone",
                "set max_grad_norm=0",
            )
        if (
            (is_trained or (plain_shards(model) and not _saves_only_adapters(model)))
            and args.save_strategy != "no"
            and _is_stock(trainer, "save_model", "_save")
        ):
            raise _stop("would save only its first rank's experts", 'set save_strategy="no"')
        if (
            resumed
            and Path(resumed, OPTIMIZER_FOLDER).is_dir()
            and not Path(resumed, OPTIMIZER_FILE).exists()
            and _is_stock(trainer, "_load_optimizer_and_scheduler")
        ):
            raise _stop(f"cannot read the optimizer's state in {resumed}", "start a new run")

    def on_pre_optimizer_step(self, args: Any, *_: object, **__: object) -> None:
        trainer = self._call["self"]
        scaler, batches = trainer.accelerator.scaler, trainer.current_gradient_accumulation_steps
        scale = (1 if scaler is None else scaler.get_scale()) / (batches * max(args.n_gpu, 1))
        if scale == 1 and not (trainer.is_deepspeed_enabled and args.fp16):
            return
        injecting = [each for each in self._routers if each.training and has_balance_loss(each)]
        if injecting and injecting[0].counters.loss_scale == 1:
            raise _stop(
                "scales the loss for gradient accumulation or fp16, and would leave the routers' "
                "balance losses unscaled",
                "call moe_layer.training.set_loss_scale before each backward pass",
            )

    def on_step_end(self, *_: object, **__: object) -> None:
        self._awaits_bias_update = not self._has_seen_bias_update

    def on_step_begin(self, *_: object, **__: object) -> None:
        """The last moment for an update that belongs to the step before."""
        moving = [router for router in self._routers if router.config.bias_update_rate]
        if self._awaits_bias_update and moving:
            if any(router.counters.demand.any() for router in moving):
                raise _stop(
                    "does not move the routers' biases by their bias_update_rate",
                    "call moe_layer.training.update_balancing_bias after each step",
                )
            self._awaits_bias_update, self._has_seen_bias_update = False, True

    on_train_end = on_step_begin
