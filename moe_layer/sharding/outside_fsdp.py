"""Experts' parameters that FSDP does not manage, under transformers' expert parallelism.

transformers applies FSDP while it loads a model, and FSDP neither takes a parameter later nor
keeps one in place for a pack. So adapters and frozen experts live outside it: as DTensors on the
experts' mesh, whose last axis is the expert group and whose other axes join replicas. Their
gradients are averaged here, in each backward pass.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..comm.transport import GroupTransport
from ..torch_support import FSDP_MARK, empty_fsdp_unit, fsdp_shards, is_dtensor
from .local_shard import local_shard, slices

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Our expert parallelism notes this on transformers' experts: how many ranks bring the same batch.
RANKS_PER_BATCH = "ranks_per_batch"
_AVERAGED = "_moe_layer_averaged"  # marks a module or a parameter that has its hook


def has_own_fsdp(module: nn.Module) -> bool:
    """Whether these are experts under our expert parallelism, and an FSDP unit of their own."""
    return RANKS_PER_BATCH in vars(module) and hasattr(module, "reshard")


def transports(mesh: "DeviceMesh") -> list[GroupTransport]:
    """One for each axis."""
    return [GroupTransport(group, "the experts' mesh") for group in mesh.get_all_groups()]


def own_experts(mesh: "DeviceMesh", experts: int) -> slice:
    """Those that this rank computes."""
    group = transports(mesh)[-1]
    return slice(experts // group.size * group.rank, experts // group.size * (group.rank + 1))


def on_mesh(mesh: "DeviceMesh", own: Tensor) -> Tensor:
    """A DTensor of all experts, from the values of those that this rank computes."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return DTensor.from_local(own, mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(0)])


def mean_over_batches(gradient: Tensor, over: Iterable[GroupTransport], batches: int) -> Tensor:
    """An expert's gradient on one rank is a sum over the batches of its whole expert group."""
    mean = (gradient / batches).contiguous()
    for transport in over:
        transport.sum_(mean, "gradient average")
    return mean


def average_gradients(module: nn.Module) -> None:
    """From now on, of each of the module's parameters that FSDP does not manage."""
    if _AVERAGED not in vars(module):
        vars(module)[_AVERAGED] = True
        module.register_forward_pre_hook(_hook_parameters)


def _hook_parameters(module: nn.Module, arguments: object) -> None:
    """Before each call, since a cast or a load may replace a parameter. FSDP has gathered its own
    by now, which leaves them on the expert group's axis alone."""
    for parameter in module.parameters():
        is_unmanaged = is_dtensor(parameter) and parameter.device_mesh.ndim > 1
        if is_unmanaged and parameter.requires_grad and _AVERAGED not in vars(parameter):
            vars(parameter)[_AVERAGED] = True
            parameter.register_hook(partial(_averaged, getattr(module, RANKS_PER_BATCH)))


def _averaged(ranks_per_batch: int, gradient: Any) -> Tensor:
    mesh = gradient.device_mesh
    batches = mesh.size() // ranks_per_batch
    return on_mesh(mesh, mean_over_batches(gradient.to_local(), transports(mesh)[:-1], batches))


@torch.no_grad()
def leave_fsdp(module: Any) -> None:
    """Takes all parameters of a module that `has_own_fsdp` away from it. Each replica then holds
    its experts whole. All ranks call this together."""
    if FSDP_MARK not in vars(module):
        return
    module.reshard()
    parameters = [getattr(owner, name) for owner, name in fsdp_shards(module)]
    empty_fsdp_unit(module)
    for parameter in parameters:
        mesh, shard = parameter.device_mesh, local_shard(parameter)
        rows = own_experts(mesh, len(parameter))
        own = shard.local.new_zeros(rows.stop - rows.start, *shard.shape[1:])
        if shard.local.numel():
            offsets = shard.offsets[0] - rows.start, *shard.offsets[1:]
            own[slices(offsets, shard.local.shape)] = shard.local
        for transport, placement in zip(transports(mesh)[:-1], parameter.placements, strict=False):
            if not (placement.is_replicate() or own.is_meta):
                transport.sum_(own, "gathering the experts")
        del shard
        # The object stays, since an optimizer may hold it.
        whole = nn.Parameter(on_mesh(mesh, own), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, whole)
    for each in module.modules():
        vars(each).pop(FSDP_MARK, None)
    average_gradients(module)
