"""Keeping other tools from taking different ranks' experts for copies of one another.

DDP, FSDP, DeepSpeed and ZeroRedundancyOptimizer do their damage as they are built, or have no hook
later, so the checks run inside their constructors. State dicts get labels, which `labels` defines.
Nothing is installed in torch until a process shards experts. transformers' Trainer can also go
wrong on one process, and `trainer_guard` has those checks.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..comm.transport import GroupTransport, publish_expert_group
from ..torch_support import FSDP_MARK, is_dtensor, running_fully_shard, zero_group
from . import labels, trainer_guard
from .discovery import find_experts, sharded_tensors

# Given experts that `fully_shard` has just taken, and its mesh, sets up their gradient reduction.
FsdpSetup = Callable[["ExpertParallelModule", DeviceMesh], None]

_CHECKS_LOADS = "_moe_layer_checks_loads"  # marks a module that has sharded experts below it
_live_modules: "weakref.WeakSet[ExpertParallelModule]" = weakref.WeakSet()  # the sharded ones
_watched_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@dataclass
class Preparation:
    """Says which wrapper may take a sharded module, and averages its gradients."""

    wrapper: Literal["ddp", "fsdp"]
    across_replicas: GroupTransport | None = None  # under DDP, where we average them
    ddp: Callable[[], DistributedDataParallel | None] = lambda: None  # a weak reference
    finish: Callable[[], None] | None = None  # to run once the module has FSDP's methods


class ExpertParallelModule(nn.Module):
    """A module whose tensors are all sharded along their first axis, over the ranks of `transport`.

    They are plain [L, ...] tensors, or DTensors of shape [E, ...] after `shard_experts` or
    `prepare_for_fsdp`. Each override here is a point at which some tool touches the module.
    """

    _transport: GroupTransport
    _fsdp_setup: FsdpSetup | None = None
    preparation: Preparation | None = None

    @property
    def transport(self) -> GroupTransport:
        return self._transport

    @property
    def is_distributed(self) -> bool:
        """Whether `shard_experts` has made the parameters DTensors."""
        return self._fsdp_setup is not None

    def start_guarding(self, fsdp_setup: FsdpSetup | None = None) -> None:
        """Called once `transport` is final. With `fsdp_setup`, the parameters are DTensors, and
        `fully_shard` may take the module without further preparation."""
        if fsdp_setup is not None:
            self._fsdp_setup = fsdp_setup
        if self._transport.size > 1:
            publish_expert_group(self._transport.group)
            _install_global_hooks()
            _live_modules.add(self)
            vars(self)[_CHECKS_LOADS] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _CHECKS_LOADS in state:
            _live_modules.add(self)

    # Wrappers

    def __setattr__(self, name: str, value: object) -> None:
        # FSDP1 marks its modules before it touches them. FSDP2 marks them afterwards, but this
        # override makes it go through `register_parameter`.
        if name == FSDP_MARK and self._has_unprepared_shards():
            raise self._unsafe_sharding("its weights")
        super().__setattr__(name, value)  # type: ignore[arg-type]
        # Changing the class is `fully_shard`'s last step.
        if name == "__class__" and self.preparation and (finish := self.preparation.finish):
            self.preparation.finish = None
            finish()

    def named_buffers(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Tensor]]:
        # `fully_shard` asks this of every module that it takes, before it changes any.
        if self._fsdp_setup and self._has_unprepared_shards() and (call := running_fully_shard()):
            module, mesh = call
            if module is not self or _overlap(mesh.mesh.flatten().tolist(), self._transport) > 1:
                raise self._unsafe_sharding("its weights")
            finish = functools.partial(self._fsdp_setup, self, mesh)
            self.preparation = Preparation("fsdp", finish=finish)
        return super().named_buffers(*arguments, **options)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None:
            self._check_placement(name, param)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        # DDP looks for buffers to broadcast before every forward pass.
        if self.preparation and (ddp := self.preparation.ddp()):
            ddp.parameters_to_ignore.update(name for name, _ in sharded_tensors(ddp.module))

    def train(self, mode: bool = True) -> Any:
        if mode:
            trainer_guard.watch_running_trainer()
        return super().train(mode)

    def set_deepspeed_parallelism(self, *_: object, **__: object) -> None:
        """`deepspeed.initialize` calls this on each module that has it, before its broadcast."""
        if self._transport.size > 1:
            raise ValueError(
                f"{self._transport.name}: each rank holds different experts, and DeepSpeed would "
                "overwrite them with its first rank's; build the layer with group=None for "
                "DeepSpeed, or train with moe_layer.training.prepare_for_fsdp or prepare_for_ddp"
            )

    def _is_prepared_for_fsdp(self) -> bool:
        return self.preparation is not None and self.preparation.wrapper == "fsdp"

    def _has_unprepared_shards(self) -> bool:
        is_sharded = self._transport.size > 1 or self.is_distributed
        return is_sharded and not self._is_prepared_for_fsdp() and bool(list(self.parameters()))

    def _check_placement(self, name: str, parameter: Tensor) -> None:
        if self._is_prepared_for_fsdp():
            if not is_dtensor(parameter):
                raise ValueError(
                    f"{self._transport.name}: FSDP would not reduce the gradient of {name}; give "
                    "the experts all their parameters before prepare_for_fsdp or fully_shard"
                )
        elif self.is_distributed:
            if not is_dtensor(parameter):
                raise ValueError(
                    f"{self._transport.name}: the experts are DTensors, and {name} is not; give "
                    "them all their parameters before shard_experts"
                )
            ranks = parameter.device_mesh.mesh.tolist()
            if ranks != ranks_of(self._transport.group) or not parameter.placements[0].is_shard(0):
                raise self._unsafe_sharding(name)
        elif is_dtensor(parameter) and self._transport.size > 1:
            raise self._unsafe_sharding(name)

    def _unsafe_sharding(self, what: str) -> ValueError:
        remedy = "call moe_layer.training.prepare_for_fsdp(model) first, and then fully_shard"
        if self.is_distributed:
            remedy = (
                "first call fully_shard on each MoEExperts alone, with a mesh of the ranks that "
                "hold the same experts, or call moe_layer.training.prepare_for_fsdp(model)"
            )
        return ValueError(
            f"{self._transport.name}: each rank holds different experts, and sharding {what} "
            f"would mix them up; {remedy}"
        )

    # State dicts

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """An override and no hook, so that it also sees what hooks add: released weights."""
        state = super().state_dict(*arguments, **options)
        if self._transport.size > 1:
            prefix = arguments[1] if len(arguments) > 1 else options.get("prefix", "")
            # This module's entries are the last so far.
            own = takewhile(lambda key: key.startswith(prefix), reversed(state))
            if keys := _plain_shards(state, own):
                is_frozen = not any(p.requires_grad for p in self.parameters())
                labels.refuse_full_state_dict(self._transport, is_frozen)
                trainer_guard.refuse_partial_save(self._transport.name, is_frozen)
            for key in keys:
                state[key] = labels.labelled(state[key], self._transport)
        return state

    def check_loadable(self, state: dict[str, Any], prefix: str) -> None:
        """Raises if loading `state` would give this rank another's experts."""
        if self._transport.size > 1:
            for key in _plain_shards(state, (key for key in state if key.startswith(prefix))):
                labels.refuse_full_state_dict(self._transport)
                labels.refuse_foreign(key, state[key], self._transport)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.check_loadable(state, prefix)
        # `state` is torch's own copy. With `assign`, a label would end up on a parameter.
        state.update({key: labels.unlabelled(value) for key, value in state.items()})
        super()._load_from_state_dict(state, prefix, *rest)


def _plain_shards(state: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [k for k in keys if labels.is_plain_shard(state[k]) and "_extra_state" not in str(k)]


def ranks_of(group: "dist.ProcessGroup | None") -> list[int]:
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


def _overlap(ranks: Iterable[int], transport: GroupTransport) -> int:
    """How many different shards these ranks hold for certain. Among true replicas it is 1."""
    return len(set(ranks) & set(ranks_of(transport.group)))


@functools.cache
def _install_global_hooks() -> None:
    register_module_module_registration_hook(_on_registration)

    # torch's only global optimizer hooks are around `step`, which comes too late for a load.
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_watch(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        _watch_optimizer(optimizer)

    Optimizer.add_param_group = add_and_watch  # type: ignore[method-assign, assignment]


# Modules that take sharded experts as a part of them


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or torch.compiler.is_compiling():
        return
    if isinstance(parent, DistributedDataParallel):
        _check_ddp(parent, module)
    # A load goes from the root down, so only a check there comes before anything has changed.
    if _CHECKS_LOADS in vars(module) and _CHECKS_LOADS not in vars(parent):
        vars(parent)[_CHECKS_LOADS] = True
        parent.register_load_state_dict_pre_hook(_check_load)


def _check_load(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for path, accessor in find_experts(model).items():
        if isinstance(accessor.module, ExpertParallelModule):
            accessor.module.check_loadable(state, f"{prefix}{path}.")


def _check_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    ranks = set(ranks_of(ddp.process_group))
    for name, module in sharded_tensors(model):
        transport, preparation = module.transport, module.preparation
        if preparation is None and _overlap(ranks, transport) == 1:
            continue  # DDP joins true replicas only
        if not (preparation and preparation.across_replicas and name in ddp.parameters_to_ignore):
            remedy = "call moe_layer.training.prepare_for_ddp on the finished model that you wrap"
            if trainer_guard.trainer_call("train"):
                remedy = trainer_guard.CALLBACK
            raise ValueError(
                f"{transport.name}: each rank holds different experts, and DistributedDataParallel "
                f"would overwrite {name} with its first rank's; {remedy}"
            )
        others = set(ranks_of(transport.group))
        replicas = set(ranks_of(preparation.across_replicas.group))
        if len(ranks) != len(others) * len(replicas) or not ranks >= others | replicas:
            raise ValueError(
                f"{transport.name}: DistributedDataParallel averages over {len(ranks)} ranks, but "
                f"the experts were prepared for a group of {len(others)} with {len(replicas)} "
                "replica(s); give prepare_for_ddp the replica_group, and DDP all of those ranks"
            )
        preparation.ddp = weakref.ref(ddp)


# Optimizers that hold sharded experts


def _sharded_parameters() -> dict[Tensor, GroupTransport]:
    return {p: module.transport for module in list(_live_modules) for p in module.parameters()}


def _watch_optimizer(optimizer: Optimizer) -> None:
    """Looks at the group of parameters that was added last."""
    sharded = _sharded_parameters()
    transports = [sharded[p] for p in optimizer.param_groups[-1]["params"] if p in sharded]
    if not transports:
        return
    if (group := zero_group(optimizer)) is not None:
        for transport in transports:
            if _overlap(ranks_of(group), transport) > 1:
                optimizer.param_groups.pop()
                raise ValueError(
                    f"{transport.name}: each rank holds different experts, and "
                    "ZeroRedundancyOptimizer would overwrite them with one rank's; give the "
                    "experts an optimizer of their own: a plain one, or one whose process_group "
                    "is the replica group"
                )
    elif optimizer not in _watched_optimizers:
        _watched_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_label_optimizer_state)
        optimizer.register_load_state_dict_pre_hook(_check_optimizer_state)


def _label_optimizer_state(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    return _map_shards(optimizer, packed, lambda _, value, over: labels.labelled(value, over))


def _check_optimizer_state(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    def checked(key: str, value: Tensor, transport: GroupTransport) -> Tensor:
        labels.refuse_foreign(f"the optimizer's {key}", value, transport)
        return labels.unlabelled(value)

    return _map_shards(optimizer, packed, checked)


def _map_shards(
    optimizer: Optimizer,
    packed: dict[str, Any],
    change: Callable[[str, Tensor, GroupTransport], Tensor],
) -> dict[str, Any]:
    """A copy of an optimizer's state dict, with the state of sharded parameters changed."""
    sharded, state = _sharded_parameters(), dict(packed["state"])
    # If the groups do not fit, torch says so after this hook.
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=False):
        for parameter, index in zip(group["params"], packed_group["params"], strict=False):
            if parameter in sharded and index in state and not is_dtensor(parameter):
                transport = sharded[parameter]
                entry = state[index] = dict(state[index])  # the optimizer's own must not change
                for key in _plain_shards(entry, entry):
                    labels.refuse_full_state_dict(transport)
                    entry[key] = change(key, entry[key], transport)
    return packed | {"state": state}
