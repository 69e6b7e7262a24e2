"""The count exchange: the one step of a call in which the host waits for the device.

A token travels once to each rank that holds any of its experts. Such a (token, rank) pair is a
*copy*. Copies are sorted by rank just as routes are by expert, so both are held as `Routes`.

A *wave* is a run of each rank's tokens, whose copies travel together. How many waves there will be
follows from the counts, so these are sent for many short *ranges* of tokens, and a wave is a run of
ranges. The host then knows every size of the call without looking at the device again.

Loans and the two-level exchange need more numbers than a header has room for. They count once
more, with a range for each wave.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks
from ..kernels import Kernels, Routes
from ..kernels.routing import sorted_ids
from .header import Settings, Table, exchange_headers, on_host
from .transport import GroupTransport

_RANGES = 64
# To keep headers short, one number holds a count of copies above a count of routes.
_COPY = 1 << 32
_GRAD_MODE_OFF = -1
_PEAKS = 4  # that open a row of `_tally`

# More numbers for a recount to carry. It is given the running sums [W, waves] of what goes to each
# rank, and returns a row for each rank.
Tally = Callable[[Tensor], Tensor]


class GradNeeds(IntFlag):
    """Which gradients are wanted."""

    NOTHING = 0
    ROWS = 1
    PROBS = 2
    WEIGHTS = 4

    @staticmethod
    def of(rows: Tensor, probs: Tensor | None = None, weights: bool = False) -> "GradNeeds":
        wanted = rows.requires_grad, probs is not None and probs.requires_grad, weights
        return GradNeeds(sum(flag << bit for bit, flag in enumerate(wanted)))

    def encode(self) -> int:
        """As a number for a header, which also tells whether gradients are enabled."""
        return int(self) if torch.is_grad_enabled() else _GRAD_MODE_OFF

    @staticmethod
    def of_any_rank(name: str, encoded: list[int]) -> "GradNeeds":
        """If any rank needs a gradient, all must take part in backward."""
        needs = GradNeeds(reduce(or_, (max(number, 0) for number in encoded)))
        if needs and _GRAD_MODE_OFF in encoded:
            raise ValueError(
                f"{name}: rank {encoded.index(max(encoded))} needs gradients, but rank "
                f"{encoded.index(_GRAD_MODE_OFF)} runs with gradients disabled"
            )
        return needs


class Traffic(NamedTuple):
    """What all ranks know of one call's load. Counts are per rank."""

    ranks: int
    routes: float  # the mean
    own_routes: float  # the mean of those whose expert is on the token's rank
    remote_copies: float  # the mean
    most_copies: int  # no rank sends or receives more
    most_routes: int  # no rank computes more


class Call(NamedTuple):
    """What the ranks have agreed on, for both directions of one call."""

    transport: GroupTransport
    needs: GradNeeds  # of any rank
    number: int = 0  # the same on all ranks, and another for each call in the group
    # A hash of each rank's routing. If a checkpoint's second pass routes otherwise, the first
    # pass's plan no longer fits the saved tensors.
    routing_hashes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Wave:
    """The counts are for each rank: what this rank sends there, and what it receives from there."""

    tokens: slice  # of this rank
    copies: Routes | None  # the slot of each row that is sent; None if they are in order already
    send_counts: list[int]
    receive_counts: list[int]
    routes_sent: list[int]
    routes_received: list[int]

    def per_route(self, routes: Routes | None) -> "Wave":
        """The wave that has a row for each route of this one."""
        sent, received = self.routes_sent, self.routes_received
        return Wave(self.tokens, routes, sent, received, sent, received)


def wave_sizes(sent: Table, received: Table, left_out: int | None = None) -> list[Wave]:
    """Waves without their tokens, from each rank's running sums at the end of each wave."""

    def counts(sums: Table) -> list[tuple[list[int], list[int]]]:
        waves = []
        for before, after in pairwise([[0] * len(sums), *zip(*sums, strict=True)]):
            both = [last - first for first, last in zip(before, after, strict=True)]
            if left_out is not None:
                both[left_out] = 0
            waves.append(([n // _COPY for n in both], [n % _COPY for n in both]))
        return waves

    return [
        Wave(slice(None), None, out[0], back[0], out[1], back[1])
        for out, back in zip(counts(sent), counts(received), strict=True)
    ]


class _Totals(NamedTuple):
    """What a rank tells all others. The numbers from `routing_hash` on come off its device."""

    needs: int
    tokens: int
    id_limit: int
    offer: int
    routing_hash: int
    fingerprint: int
    lowest_id: int
    highest_id: int
    copies: int
    routes: int
    own_copies: int
    own_routes: int
    most_copies_to_one: int
    most_routes_to_one: int
    fewest_copies_to_one: int
    fewest_routes_to_one: int


class _ByRange(NamedTuple):
    """For each rank, the running sums over the ranges of what goes there, and of what comes."""

    sent: Table
    received: Table
    most_copies: int  # that any rank sends or receives in one range
    most_routes: int

    @staticmethod
    def read(sent: Table, received: Table, ranks_per_node: int = 1) -> "_ByRange":
        """From rows of `_tally`. A relay passes on what its partners send to its whole node."""
        to_one_copies, to_one_routes, all_copies, all_routes = zip(
            *(row[:_PEAKS] for row in received), strict=True
        )

        def most(to_one: Sequence[int], to_all: Sequence[int]) -> int:
            partners = (to_one[place::ranks_per_node] for place in range(ranks_per_node))
            return max(*(ranks_per_node * sum(each) for each in partners), *to_all)

        return _ByRange(
            [row[_PEAKS:] for row in sent],
            [row[_PEAKS:] for row in received],
            most(to_one_copies, all_copies),
            most(to_one_routes, all_routes),
        )

    def most_rows(self, per_route: bool) -> int:
        return self.most_routes if per_route else self.most_copies


def sort_counted(kernels: Kernels, ids: Tensor, groups: int, rows: int) -> Routes:
    """`sort_routes` where the host knows the number of rows, and so need not ask the device."""
    return kernels.sort_routes(ids, groups, spare=True).without_spare_rows(rows)


def destinations(expert_ids: Tensor, local_experts: int, ranks: range) -> tuple[Tensor, Tensor]:
    """The rank of each slot's expert, or -1 if it is none of `ranks`; and `_once_each` of that."""
    # An NPU has fast kernels for these steps, and for `_tally`'s, only in int32.
    ranks_TK = expert_ids.int().div(local_experts, rounding_mode="floor")
    ranks_TK = ranks_TK.where(ranks_TK.clamp(ranks.start, ranks.stop - 1) == ranks_TK, -1)
    return ranks_TK, _once_each(ranks_TK)


def _once_each(ranks_TK: Tensor) -> Tensor:
    """The copies: the same ranks, in any order, with -1 in place of repeats within a row."""
    copies_TK = sorted_ids(ranks_TK)
    copies_TK[:, 1:].masked_fill_(copies_TK[:, 1:] == copies_TK[:, :-1], -1)
    return copies_TK


@dataclass(frozen=True)
class Counts:
    """The outcome of a count exchange."""

    call: Call
    traffic: Traffic
    most_tokens: int
    fewest_full_tokens: int  # of any rank; 0 if any slot of any rank does not travel
    routes_per_pair: tuple[int, int]  # the fewest and the most that a rank has for one rank
    offered_by_all: bool
    fingerprints: list[int]  # of each rank's weights, or 0
    ranks_TK: Tensor  # of each slot's expert, or -1
    _copies_TK: Tensor  # the same, but with each rank only once in a row
    _by_range: _ByRange

    @property
    def own_routes(self) -> int:
        """Of this rank's tokens to this rank's experts."""
        return self._by_range.sent[self.call.transport.rank][-1] % _COPY

    @property
    def routes_computed(self) -> int:
        """Of all ranks' tokens to this rank's experts."""
        return sum(row[-1] % _COPY for row in self._by_range.received)

    def waves(
        self,
        kernels: Kernels,
        count: int = 1,
        max_rows: int | None = None,
        per_route: bool = False,
        remote_only: bool = False,
    ) -> list[Wave]:
        """`count` waves, or more while any rank could have over `max_rows` copies in one; or so
        many routes, if `per_route`. `remote_only` leaves out the copies that stay on their rank."""
        counts, transport, copies_TK = self, self.call.transport, self._copies_TK
        if count > 1 and max_rows is not None:
            counts, count = self._within(count, max_rows, per_route)
        if remote_only:
            copies_TK = copies_TK.where(copies_TK != transport.rank, -1)
        return [
            replace(
                wave,
                copies=sort_counted(
                    kernels, copies_TK[wave.tokens], transport.size, sum(wave.send_counts)
                ),
            )
            for wave in counts.wave_sizes(count, remote_only)
        ]

    @property
    def ranges(self) -> int:
        return len(self._by_range.sent[0])

    def wave_sizes(self, count: int, remote_only: bool = False) -> list[Wave]:
        """`waves` without their copies, which costs no work on the device."""
        ends = [self.ranges * (wave + 1) // count for wave in range(count)]
        sent, received = (
            [[row[end - 1] if end else 0 for end in ends] for row in sums]
            for sums in self._by_range[:2]
        )
        sizes = wave_sizes(sent, received, self.call.transport.rank if remote_only else None)
        cuts = pairwise(-(-end * len(self.ranks_TK) // self.ranges) for end in (0, *ends))
        return [replace(w, tokens=slice(*cut)) for w, cut in zip(sizes, cuts, strict=True)]

    def _within(self, count: int, max_rows: int, per_route: bool) -> tuple["Counts", int]:
        """Counts, and a number of waves that keeps the bound."""
        traffic = self.traffic
        whole = max(traffic.most_routes, self.most_tokens * self.ranks_TK.shape[1])
        if (whole if per_route else traffic.most_copies) <= max_rows:
            return self, count
        if ranges_per_wave := max_rows // max(1, self._by_range.most_rows(per_route)):
            enough = max(count, -(-_RANGES // ranges_per_wave))
            if enough <= min(_RANGES, self.most_tokens):
                return self, enough
        # The header's ranges are too coarse for so small a workspace.
        counts, _ = self.recount(count, max_rows, per_route)
        return counts, counts.ranges

    # Counting again

    def towards(self, ranks_TK: Tensor) -> "Counts":
        """The same call with other destinations. Its waves are unknown until a `recount`."""
        return replace(self, ranks_TK=ranks_TK, _copies_TK=_once_each(ranks_TK))

    def recount(
        self,
        count: int,
        max_rows: int | None,
        per_route: bool,
        tallies: Sequence[Tally] = (),
        ranks_per_node: int = 1,
    ) -> tuple["Counts", list[Tensor]]:
        """Counts with a range for each wave, of which there are as many as `waves` would make.
        Also gives each of the `tallies` as [2, W, n] on the host: the rows sent, and received."""
        transport = self.call.transport
        while True:
            count = max(1, min(count, self.most_tokens))
            _, own = _tally(self.ranks_TK, self._copies_TK, count, transport.size)
            tables = [own, *(tally(own[:, _PEAKS:]) for tally in tallies)]
            both = exchange_rows(self.call, torch.cat(tables, dim=1))
            own, *others = both.split([table.shape[1] for table in tables], dim=2)
            sent, received = own.tolist()
            by_wave = _ByRange.read(sent, received, ranks_per_node)
            fits = max_rows is None or by_wave.most_rows(per_route) <= max_rows
            if fits or count >= self.most_tokens:
                return replace(self, _by_range=by_wave), others
            count *= 2

    def tally(self, sums_WN: Tensor) -> Tensor:
        """A `Tally` of these destinations, for another's `recount` to carry."""
        return _tally(self.ranks_TK, self._copies_TK, sums_WN.shape[1], len(sums_WN))[1]

    def with_tally(self, table_2WN: Tensor) -> "Counts":
        """Recounted by the outcome of `tally`."""
        return replace(self, _by_range=_ByRange.read(*table_2WN.tolist()))

    def received_sums(self) -> Tensor:
        """[W, ranges] on the host: the running sums of what comes from each rank."""
        return on_host([n for row in self._by_range.received for n in row]).view(-1, self.ranges)


def exchange_rows(call: Call, rows_WN: Tensor) -> Tensor:
    """Sends row r to rank r, and waits for the device. Gives [2, W, n] on the host: the rows that
    were sent, and those that came."""
    transport = call.transport
    sent, ones = rows_WN.to(transport.header_device).contiguous(), [1] * transport.size
    arriving = transport.all_to_all(sent, ones, ones, "count exchange", call.number)
    return torch.stack([sent, arriving.wait()]).cpu()


def exchange_counts(
    transport: GroupTransport,
    expert_ids: Tensor,
    local_experts: int,
    needs: GradNeeds,
    settings: Settings,
    *,
    special_experts: int = 0,
    offer: bool = False,
    fingerprint: Tensor | None = None,
) -> Counts:
    """Checks every rank's `expert_ids` [T, K], and tells each rank what will come to it.

    Ids are global, or -1. Those of `special_experts` follow the routed experts', and do not travel.
    `offer` says that this rank could use the device's own exchange.
    """
    size, rank = transport.size, transport.rank
    ids = expert_ids.long()
    ranks_TK, copies_TK = destinations(expert_ids, local_experts, range(size))
    totals_W2, by_range = _tally(ranks_TK, copies_TK, _RANGES, size)

    known = needs.encode(), len(ids), local_experts * size + special_experts, offer
    hashes = _routing_hash(ids), ids.new_zeros(()) if fingerprint is None else fingerprint
    totals = torch.cat(
        [
            on_host(known).to(ids.device, non_blocking=True),
            torch.stack([*hashes, *(ids if ids.numel() else ids.new_zeros(1)).aminmax()]),
            *(totals_W2.sum(0), totals_W2[rank], totals_W2.amax(0), totals_W2.amin(0)),
        ]
    )
    numbers = torch.cat([totals.expand(size, -1), by_range], dim=1)
    headers = exchange_headers(transport, "forward", "count exchange", settings, numbers)
    number, (sent, received), width = transport.state.headers_sent, headers.wait(), len(totals)

    ranks = [_Totals(*row[:width]) for row in received]
    for sender, r in enumerate(ranks):
        where = f"{transport.name}, on rank {sender}: " if size > 1 else ""
        checks.id_bounds(f"{where}expert_ids", r.lowest_id, r.highest_id, r.id_limit)
    needs = GradNeeds.of_any_rank(transport.name, [r.needs for r in ranks])
    traffic = Traffic(
        size,
        sum(r.routes for r in ranks) / size,
        sum(r.own_routes for r in ranks) / size,
        sum(r.copies - r.own_copies for r in ranks) / size,
        max(sum(r.most_copies_to_one for r in ranks), *(r.copies for r in ranks)),
        sum(r.most_routes_to_one for r in ranks),
    )
    return Counts(
        Call(transport, needs, number, tuple(r.routing_hash for r in ranks)),
        traffic,
        max(r.tokens for r in ranks),
        min(r.tokens if r.routes == r.tokens * ids.shape[1] else 0 for r in ranks),
        (min(r.fewest_routes_to_one for r in ranks), max(r.most_routes_to_one for r in ranks)),
        all(r.offer for r in ranks),
        [r.fingerprint for r in ranks],
        ranks_TK,
        copies_TK,
        _ByRange.read([row[width:] for row in sent], [row[width:] for row in received]),
    )


def _tally(ranks_TK: Tensor, copies_TK: Tensor, ranges: int, size: int) -> tuple[Tensor, Tensor]:
    """The copies and routes for each rank [W, 2], and a row for each rank that `_ByRange` reads:
    the peaks of one range, to one rank and to all, and then running sums over the ranges."""
    tokens, device = len(ranks_TK), ranks_TK.device
    dtype = torch.int32 if tokens * ranges < 2**31 else torch.int64
    starts_T = torch.arange(0, tokens * ranges, ranges, dtype=dtype, device=device)
    # A cell is a rank, a range and a kind. Unused slots fall into a first row, which is dropped.
    kind_2 = torch.arange(2 * ranges, 2 * ranges + 2, dtype=dtype, device=device)
    within_T12 = kind_2.add(starts_T[:, None, None] // max(tokens, 1), alpha=2)
    cells = within_T12.add(torch.stack([copies_TK, ranks_TK], dim=2), alpha=2 * ranges)
    counts = cells.new_zeros((size + 1) * ranges * 2)
    counts = counts.index_add_(0, cells.flatten(), cells.new_ones(()).expand(cells.numel())).long()
    counts_WG2 = counts.view(size + 1, ranges, 2)[1:]
    peaks = torch.cat([counts_WG2.amax((0, 1)), counts_WG2.sum(0).amax(0)])
    sums_WG = counts_WG2[..., 1].add(counts_WG2[..., 0], alpha=_COPY).cumsum(1)
    return counts_WG2.sum(1), torch.cat([peaks.expand(size, -1), sums_WG], dim=1)


def _routing_hash(expert_ids: Tensor) -> Tensor:
    """The sum of the ids, each times a scrambled number for its place. It may wrap around."""
    prime, step = 2**31 - 1, 48271
    roots = torch.arange(step, step * (expert_ids.numel() + 1), step, device=expert_ids.device)
    return (roots * roots % prime * expert_ids.flatten()).sum()
