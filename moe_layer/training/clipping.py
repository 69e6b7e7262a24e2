"""The norm of gradients that lie spread over ranks."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import checks
from ..comm.transport import GroupTransport
from ..torch_support import is_dtensor, local, norms, scale_all_
from .grid import experts_of

_Groups = tuple["dist.ProcessGroup | None", ...]


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, *, pipeline_group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """Scales synchronised gradients so that their L2 norm, over all experts, is at most `max_norm`.

    Parameters may be replicated, sharded experts, or DTensors on any meshes. Returns the norm
    before clipping, which is the same on all ranks. Given a `pipeline_group`, which joins one rank
    of each stage, the norm is over all stages.
    """
    if max_norm != torch.inf:
        checks.number("max_norm", max_norm)
    experts = experts_of(model, "clip_grad_norm_")
    expert_groups = {p: module.transport.group for module in experts for p in module.parameters()}
    parameters = list(model.parameters())
    stages = GroupTransport(pipeline_group, "clip_grad_norm_").following(*parameters[:1])
    if not parameters:
        return _over_stages(torch.zeros(()), stages).sqrt()
    wide = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
    # Parameters that FSDP offloads lie on the CPU, where their groups may be unable to reduce.
    meshes = (p.device_mesh for p in parameters if is_dtensor(p))
    device = next((mesh.device_type for mesh in meshes), parameters[0].device)

    # Parameters decide which sums there are, since a gradient may be None on some ranks only.
    gradients: dict[_Groups, list[Tensor]] = {}
    for parameter in parameters:
        own = gradients.setdefault(_groups_that_split(parameter, expert_groups.get(parameter)), [])
        if parameter.grad is not None:
            own.append(_placed_like(parameter, parameter.grad).to_dense())
    squares = []
    for groups, own in gradients.items():
        square = torch.zeros((), dtype=wide, device=device)
        for alike in _by_kind(own):
            square += torch.stack(list(norms(alike, wide))).square().sum().to(device)
        for group in groups:
            GroupTransport(group, "clip_grad_norm_").sum_(square, "gradient norm")
        squares.append(square)

    norm = _over_stages(torch.stack(squares).sum(), stages).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for alike in _by_kind(local(p.grad) for p in parameters if p.grad is not None):
        scale_all_(alike, factor.to(alike[0].device))
    return norm


def _by_kind(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Lists that one fused kernel can take."""
    lists: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return lists.values()


def _over_stages(square: Tensor, stages: GroupTransport) -> Tensor:
    """Summed in one dtype, whatever each stage's parameters have."""
    if stages.size == 1:
        return square
    device = stages.header_device
    common = square.to(device, torch.float32 if device.type == "npu" else torch.float64)
    return stages.sum_(common, "gradient norm").to(square)


def _groups_that_split(parameter: Tensor, expert_group: "dist.ProcessGroup | None") -> _Groups:
    if not is_dtensor(parameter):
        return (expert_group,)
    placements = enumerate(parameter.placements)
    return tuple(parameter.device_mesh.get_group(i) for i, p in placements if not p.is_replicate())


def _placed_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of this rank's part. One that is still a partial sum costs a collective."""
    placements = parameter.placements if is_dtensor(parameter) else None
    if is_dtensor(gradient) and gradient.placements != placements:
        gradient = gradient.redistribute(placements=placements)
    return local(gradient)
