"""Counting the routes that experts and ranks get."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..comm.transport import GroupTransport
from ..kernels.routing import count_routes
from ..torch_support import is_recomputing, is_tracing

# Experts whose router is not ours keep their `ExpertLoad` under this attribute.
LOAD = "_moe_layer_load"


@dataclass(frozen=True)
class LoadStatistics:
    """Routes chosen by all the ranks of a group, the dropped ones included."""

    per_expert: Tensor  # [E] int64, followed by the zero, copy and constant experts
    per_rank: Tensor  # [W] int64
    dropped: int
    # [W] int64: the routes that each rank computed, after drops and loans. No checkpoint stores it.
    computed_per_rank: Tensor | None = None


def summed_over_ranks(
    load: Tensor, routes_computed: int, num_experts: int, transport: GroupTransport
) -> LoadStatistics:
    """`load` has this rank's routes for each expert, followed by the number dropped."""
    computed = load.new_zeros(transport.size)
    computed[transport.rank] = routes_computed
    both = transport.sum_(torch.cat([load, computed]), "load statistics")
    total, computed = both.split([len(load), transport.size])
    per_rank = total[:num_experts].view(transport.size, -1).sum(1)
    computed = computed if transport.size > 1 else per_rank - total[-1]
    return LoadStatistics(total[:-1], per_rank, int(total[-1]), computed)


def counted_once(counts: Tensor) -> Tensor:
    """Zeros in a checkpoint's second pass. Compiled code asks each time that it runs."""
    if is_tracing():
        return _zero_if_recomputing(counts)
    return torch.zeros_like(counts) if is_recomputing() else counts


@torch.library.custom_op("moe_layer::zero_if_recomputing", mutates_args=())
def _zero_if_recomputing(counts: Tensor) -> Tensor:
    return torch.zeros_like(counts) if is_recomputing() else counts.clone()


_zero_if_recomputing.register_fake(torch.empty_like)


class ExpertLoad:
    """The running count of the ids that an experts module is given. It is no buffer, so that no
    wrapper casts, saves or broadcasts it."""

    def __init__(self, experts: int) -> None:
        with torch.inference_mode(False):
            self.routes_E = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self.routes_computed = 0  # by this rank of several

    def add(self, expert_ids: Tensor) -> None:
        """Ids that name no expert are unused slots."""
        if expert_ids.is_meta:
            return
        if self.routes_E.device != expert_ids.device:
            with torch.inference_mode(False):
                self.routes_E = self.routes_E.to(expert_ids.device)
        experts = len(self.routes_E)
        counts = count_routes(expert_ids.long().clamp(-1, experts), experts + 1)
        self.routes_E.add_(counted_once(counts[:-1]))

    def add_computed(self, routes: int) -> None:
        if not is_recomputing():
            self.routes_computed += routes

    def statistics(
        self, transport: GroupTransport, num_experts: int, reset: bool
    ) -> LoadStatistics:
        """If another library has dispatched the tokens, only this rank's experts were counted."""
        routes, computed = self.routes_E, self.routes_computed
        load = routes.new_zeros(num_experts + 1)
        first = transport.rank * len(routes) if len(routes) < num_experts else 0
        load[first : first + len(routes)] = routes
        if reset:
            routes.zero_()
            self.routes_computed = 0
        found = summed_over_ranks(load, computed, num_experts, transport)
        assert found.computed_per_rank is not None
        # Only the engine reports what it computes. Without it, nothing is lent.
        counted = found.computed_per_rank.any()
        return found if counted else replace(found, computed_per_rank=found.per_rank)


def load_of(module: nn.Module, experts: int) -> ExpertLoad:
    """The module's count, which starts at its first use. Its ids run up to `experts`."""
    load = getattr(module, LOAD, None)
    if load is None or len(load.routes_E) != experts:
        load = ExpertLoad(experts)
        if torch.compiler.is_dynamo_compiling() or not is_tracing():  # or it would be a fake one
            setattr(module, LOAD, load)
    return load
