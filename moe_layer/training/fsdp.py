"""Sharded experts under FSDP2: DTensors of all the experts, sharded again among replicas."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..comm.transport import GroupTransport
from ..sharding.guards import Preparation
from ..torch_support import local
from .grid import Grid, grid_of
from .overflow import non_finite_flags

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

_OPTIONS = "mp_policy", "offload_policy", "reshard_after_forward"


def prepare_for_fsdp(
    model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None, **options: Any
) -> None:
    """Applies `fully_shard` to the sharded experts, among their replicas. Shard the rest of the
    model afterwards, over all ranks of the grid.

    Backward then leaves the gradients of one process that averaged all ranks' losses. `options` are
    `fully_shard`'s `mp_policy`, `offload_policy` and `reshard_after_forward`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor, Shard

    grid = grid_of(model, replica_group, "prepare_for_fsdp")
    _check(grid, options)
    if not grid.experts:
        return
    mesh, replicas = _mesh(grid), grid.across_replicas.size
    if model not in grid.experts:
        # The module around the experts has cast their input already, and routing weights stay wide.
        options["mp_policy"] = dataclasses.replace(
            options.get("mp_policy", MixedPrecisionPolicy()),
            cast_forward_inputs=False,
            output_dtype=None,
        )

    def placement(parameter: Tensor) -> Shard:
        """An axis that divides evenly, since there may be fewer local experts than replicas."""
        sizes = enumerate(local(parameter).shape)
        return Shard(next((axis for axis, size in sizes if size % replicas == 0), 0))

    for module in grid.experts:
        module.preparation = Preparation("fsdp")
        for name, own in list(module.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            stack = DTensor.from_local(local(own.detach()), mesh["expert"], [Shard(0)])
            setattr(module.get_submodule(owner), attribute, nn.Parameter(stack, own.requires_grad))
        fully_shard(module, mesh=mesh["replica"], shard_placement_fn=placement, **options)
        average_over_grid(module, mesh["replica"])


def average_over_grid(module: Any, replica_mesh: DeviceMesh) -> None:
    """For experts that `fully_shard` has taken. FSDP averages over their replicas, but each
    replica's gradient already sums the losses of a whole expert group."""
    experts, replicas = module.transport, replica_mesh.size()
    across_replicas = [GroupTransport(g, experts.name) for g in replica_mesh.get_all_groups()]
    check = _OverflowCheck(module, [experts, *across_replicas])
    module.set_gradient_divide_factor = functools.partial(
        divide_sum_by, module, replicas, then=check
    )
    module.set_gradient_divide_factor(experts.size * replicas)


class _OverflowCheck:
    """After a pass in fp16, makes a module's reduced gradients NaN on all ranks if any overflowed.

    A gradient scaler does share its verdict among DTensors, but only along the sharded axes of the
    first one's mesh. Under hybrid sharding that leaves out ranks with other experts. Other dtypes
    need no scaler, and are spared the wait for the other ranks.
    """

    def __init__(self, module: nn.Module, transports: Sequence[GroupTransport]) -> None:
        self._transports, self._ran_in_fp16 = transports, False
        module.register_forward_hook(self._note_dtype)

    def _note_dtype(self, module: nn.Module, arguments: object, output: Tensor) -> None:
        self._ran_in_fp16 = output.dtype == torch.float16

    def __call__(self, gradients: Tensor) -> None:
        if self._ran_in_fp16:
            gradients += non_finite_flags([gradients], self._transports)


def divide_sum_by(
    module: "FSDPModule", replicas: int, factor: float, then: Callable[[Tensor], None] | None = None
) -> None:
    """Takes the place of FSDP's own setting, which needs a reduction that only NCCL has, and is
    applied twice to fp16 and fp64 gradients when there is one replica."""

    def rescale(mean_over_replicas: Tensor) -> None:
        mean_over_replicas.div_(factor / replicas)
        if then is not None:
            then(mean_over_replicas)

    module.set_all_reduce_hook(rescale)


def _check(grid: Grid, options: dict[str, Any]) -> None:
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"prepare_for_fsdp takes the options {', '.join(_OPTIONS)}; got {name}")
    if not isinstance(reshard := options.get("reshard_after_forward"), bool | None):
        raise TypeError(f"reshard_after_forward must be True, False or None, got {reshard!r}")
    if any(module.preparation for module in grid.experts):
        raise ValueError("prepare_for_fsdp got a model that is already prepared for DDP or FSDP")
    size = grid.across_experts.size
    if grid.experts and grid.across_replicas.group is None and size < dist.get_world_size():
        raise ValueError(
            f"prepare_for_fsdp needs a replica_group, since the expert group has only {size} of "
            f"the {dist.get_world_size()} ranks"
        )


def _mesh(grid: Grid) -> DeviceMesh:
    """[replicas, ranks of an expert group], over the groups that exist."""
    ranks, (experts, replicas) = grid.ranks(), grid.transports
    groups: list[Any] = [
        replicas.group or dist.new_group([dist.get_rank()], use_local_synchronization=True),
        experts.group,
    ]
    return DeviceMesh.from_group(
        groups, _device_type(grid), ranks, mesh_dim_names=("replica", "expert")
    )


def _device_type(grid: Grid) -> str:
    """Where the experts will compute. For now they may be on the CPU, or on the meta device."""
    held = {tensor.device.type for tensor in grid.expert_tensors()} - {"cpu", "meta"}
    libraries = grid.across_experts._libraries()
    served = [kind for kind, library in libraries.items() if kind != "cpu" and library != "gloo"]
    return next(iter([*held, *served]), "cpu")
