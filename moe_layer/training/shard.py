"""Sharding the experts of a model that was built as for one process."""

import re
from itertools import chain

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import checks
from ..comm.transport import GroupTransport
from ..sharding.discovery import PACK, ExpertsAccessor, experts_in
from ..torch_support import child, is_dtensor, parameter_slots
from ..transforms.freezing import editing
from .fsdp import average_over_grid


def shard_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes every `MoEExperts` of the model expert-parallel over a one-dimensional `mesh`.

    The model was built without a group, possibly on the meta device. Its experts' parameters are
    replaced by DTensors of shape [E, ...], sharded along the first axis: each rank keeps its own
    rows, and nothing is sent. All ranks call this together, before they build an optimizer.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f'mesh must be one-dimensional and hold this rank, as mesh["ep"] does; got {mesh}'
        )
    routed = {name: accessor for name, accessor in experts_in(model) if accessor.stacked}
    if not routed:
        raise ValueError("shard_experts found no experts: it needs a MoELayer or MoEExperts")
    for name, accessor in routed.items():
        _check(name, accessor, mesh)

    sharded: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for accessor in routed.values():
        _join(accessor.transport, mesh)
        with editing(accessor):
            for module in accessor.module.modules():
                _shard_tensors(module, mesh, sharded)
        accessor.module.start_guarding(average_over_grid)


def _check(name: str, accessor: ExpertsAccessor, mesh: DeviceMesh) -> None:
    if accessor.library != "moe_layer":
        raise ValueError(
            f"shard_experts takes a MoELayer or MoEExperts, but {name} is {accessor.library}'s; "
            "use that library's own setting for expert parallelism"
        )
    module = accessor.module
    if accessor.is_sharded or any(map(is_dtensor, module.parameters())):
        raise ValueError(
            f"{name} is sharded already; build it with group=None, and call shard_experts once, "
            "before fully_shard"
        )
    if (pack := child(module, PACK)) is not None and pack.released_parameters:
        raise ValueError(f"{name} has released its weights; call shard_experts before freeze")
    experts = module.config.num_experts
    checks.divisible(experts, mesh.size())
    for key, tensor in chain(module.named_parameters(name), module.named_buffers(name)):
        if tensor.shape[:1] != (experts,):
            raise ValueError(
                f"{key} has shape {list(tensor.shape)}, but every tensor of sharded experts needs "
                f"a first axis of {experts} experts; keep it on another module"
            )


def _join(transport: GroupTransport, mesh: DeviceMesh) -> None:
    """Turns a lone transport into that of the mesh's group. In place, since the layer and the
    router have it too, and the model that we were given may be only the experts."""
    if numbered := re.fullmatch(r"(MoELayer|MoEExperts) \d+", transport.name):
        joined = GroupTransport.for_layer(mesh.get_group(), numbered[1])
    else:
        joined = GroupTransport.for_layer(mesh.get_group(), "MoELayer", transport.name)
    transport.__dict__ = vars(joined)


def _shard_tensors(module: nn.Module, mesh: DeviceMesh, sharded: dict[Tensor, Tensor]) -> None:
    from torch.distributed.tensor import DTensor, Shard

    def shard_of(tensor: Tensor) -> Tensor:
        if tensor not in sharded:
            rows = tensor.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
            stack: Tensor = DTensor.from_local(rows, mesh, [Shard(0)])
            if isinstance(tensor, nn.Parameter):
                stack = nn.Parameter(stack, tensor.requires_grad)
            sharded[tensor] = stack
        return sharded[tensor]

    for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        parameter_slots(module)[name] = shard_of(parameter)
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        setattr(module, name, shard_of(buffer))
