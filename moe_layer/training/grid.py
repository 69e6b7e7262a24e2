"""Which ranks hold other experts than this one, and which hold the same."""

from itertools import islice
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..comm.transport import GroupTransport, published_expert_group
from ..sharding.discovery import experts_in
from ..sharding.guards import ExpertParallelModule, ranks_of


class Grid(NamedTuple):
    """The ranks that train one model, as this rank sees them: a row that shards the experts, and a
    column of replicas that hold the same shard."""

    across_experts: GroupTransport
    across_replicas: GroupTransport
    experts: list[ExpertParallelModule]  # the sharded ones; others count as any other module

    @property
    def transports(self) -> tuple[GroupTransport, GroupTransport]:
        """One after the other, they reach every rank."""
        return self.across_experts, self.across_replicas

    def ranks(self) -> Tensor:
        """Global ranks, [replicas, ranks of an expert group]. All ranks call this together, and
        all raise if the groups form no grid."""
        experts, replicas = self.transports
        table = torch.zeros(replicas.size, experts.size, dtype=torch.int64, device="cpu")
        table[replicas.rank, experts.rank] = dist.get_rank()
        table = self._sum(table)
        astray = table[:, experts.rank].tolist() != ranks_of(replicas.group)
        if self._sum(table.new_tensor([astray])):
            raise ValueError("replica_group must join ranks with the same place in their groups")
        return table

    def _sum(self, numbers: Tensor) -> Tensor:
        for transport in self.transports:
            numbers = transport.sum_(numbers.to(transport.header_device), "start-up")
        return numbers.cpu()

    def expert_tensors(self) -> dict[Tensor, None]:
        """Parameters and buffers, as an ordered set."""
        return {
            t: None for module in self.experts for t in (*module.parameters(), *module.buffers())
        }


def experts_of(model: nn.Module, caller: str) -> list[ExpertParallelModule]:
    """The modules whose tensors differ from rank to rank of an expert group."""
    sharded = {name: accessor for name, accessor in experts_in(model) if accessor.is_sharded}
    for name, accessor in sharded.items():
        if accessor.library == "Megatron":
            raise ValueError(
                f"{caller} cannot take a model in which Megatron has split {name} over ranks; "
                "Megatron's own DistributedDataParallel, finalize_model_grads and optimizer "
                "average and clip its gradients"
            )
    return [accessor.module for accessor in sharded.values()]


def grid_of(
    model: nn.Module,
    replica_group: "dist.ProcessGroup | None",
    caller: str,
    expert_group: "dist.ProcessGroup | None" = None,
) -> Grid:
    """`expert_group` stands in for the layers' group where a pipeline stage has no experts."""
    experts = experts_of(model, caller)
    groups = [module.transport.group for module in experts]
    if expert_group is not None:
        groups.append(GroupTransport(expert_group, caller).group)
    if len({tuple(ranks_of(group)) for group in groups}) > 1:
        raise ValueError(f"{caller} needs all of a model's layers to use the same expert group")
    weights = list(islice(model.parameters(), 1))
    across_replicas = GroupTransport(replica_group, caller).following(*weights)
    if groups:
        replicas, others = ranks_of(replica_group), ranks_of(groups[0])
        if len(set(replicas) & set(others)) > 1:
            raise ValueError(
                f"replica_group must join ranks that hold the same experts, but its ranks "
                f"{replicas} overlap the expert group's, {others}"
            )
    across_experts = GroupTransport(groups[0] if groups else None, caller).following(*weights)
    return Grid(across_experts, across_replicas, experts)


def refuse_unplaced_stage(model: nn.Module, grid: Grid) -> None:
    """A model without experts, in a job that shards some, does not show which ranks hold copies of
    it. Raises if the grid leaves out those that would form its expert group."""
    if grid.across_experts.group is not None or any(experts_in(model)):
        return
    example = sorted(published_expert_group())
    if not example or next(model.parameters(), None) is None:
        return
    size, stride, rank = len(example), example[1] - example[0], dist.get_rank()
    first = rank - rank // stride % size * stride
    would_be_group = set(range(first, first + size * stride, stride))
    if not would_be_group.issubset(ranks_of(grid.across_replicas.group)):
        raise ValueError(
            f"{grid.across_replicas.name} got a model without experts, such as a pipeline stage, "
            f"in a job whose expert groups have {size} ranks; pass this rank's as expert_group, "
            "or all the ranks that hold this model as replica_group"
        )
