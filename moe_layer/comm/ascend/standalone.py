"""The public `dispatch_v2` and `combine_v2` on the vendor's operators, for inference.

Only the rows take them. The ids and probs take our own dispatch, so the experts' rank has all that
our own combine needs. That serves whenever the vendor's cannot: its combine must follow its own
dispatch, once, where a caller's may come later, twice or never.
"""

import torch
from torch import Tensor

from ...kernels import Int8Rows, Routes, Rows
from ...kernels.ascend.assertions import spoil_if_failed
from ..all_to_all import AllToAllPlan
from ..exchange import Outgoing, Sums
from ..transport import Handle
from .communicator import Communicator
from .distribute import Chunk, RoundTrip
from .route_exchange import check_order, marks_of


class Standalone:
    """Making one starts the dispatch. `numbers` [T, n] are to be sent in place of the rows."""

    def __init__(
        self, communicator: Communicator, plan: AllToAllPlan, expert_ids: Tensor, rows: Rows
    ) -> None:
        transport, height = plan.call.transport, sum(plan.waves[0].routes_received)
        values = rows.values if isinstance(rows, Int8Rows) else rows.clone()  # the caller's own
        self.numbers, self._rotated = marks_of(values), None
        if isinstance(rows, Int8Rows):
            self.numbers = torch.cat([self.numbers, rows.scales[:, None]], dim=1)
            self._rotated = rows.rotated
        (chunk,) = Chunk.all_of(expert_ids, communicator.window, 1)
        experts = transport.size * plan.local_experts
        self._trip = trip = RoundTrip(communicator, transport, experts, chunk, values, plan.dtype)
        self._plan, self._is_hierarchical = plan, communicator.window.hierarchical
        self._arriving: Handle[Tensor] | None = Handle(lambda: trip.wait_dispatch(height))
        self._returning: Handle[Tensor] | None = None
        communicator.make_way = self._close

    @property
    def can_combine(self) -> bool:
        """The same on all ranks, since they make the same calls."""
        return self._returning is None

    def wait_dispatch(self, numbers: Tensor, routes: Routes) -> Tensor:
        """The rows, given the `numbers` that arrived."""
        assert self._arriving is not None
        plan, rows, numbers = self._plan, self._arriving.wait(), numbers[routes.tokens]
        self._arriving = None
        if self._rotated is None:
            check_order(plan.call.transport.name, rows, numbers, None)
        else:
            check_order(plan.call.transport.name, rows, numbers[:, :-1], numbers[:, -1:])
            rows = plan.kernels.dequantize(
                Int8Rows(rows, numbers[:, -1], self._rotated), plan.dtype
            )
        return spoil_if_failed(rows)

    def start_combine(self, rows: Tensor, routes: Routes, probs: Tensor | None) -> Handle[Tensor]:
        if probs is not None and self._is_hierarchical:
            # It sums on the experts' server, with only those weights that its dispatch carried.
            exchange = self._plan.open("forward", Outgoing(probs.float()), Sums())
            exchange.start_dispatch(0)
            arrived = exchange.wait_dispatch(0).rows
            assert isinstance(arrived, Tensor)
            rows, probs = rows * routes.pick(arrived)[:, None], None
        self._returning = self._trip.start_combine(rows, probs)
        return self._returning

    def _close(self) -> None:
        if self._arriving is not None:
            self._arriving.wait()
        self._returning = self._returning or self._trip.start_combine(None)
        self._returning.wait()  # whose operands must outlive it, even if its caller never waits
