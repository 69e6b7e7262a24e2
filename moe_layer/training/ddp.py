"""Sharded experts under DistributedDataParallel, which is told to leave them alone.

An expert's raw gradient sums the losses of its group. Each backward pass's share is divided by the
group's size before it is accumulated. The accumulated gradient is then averaged over the replicas,
which can be repeated without harm.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..sharding.discovery import sharded_tensors
from ..sharding.guards import ExpertParallelModule, Preparation
from ..torch_support import after_backward, hide_from_ddp
from .grid import grid_of
from .overflow import share_overflow
from .sync import EXPERT_PHASE, average_gradients, copy_from_first_

_hooked = WeakIdKeyDictionary()  # parameters
_unaveraged = WeakIdKeyDictionary()  # modules
_unchecked: dict[ExpertParallelModule, None] = {}  # for overflow, in the order of backward


def prepare_for_ddp(model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None) -> None:
    """Lets DistributedDataParallel wrap `model` over all ranks of the grid.

    Backward then leaves the gradients of one process that averaged all ranks' losses. As DDP does
    for the rest, this copies the experts from their first replica to the others.
    """
    grid = grid_of(model, replica_group, "prepare_for_ddp")
    if any(m.preparation and m.preparation.wrapper != "ddp" for m in grid.experts):
        raise ValueError("prepare_for_ddp got a model that is already prepared for FSDP")
    if grid.experts:
        grid.ranks()  # before anything is copied between supposed replicas
    for module in grid.experts:
        if module.preparation is None:
            module.register_forward_pre_hook(torch.compiler.disable(_hook_parameters))
            module.register_forward_hook(torch.compiler.disable(_hook_output))
        module.preparation = Preparation("ddp", grid.across_replicas)
    for tensor in grid.expert_tensors():
        copy_from_first_(tensor, [grid.across_replicas])
    hide_from_ddp(model, (name for name, _ in sharded_tensors(model)))


def _hook_parameters(module: ExpertParallelModule, arguments: object) -> None:
    """Runs before every forward pass, since parameters may be replaced, copied or unfrozen."""

    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        # Replicas might produce a module's gradients in different orders, so all are awaited.
        _unaveraged[module] = True
        after_backward(lambda: _average_over_replicas(module))
        return None if gradient is None else gradient / module.transport.size

    for parameter in module.parameters():
        if parameter.requires_grad and parameter not in _hooked:
            _hooked[parameter] = True
            parameter.register_hook(on_gradient)


@torch.no_grad()
def _average_over_replicas(module: ExpertParallelModule) -> None:
    assert module.preparation is not None
    replicas = module.preparation.across_replicas
    assert replicas is not None
    if _unaveraged.pop(module, False) and replicas.size > 1 and _is_syncing(module):
        average_gradients([*module.parameters()], [replicas], replicas.size, EXPERT_PHASE)


def _hook_output(module: ExpertParallelModule, arguments: object, output: Tensor) -> None:
    """On the output, since a rank whose own experts are frozen must take part too."""

    def on_gradient(gradient: Tensor) -> None:
        _unchecked[module] = None
        after_backward(_share_overflow)

    if output.requires_grad:
        output.register_hook(on_gradient)


def _share_overflow() -> None:
    """Before or after the average over the replicas: either way it reaches the whole grid."""
    modules = list(filter(_is_syncing, _unchecked))
    _unchecked.clear()
    share_overflow(modules)


def _is_syncing(module: ExpertParallelModule) -> bool:
    assert module.preparation is not None
    ddp = module.preparation.ddp()
    # Both flags are off when this pass and the last forward pass are inside `no_sync`.
    return ddp is None or ddp.require_backward_grad_sync or ddp.require_forward_param_sync
