"""Keeping ranks in step without a wrapper."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from ..comm.transport import GroupTransport
from ..kernels import sum_dtype
from ..torch_support import is_dtensor, local
from .balancing import move_biases
from .grid import Grid, grid_of, refuse_unplaced_stage
from .overflow import share_overflow

EXPERT_PHASE = "expert gradient reduction"
_BUCKET_ELEMENTS = 1 << 24


@torch.no_grad()
def sync_gradients(
    model: nn.Module,
    *,
    replica_group: "dist.ProcessGroup | None" = None,
    expert_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Leaves the gradients of one process that averaged all ranks' losses, and moves the balancing
    biases. Call it once per optimizer step, after the last backward pass.

    A pipeline stage without experts needs the `expert_group` that its layers would have.
    """
    grid = grid_of(model, replica_group, "sync_gradients", expert_group)
    refuse_unplaced_stage(model, grid)
    ranks = grid.across_experts.size * grid.across_replicas.size
    if ranks > 1:
        if any(module.preparation for module in grid.experts) or _has_other_dtensors(model, grid):
            raise ValueError(
                "sync_gradients is not for a model that is prepared for DDP or FSDP, or has "
                "DTensors that shard_experts did not make: backward has averaged its gradients. "
                "Call update_balancing_bias instead"
            )
        for module in grid.experts:
            transport = GroupTransport(replica_group, module.transport.name)
            average_gradients([*module.parameters()], [transport], ranks, EXPERT_PHASE)
        share_overflow(grid.experts)
        sharded = grid.expert_tensors()
        replicated = [p for p in model.parameters() if p not in sharded]
        average_gradients(replicated, grid.transports, ranks, "gradient reduction")
    move_biases(model, grid)


@torch.no_grad()
def sync_parameters(
    model: nn.Module,
    *,
    replica_group: "dist.ProcessGroup | None" = None,
    expert_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Makes replicas agree, by copying from their first rank. Needed once, before training, and
    only if the ranks built the model from different seeds."""
    grid = grid_of(model, replica_group, "sync_parameters", expert_group)
    refuse_unplaced_stage(model, grid)
    if _has_other_dtensors(model, grid):
        raise ValueError("sync_parameters must be called before the model is sharded into DTensors")
    sharded = grid.expert_tensors()
    for tensor in (*model.parameters(), *model.buffers()):
        copy_from_first_(tensor, [grid.across_replicas] if tensor in sharded else grid.transports)


def _has_other_dtensors(model: nn.Module, grid: Grid) -> bool:
    """Whether anything but `shard_experts` has made a parameter a DTensor."""
    modules = [m for m in grid.experts if m.is_distributed and not m.preparation]
    ours = {parameter for module in modules for parameter in module.parameters()}
    return any(is_dtensor(p) and p not in ours for p in model.parameters())


def copy_from_first_(tensor: torch.Tensor, transports: Sequence[GroupTransport]) -> None:
    own = local(tensor.detach())
    value = own.contiguous()
    for transport in transports:
        transport.broadcast_(value, "parameter broadcast")
    own.copy_(value)


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Runs of trainable parameters that can be reduced as one tensor."""
    bucket: list[nn.Parameter] = []
    for parameter in (p for p in parameters if p.requires_grad):
        if bucket and (
            (parameter.dtype, parameter.device) != (bucket[0].dtype, bucket[0].device)
            or sum(local(p).numel() for p in (*bucket, parameter)) > _BUCKET_ELEMENTS
        ):
            yield bucket
            bucket = []
        bucket.append(parameter)
    if bucket:
        yield bucket


def average_gradients(
    parameters: Sequence[nn.Parameter], transports: Sequence[GroupTransport], ranks: int, phase: str
) -> None:
    """Sums in fp32 or wider. A gradient stays None only if it is None on every rank."""
    if all(transport.size == 1 for transport in transports):
        for gradient in (p.grad for p in parameters if p.grad is not None):
            gradient /= ranks
        return
    for bucket in _buckets(parameters):
        # The gradients side by side, and then a flag for each: whether any rank has it.
        shapes = [local(parameter).shape for parameter in bucket]
        sizes = [shape.numel() for shape in shapes]
        dtype = sum_dtype(bucket[0].dtype)
        flat = torch.zeros(sum(sizes) + len(sizes), dtype=dtype, device=bucket[0].device)
        *runs, present = flat.split([*sizes, len(sizes)])
        places = [run.view(shape) for run, shape in zip(runs, shapes, strict=True)]
        present.copy_(torch.tensor([p.grad is not None for p in bucket], device="cpu"))
        for parameter, place in zip(bucket, places, strict=True):
            if parameter.grad is not None:
                place.copy_(local(parameter.grad).to_dense())
        for transport in transports:
            transport.sum_(flat, phase)
        flat /= ranks
        for index, (parameter, place) in enumerate(zip(bucket, places, strict=True)):
            if parameter.grad is None or parameter.grad.is_sparse:
                if not present[index]:
                    continue
                parameter.grad = torch.empty_like(parameter)
            local(parameter.grad).copy_(place)
