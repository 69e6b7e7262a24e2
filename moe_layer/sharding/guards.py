"""Refusing a wrapper that would take different ranks' experts for copies of one another.

DDP and FSDP do their damage in their constructors, so the checks run inside those.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..comm.transport import GroupTransport
from .local_shard import is_dtensor


@dataclass
class Preparation:
    """What `prepare_for_ddp` or `prepare_for_fsdp` leaves on a module."""

    wrapper: Literal["ddp", "fsdp"]
    across_replicas: GroupTransport
    ddp: Callable[[], DistributedDataParallel | None] = lambda: None  # a weak reference


class ExpertParallelModule(nn.Module):
    """A module whose tensors all have a first axis that the ranks of `_transport` share out."""

    _transport: GroupTransport
    _preparation: Preparation | None = None

    def __setattr__(self, name: str, value: object) -> None:
        # FSDP1 marks its modules before it touches them. FSDP2 marks them afterwards, but this
        # override makes it go through `register_parameter`.
        if name == "_is_fsdp_managed_module" and list(self.parameters()):
            self._check_sharding("its weights", sharded=True)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None:
            self._check_sharding(name, sharded=is_dtensor(param))
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        # DDP looks for buffers to broadcast before every forward pass.
        if self._preparation and (ddp := self._preparation.ddp()):
            ddp.parameters_to_ignore.update(sharded_names(ddp.module))

    def _check_sharding(self, name: str, sharded: bool) -> None:
        for_fsdp = self._preparation is not None and self._preparation.wrapper == "fsdp"
        if sharded and not for_fsdp and self._transport.size > 1:
            raise ValueError(
                f"{self._transport.name}: each rank holds different experts, and sharding {name} "
                "would mix them up; call moe_layer.training.prepare_for_fsdp(model) first, and "
                "then fully_shard"
            )
        if for_fsdp and not sharded:
            raise ValueError(
                f"{self._transport.name}: FSDP would not reduce the gradient of {name}; give the "
                "experts all their parameters before prepare_for_fsdp"
            )


def sharded_modules(model: nn.Module) -> dict[str, ExpertParallelModule]:
    """By name, under each name that they have. A group of one rank shares nothing out."""
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ExpertParallelModule) and module._transport.size > 1
    }


def sharded_names(model: nn.Module) -> dict[str, ExpertParallelModule]:
    """The names of shared-out parameters and buffers, with their modules."""
    return {
        name: module
        for prefix, module in sharded_modules(model).items()
        for name, _ in chain(module.named_parameters(prefix), module.named_buffers(prefix))
    }


def ranks_of(group: "dist.ProcessGroup | None") -> list[int]:
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


@functools.cache
def watch_ddp() -> None:
    """From now on, every DistributedDataParallel is checked as it takes its module."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        _check_ddp(parent, child)


def _check_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    ranks = set(ranks_of(ddp.process_group))
    for name, module in sharded_names(model).items():
        transport, preparation = module._transport, module._preparation
        others = set(ranks_of(transport.group))
        if preparation is None and len(ranks & others) == 1:
            continue  # DDP joins true replicas only
        if preparation is None or name not in ddp.parameters_to_ignore:
            raise ValueError(
                f"{transport.name}: each rank holds different experts, and DistributedDataParallel "
                f"would overwrite {name} with its first rank's; call "
                "moe_layer.training.prepare_for_ddp on the finished model that you wrap"
            )
        replicas = set(ranks_of(preparation.across_replicas.group))
        if len(ranks) != len(others) * len(replicas) or not ranks >= others | replicas:
            raise ValueError(
                f"{transport.name}: DistributedDataParallel averages over {len(ranks)} ranks, but "
                f"the experts were prepared for a group of {len(others)} with {len(replicas)} "
                "replica(s); give prepare_for_ddp the replica_group, and DDP all of those ranks"
            )
        preparation.ddp = weakref.ref(ddp)
