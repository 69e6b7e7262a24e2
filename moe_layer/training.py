"""What a training loop needs when ranks hold different experts.

Ranks form a grid: a layer's `group` shares out the experts, and a `replica_group` joins the ranks
that hold the same ones. Every other parameter is the same on all ranks. All ranks call these
functions together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks
from .comm.transport import GroupTransport
from .experts import Experts
from .kernels import sum_dtype
from .router import Router

__all__ = [
    "clip_grad_norm_",
    "set_loss_scale",
    "sync_gradients",
    "sync_parameters",
    "update_balancing_bias",
]

_BUCKET_ELEMENTS = 1 << 24


class _Layout(NamedTuple):
    across_experts: GroupTransport
    replicated: list[nn.Parameter]
    experts: dict[str, list[nn.Parameter]]  # by layer name


def _layout(model: nn.Module, caller: str) -> _Layout:
    """Experts that are not shared out count as replicated."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    sharded = [m for m in model.modules() if isinstance(m, Experts) and m._transport.size > 1]
    groups = [module._transport.group for module in sharded]
    if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise ValueError(f"{caller} needs all of a model's layers to use the same expert group")
    owners = {p: module._transport.name for module in sharded for p in module.parameters()}
    layout = _Layout(GroupTransport(groups[0] if groups else None, caller), [], {})
    for parameter in model.parameters():
        if parameter in owners:
            layout.experts.setdefault(owners[parameter], []).append(parameter)
        else:
            layout.replicated.append(parameter)
    return layout


def _across_replicas(replica_group: "dist.ProcessGroup | None", layout: _Layout) -> GroupTransport:
    across_experts = layout.across_experts
    transport = GroupTransport(replica_group, across_experts.name)
    if transport.size > 1 and across_experts.size > 1:
        replicas, others = map(dist.get_process_group_ranks, (replica_group, across_experts.group))
        if len(set(replicas) & set(others)) > 1:
            raise ValueError(
                f"replica_group must join ranks that hold the same experts, but its ranks "
                f"{replicas} overlap the expert group's, {others}"
            )
    return transport


@torch.no_grad()
def sync_gradients(model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None) -> None:
    """Leaves the gradients of one process that averaged all ranks' losses, and moves the balancing
    biases. Call it once per optimizer step, after the last backward pass."""
    layout = _layout(model, "sync_gradients")
    across_experts, across_replicas = layout.across_experts, _across_replicas(replica_group, layout)
    ranks = across_experts.size * across_replicas.size
    if ranks > 1:
        for name, parameters in layout.experts.items():
            transport = GroupTransport(replica_group, name)
            _average(parameters, [transport], ranks, "expert gradient reduction")
        _average(layout.replicated, [across_experts, across_replicas], ranks, "gradient reduction")
    update_balancing_bias(model, replica_group=replica_group)


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Runs of trainable parameters that can be reduced as one tensor."""
    bucket: list[nn.Parameter] = []
    for parameter in (p for p in parameters if p.requires_grad):
        if bucket and (
            (parameter.dtype, parameter.device) != (bucket[0].dtype, bucket[0].device)
            or sum(p.numel() for p in bucket) + parameter.numel() > _BUCKET_ELEMENTS
        ):
            yield bucket
            bucket = []
        bucket.append(parameter)
    if bucket:
        yield bucket


def _average(
    parameters: Sequence[nn.Parameter], transports: Sequence[GroupTransport], ranks: int, phase: str
) -> None:
    """Sums in fp32 or wider. A gradient stays None only if it is None on every rank."""
    if all(transport.size == 1 for transport in transports):
        for gradient in (p.grad for p in parameters if p.grad is not None):
            gradient /= ranks
        return
    for bucket in _buckets(parameters):
        sizes = [parameter.numel() for parameter in bucket]
        flat = bucket[0].new_zeros(sum(sizes) + len(sizes), dtype=sum_dtype(bucket[0].dtype))
        *places, holders = flat.split([*sizes, len(sizes)])
        holders.copy_(torch.tensor([p.grad is not None for p in bucket], device="cpu"))
        for parameter, place in zip(bucket, places, strict=True):
            if parameter.grad is not None:
                place.view_as(parameter).copy_(parameter.grad.to_dense())
        for transport in transports:
            transport.sum_(flat, phase)
        flat /= ranks
        for index, (parameter, place) in enumerate(zip(bucket, places, strict=True)):
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(place.view_as(parameter))
            elif holders[index]:
                parameter.grad = torch.empty_like(parameter).copy_(place.view_as(parameter))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales synchronised gradients so that their L2 norm, over all experts, is at most `max_norm`.

    Returns the norm before clipping, which is the same on all ranks.
    """
    if max_norm != torch.inf:
        checks.number("max_norm", max_norm)
    layout = _layout(model, "clip_grad_norm_")
    experts = [parameter for layer in layout.experts.values() for parameter in layer]
    parameters = [*layout.replicated, *experts]
    if not parameters:
        return torch.zeros(())
    wide = sum_dtype(max((p.dtype for p in parameters), key=lambda dtype: dtype.itemsize))

    def sum_of_squares(some: Sequence[nn.Parameter]) -> Tensor:
        total = torch.zeros((), dtype=wide, device=parameters[0].device)
        for gradient in (p.grad for p in some if p.grad is not None):
            norm = torch.linalg.vector_norm(gradient.to_dense(), dtype=wide)
            # A tensor-parallel DTensor's norm is only partial until it is gathered.
            whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
            total += whole.square().to(total.device)
        return total

    of_experts = layout.across_experts.sum_(sum_of_squares(experts), "gradient norm")
    norm = (sum_of_squares(layout.replicated) + of_experts).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in (p.grad for p in parameters if p.grad is not None):
        gradient.mul_(factor.to(gradient.device))
    return norm


@torch.no_grad()
def update_balancing_bias(
    model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None
) -> None:
    """Moves each expert's bias by `bias_update_rate`: down if all ranks together chose it more than
    the mean since the last call, up if less. `sync_gradients` calls this."""
    layout = _layout(model, "update_balancing_bias")
    transports = layout.across_experts, _across_replicas(replica_group, layout)
    for router in (module for module in model.modules() if isinstance(module, Router)):
        bias, rate = router.expert_bias, router.config.bias_update_rate
        if bias is not None and rate:
            demand = router._demand.to(bias.device, copy=True)
            router._demand = torch.zeros_like(demand)
            for transport in transports:
                transport.sum_(demand, "bias update")
            bias += rate * (demand.sum() - len(demand) * demand).sign()


@torch.no_grad()
def sync_parameters(model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None) -> None:
    """Makes replicas agree, by copying from their first rank. Needed once, before training, and
    only if the ranks built the model from different seeds."""
    layout = _layout(model, "sync_parameters")
    across_replicas = _across_replicas(replica_group, layout)
    replicated = set(layout.replicated)
    for tensor in (*model.parameters(), *model.buffers()):
        value = tensor.detach().contiguous()
        if tensor in replicated or not isinstance(tensor, nn.Parameter):
            layout.across_experts.broadcast_(value, "parameter broadcast")
        tensor.copy_(across_replicas.broadcast_(value, "parameter broadcast"))


def set_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Multiplies the balance losses of later backward passes by `scale`.

    Give it the factor that the task loss gets: a gradient scaler's, or a micro-batch's weight.
    """
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, got shape {list(scale.shape)}")
        scale = scale.detach()
    else:
        checks.number("scale", scale, zero_allowed=True)
    for module in model.modules():
        if isinstance(module, Router):
            module._loss_scale = scale
