"""Our own Exchange: one all-to-all for each wave's dispatch, and one for its combine.

A token's fields lie side by side in one row of bytes. It is dispatched once to each rank that holds
any of its experts. The combine has two forms:

- *Deduplicated*: that rank sums the token's routes, and returns one row.
- *Per route*: it returns a row for each route, by copy and then by k. That takes more bytes, but
  the token's rank can then sum them in k order, which no group size changes.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels import Int8Rows, Kernels, Rows, TokenSums, Weights
from ..kernels.wire import Field, empty_rows, row_fields, unpack_rows
from ..torch_support import span
from .counts import Call, Counts, Wave, sort_counted
from .exchange import Arrival, Outgoing, Sums, Total
from .transport import Handle


def _columns_of(rows: Rows) -> list[Tensor]:
    return [rows.values, rows.scales[:, None]] if isinstance(rows, Int8Rows) else [rows]


def _packed(results: Sequence[Total], fields: Sequence[Field]) -> Tensor:
    """Sums are written straight into the rows that are sent."""
    rows = empty_rows(results[0].shape[0], fields, results[0].device)
    for place, result in zip(unpack_rows(rows, fields), results, strict=True):
        if isinstance(result, TokenSums):
            result.write(place)
        else:
            place.copy_(result)
    return rows


def per_route(kernels: Kernels, counts: Counts, wave: Wave) -> Wave:
    """The wave that has a row for each route of another."""
    sent = wave.routes_sent
    return wave.per_route(sort_counted(kernels, counts.ranks_TK[wave.tokens], len(sent), sum(sent)))


@dataclass(frozen=True)
class AllToAllPlan:
    """An `ExchangePlan`. Backward's combine, like every dispatch, is over `waves`."""

    call: Call
    kernels: Kernels
    dtype: torch.dtype  # in which results return
    local_experts: int
    waves: Sequence[Wave]
    schedule: str = "alltoall"
    carries_own_routes: bool = True
    forward_combines: Sequence[Wave] | None = None  # if they are per route
    int8_combine: bool = False  # whether forward's results are rounded on their way back
    rotate: bool = True  # before they are

    @staticmethod
    def for_strategy(
        call: Call,
        kernels: Kernels,
        dtype: torch.dtype,
        local_experts: int,
        strategy: str,
        in_k_order: bool,
    ) -> "AllToAllPlan":
        """A plan that has no waves yet. A sum `in_k_order` needs all of a token's rows at once, so
        no route may stay outside the waves. Otherwise those that need no transfer are left to cover
        the ones that do."""
        carries_own, combines = in_k_order or strategy == "alltoall", () if in_k_order else None
        return AllToAllPlan(
            call, kernels, dtype, local_experts, (), strategy, carries_own, combines
        )

    def over(
        self, counts: Counts, waves: int | None = None, max_rows: int | None = None
    ) -> "AllToAllPlan":
        """With the waves of `Counts.waves`, or else with one for each range of a recount."""
        kernels, in_k_order = self.kernels, self.forward_combines is not None
        # A recount has left out the routes that bypass the exchange.
        remote_only = waves is not None and not self.carries_own_routes
        cut = counts.waves(kernels, waves or counts.ranges, max_rows, in_k_order, remote_only)
        combines = [per_route(kernels, counts, wave) for wave in cut] if in_k_order else None
        return replace(self, waves=cut, forward_combines=combines)

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> "AllToAllExchange":
        return AllToAllExchange(self, direction, outgoing, sums)


class AllToAllExchange:
    """An `Exchange`. It has copied what it sends by the time that a start returns."""

    def __init__(
        self, plan: AllToAllPlan, direction: str, outgoing: Outgoing | None, sums: Sums
    ) -> None:
        self.waves = len(plan.waves)
        self._plan, self._direction, self._outgoing = plan, direction, outgoing
        self._combines = (direction == "forward" and plan.forward_combines) or plan.waves
        self._int8_combine = direction == "forward" and plan.int8_combine
        self._sums = [each for each in sums if each is not None]
        self._result_fields = []
        if sums.rows is not None:
            self._result_fields += row_fields(plan.dtype, sums.rows.shape[1], self._int8_combine)
        if sums.probs is not None:
            self._result_fields.append(Field(sums.probs.dtype, sums.probs.shape[1]))
        self._arriving: dict[int, tuple[list[Field], Handle[Tensor]]] = {}
        self._returning: deque[tuple[Wave, Handle[Tensor]]] = deque()

    def _transfer(
        self, rows: Tensor, sent: list[int], received: list[int], leg: str
    ) -> Handle[Tensor]:
        call = self._plan.call
        return call.transport.all_to_all(
            rows, sent, received, f"{self._direction} {leg}", call.number
        )

    def start_dispatch(self, wave: int) -> None:
        if wave >= self.waves or self._outgoing is None:
            return
        (rows, ids, probs), cut = self._outgoing, self._plan.waves[wave]
        columns = _columns_of(rows) + [column for column in (probs, ids) if column is not None]
        fields = [Field(torch.int32 if c is ids else c.dtype, c.shape[1]) for c in columns]
        columns = [column[cut.tokens] for column in columns]
        if cut.copies is None:
            packed = _packed(columns, fields)
        else:
            packed = self._plan.kernels.pack_rows(columns, fields, cut.copies.tokens)
        handle = self._transfer(packed, cut.send_counts, cut.receive_counts, "dispatch")
        self._arriving[wave] = fields, handle

    def wait_rows(self, wave: int) -> Outgoing:
        """A wave as it arrives, in the form in which it could be sent on."""
        assert self._outgoing is not None
        (fields, handle), own = self._arriving.pop(wave), self._outgoing
        columns = unpack_rows(handle.wait(), fields)
        ids, probs = (None if sent is None else columns.pop() for sent in own[1:])
        if isinstance(own.rows, Int8Rows):
            return Outgoing(Int8Rows(columns[0], columns[1][:, 0], own.rows.rotated), ids, probs)
        return Outgoing(columns[0], ids, probs)

    def wait_dispatch(self, wave: int) -> Arrival:
        plan, (rows, ids, probs) = self._plan, self.wait_rows(wave)
        if ids is None:
            return Arrival(rows, probs)
        local_ids = ids - plan.call.transport.rank * plan.local_experts
        count = sum(plan.waves[wave].routes_received)
        return Arrival(
            rows, probs, sort_counted(plan.kernels, local_ids, plan.local_experts, count)
        )

    def result_shapes(self, wave: int) -> list[tuple[int, int]]:
        height = sum(self._combines[wave].receive_counts)
        return [(height, sums.shape[1]) for sums in self._sums]

    def start_combine(self, wave: int, results: Sequence[Total]) -> None:
        if not self._sums:
            return
        if self._int8_combine:
            assert isinstance(results[0], Tensor)
            results = _columns_of(self._plan.kernels.quantize(results[0], self._plan.rotate))
        cut, rows = self._combines[wave], _packed(results, self._result_fields)
        handle = self._transfer(rows, cut.receive_counts, cut.send_counts, "combine")
        self._returning.append((cut, handle))

    def wait_combine(self, leave: int = 0) -> None:
        plan = self._plan
        while len(self._returning) > leave:
            cut, handle = self._returning.popleft()
            results = unpack_rows(handle.wait(), self._result_fields)
            with span(f"{self._direction} sum of results"):
                if self._int8_combine:
                    rounded = Int8Rows(results[0], results[1][:, 0], plan.rotate)
                    results = [plan.kernels.dequantize(rounded, plan.dtype)]
                for rows, sums in zip(results, self._sums, strict=True):
                    self._add(rows, cut, sums)

    def _add(self, rows: Tensor, wave: Wave, sums: Total) -> None:
        if isinstance(sums, TokenSums):
            assert wave.copies is not None
            sums.add_rows(rows, wave.copies, wave.tokens)
        elif wave.copies is None:
            sums.copy_(rows)
        else:
            self._plan.kernels.sum_rows(rows, wave.copies.slots, None, sums[wave.tokens])

    def kernels(self, usual: Kernels, first_weights: Weights) -> Kernels:
        return usual
