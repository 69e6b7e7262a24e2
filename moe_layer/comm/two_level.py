"""The two-level Exchange: a token crosses to a node once, and its answers are summed there.

                  across nodes                 within a node
    token's rank  -------------->  relay  ------------------>  the experts' ranks
                  <--------------   sum   <------------------

The *relay* is the rank of that node with the sender's place in its own. Each hop is an
`AllToAllExchange` over the whole group, with counts of zero for ranks that are no partners. The
hop across nodes runs one wave ahead in dispatch, and one behind in combine, so that both kinds of
link are busy at once.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..kernels import Kernels, Weights
from .all_to_all import AllToAllExchange, AllToAllPlan
from .counts import Counts, Tally, Wave, destinations, sort_counted, wave_sizes
from .exchange import Arrival, Outgoing, Sums, Total


class Nodes:
    """The counts that both hops need, beyond those between the tokens' and the experts' ranks."""

    def __init__(self, counts: Counts, ranks_per_node: int) -> None:
        self._size, self._place = ranks_per_node, counts.call.transport.rank % ranks_per_node
        ranks_TK = counts.ranks_TK
        relays_TK = ranks_TK - ranks_TK % ranks_per_node + self._place
        self._across = counts.towards(relays_TK.where(ranks_TK >= 0, -1))
        self.tallies: list[Tally] = [self._across.tally, self._whole_nodes]

    def _whole_nodes(self, sums_WN: Tensor) -> Tensor:
        """Tells each rank what goes to every rank of its node, in case that it is the relay."""
        by_node = sums_WN.reshape(-1, 1, self._size * sums_WN.shape[1])
        return by_node.expand(-1, self._size, -1).flatten(0, 1)

    def plan(self, flat: AllToAllPlan, counts: Counts, tables: Sequence[Tensor]) -> "TwoLevelPlan":
        """`flat` has the settings of both hops, and `tables` are the `tallies`' outcome."""
        size, place, transport = self._size, self._place, counts.call.transport
        across = flat.over(self._across.with_tally(tables[0]))
        passed_on = tables[1][1, place::size].sum(0).view(size, -1)
        arriving = counts.received_sums().view(-1, size, passed_on.shape[1]).sum(0)
        sums_2WN = passed_on.new_zeros(2, transport.size, passed_on.shape[1])
        sums_2WN[:, transport.rank - place :][:, :size] = torch.stack([passed_on, arriving])
        return TwoLevelPlan(across, wave_sizes(*sums_2WN.tolist()), counts.ranks_TK >= 0, size)


@dataclass(frozen=True)
class TwoLevelPlan:
    """An `ExchangePlan`. Only the ids tell a relay where each row goes, so the second hop of a wave
    is planned when forward's rows reach the relay, and backward finds it here."""

    across: AllToAllPlan
    waves: Sequence[Wave]  # the sizes of the second hop
    travels_TK: Tensor  # False for the slots that are unused, or that bypass the exchange
    ranks_per_node: int
    _within: dict[int, tuple[AllToAllPlan, Tensor | None]] = field(default_factory=dict)

    @property
    def schedule(self) -> str:
        return self.across.schedule

    @property
    def carries_own_routes(self) -> bool:
        return self.across.carries_own_routes

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> "TwoLevelExchange":
        assert outgoing is not None
        if outgoing.expert_ids is not None:
            outgoing = outgoing._replace(expert_ids=outgoing.expert_ids.where(self.travels_TK, -1))
        return TwoLevelExchange(self, direction, outgoing, sums)

    def within(self, wave: int, expert_ids: Tensor | None) -> tuple[AllToAllPlan, Tensor | None]:
        """A wave's second hop, given the ids that came with its rows. Where a row returns for each
        route, also the order in which the relay sends those on."""
        if expert_ids is not None:
            across, sizes = self.across, self.waves[wave]
            kernels, transport = across.kernels, across.call.transport
            first = transport.rank - transport.rank % self.ranks_per_node
            node = range(first, first + self.ranks_per_node)
            ranks_TK, copies_TK = destinations(expert_ids, across.local_experts, node)
            copies = sort_counted(kernels, copies_TK, transport.size, sum(sizes.send_counts))
            combines, order = None, None
            if across.forward_combines is not None:
                routes = sort_counted(kernels, ranks_TK, transport.size, sum(sizes.routes_sent))
                combines, order = [sizes.per_route(None)], routes.order.argsort()
            hop = replace(across, waves=[replace(sizes, copies=copies)], forward_combines=combines)
            self._within[wave] = hop, order
        return self._within[wave]


@dataclass
class _Relayed:
    """A wave between its two crossings."""

    exchange: AllToAllExchange
    sums: Sums
    order: Tensor | None  # of the rows in `sums`, if they return one by one


class TwoLevelExchange:
    """An `Exchange`."""

    def __init__(self, plan: TwoLevelPlan, direction: str, outgoing: Outgoing, sums: Sums) -> None:
        self._plan, self._direction, self._sums = plan, direction, sums
        self._across = plan.across.open(direction, outgoing, sums)
        self._transport, self.waves = plan.across.call.transport, self._across.waves
        self._relayed: dict[int, _Relayed] = {}
        self._returning: deque[int] = deque()  # on their way back to the relay
        self._waves_crossing = self._waves_relayed = self._waves_delivered = 0

    def start_dispatch(self, wave: int) -> None:
        self._cross(wave)
        if 0 < wave == self._waves_delivered:  # it has been crossing since the wave before it came
            self._relay(wave)

    def wait_dispatch(self, wave: int) -> Arrival:
        self._relay(wave)
        self._waves_delivered = wave + 1
        return self._relayed[wave].exchange.wait_dispatch(0)

    def _cross(self, wave: int) -> None:
        if wave == self._waves_crossing:
            self._waves_crossing += 1
            self._across.start_dispatch(wave)

    def _relay(self, wave: int) -> None:
        """Passes a wave on within the node, while the next one crosses."""
        if wave != self._waves_relayed or wave >= self.waves:
            return
        self._waves_relayed += 1
        arrived = self._across.wait_rows(wave)
        hop, order = self._plan.within(wave, arrived.expert_ids)
        order = order if self._direction == "forward" else None
        sums = self._relay_sums(wave, per_route=order is not None)
        exchange = hop.open(self._direction, arrived, sums)
        self._relayed[wave] = _Relayed(exchange, sums, order)
        with self._transport.together():
            exchange.start_dispatch(0)
            self._cross(wave + 1)

    def _relay_sums(self, wave: int, per_route: bool) -> Sums:
        across, (rows, probs) = self._plan.across, self._sums
        shapes = self._across.result_shapes(wave)
        if rows is not None:
            like = torch.empty(0, dtype=across.dtype, device=rows.device)
            sums = across.kernels.token_sums
            rows = like.new_empty(shapes[0]) if per_route else sums(like, *shapes[0])
        return Sums(rows, None if probs is None else probs.new_zeros(shapes[-1]))

    def result_shapes(self, wave: int) -> list[tuple[int, int]]:
        return self._relayed[wave].exchange.result_shapes(0)

    def start_combine(self, wave: int, results: Sequence[Total]) -> None:
        earlier = self._gather() if self._returning else None
        with self._transport.together():
            self._relayed[wave].exchange.start_combine(0, results)
            if earlier is not None:
                self._across.start_combine(*earlier)
        self._returning.append(wave)
        if wave == self.waves - 1:  # so that the caller's other work covers the slow hop
            self._across.start_combine(*self._gather())

    def _gather(self) -> tuple[int, list[Total]]:
        """Waits for a wave's answers from within the node, and gives what crosses back."""
        wave = self._returning.popleft()
        relayed = self._relayed.pop(wave)
        relayed.exchange.wait_combine()
        rows, probs = relayed.sums
        if isinstance(rows, Tensor) and relayed.order is not None:
            rows = rows.index_select(0, relayed.order)
        return wave, [each for each in (rows, probs) if each is not None]

    def wait_combine(self, leave: int = 0) -> None:
        self._across.wait_combine(leave)

    def kernels(self, usual: Kernels, first_weights: Weights) -> Kernels:
        return usual
