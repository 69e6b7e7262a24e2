"""Choosing the loans of one call, and sending routes to the experts that are lent.

A *loan* gives a rank a copy of another's expert, and some of that expert's routes. Every rank plans
from the same integers, so all make the same loans. The ids are then renamed: each rank has L slots
for its own experts, followed by slots for borrowed ones, and the exchange sees an ordinary layer.
"""

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.header import on_host
from ..kernels import Kernels

_GOLDEN_SECTION = 0.618


class Loan(NamedTuple):
    expert: int  # a global id
    borrower: int
    routes: int


def plan_loans(
    loads_E: Sequence[int], ranks: int, slots: int, price: int, ranks_per_node: int | None = None
) -> tuple[list[Loan], int]:
    """The loans for experts with so many routes, and the cost of the busiest rank after them.

    A rank's cost is its routes, plus `price` for each loan that it gives or takes. It takes at most
    `slots`, and only from its own node.
    """
    node_size = ranks_per_node or ranks
    loans, greatest, tried = _level(loads_E, ranks, slots, price, node_size, margin=price)
    # Every loan raises the mean. The first attempt shows by how much, so a second can aim better.
    margin = 2 * price * tried // ranks + price // 2
    others, other_greatest, _ = _level(loads_E, ranks, slots, price, node_size, margin)
    return (others, other_greatest) if other_greatest < greatest else (loans, greatest)


def _level(
    loads_E: Sequence[int], ranks: int, slots: int, price: int, node_size: int, margin: int
) -> tuple[list[Loan], int, int]:
    """Aims to bring each rank's cost to `margin` above its node's mean. The costliest rank lends
    its heaviest expert to the cheapest of its node, again and again. Gives as many of those loans
    as lower the greatest cost, that cost, and the number of loans that were tried."""
    experts = len(loads_E) // ranks
    left = [list(loads_E[first : first + experts]) for first in range(0, len(loads_E), experts)]
    costs, nodes = list(map(sum, left)), range(0, ranks, node_size)
    aims = [sum(costs[first : first + node_size]) // node_size + margin for first in nodes]
    # Heaps. The borrowers' are one for each node, with the slots that each has taken.
    owners = sorted((-cost, rank) for rank, cost in enumerate(costs))
    borrowers = [sorted((costs[r], r, 0) for r in range(f, f + node_size)) for f in nodes]
    loans: list[Loan] = []
    kept, lowest, costliest_borrower = 0, max(costs), 0
    while True:
        greatest, owner = -owners[0][0], owners[0][1]
        if max(greatest, costliest_borrower) < lowest:
            kept, lowest = len(loans), max(greatest, costliest_borrower)
        aim, offers, held = aims[owner // node_size], borrowers[owner // node_size], left[owner]
        (cheapest, borrower, taken), heaviest = offers[0] if offers else (aim, 0, 0), max(held)
        routes = min(heaviest, greatest + price - aim, aim - price - cheapest)
        if routes <= price:
            return loans[:kept], lowest, len(loans)
        expert, cost = held.index(heaviest), cheapest + routes + price
        loans.append(Loan(owner * experts + expert, borrower, routes))
        held[expert] -= routes
        heapq.heapreplace(owners, (routes - price - greatest, owner))
        costliest_borrower = max(costliest_borrower, cost)
        if taken + 1 < slots:
            heapq.heapreplace(offers, (cost, borrower, taken + 1))
        else:
            heapq.heappop(offers)


class Loans(NamedTuple):
    """One rank's view of a call's loans."""

    expert_ids: Tensor  # [T, K], renamed
    slots: int  # of each rank, for its own experts and for borrowed ones
    lent: list[int]  # the local experts that this rank sends, in the order of their borrowers
    lent_counts: list[int]  # to each rank
    borrowed_counts: list[int]  # from each rank, which is the order of the slots
    own_routes: int  # of this rank's tokens, that it computes itself
    own_borrowed_routes: int  # those of them that go to a borrowed expert
    routes_computed: int  # by this rank
    most_routes: int  # no rank computes more
    moved_routes: int  # of all loans together


def apply_loans(
    kernels: Kernels, loans: Sequence[Loan], rank: int, counts_WE: Tensor, expert_ids: Tensor
) -> Loans:
    """`counts_WE` is on the host, and has each rank's routes to each expert."""
    ranks, experts = len(counts_WE), counts_WE.shape[1] // len(counts_WE)
    computed = counts_WE.sum(0).view(ranks, experts).sum(1).tolist()
    lent_counts, borrowed_counts, taken = [0] * ranks, [0] * ranks, [0] * ranks
    by_expert: dict[int, list[tuple[Loan, int]]] = {}  # with each loan's slot at its borrower
    for loan in sorted(loans):
        owner = loan.expert // experts
        by_expert.setdefault(loan.expert, []).append((loan, experts + taken[loan.borrower]))
        taken[loan.borrower] += 1
        computed[owner] -= loan.routes
        computed[loan.borrower] += loan.routes
        lent_counts[loan.borrower] += owner == rank
        borrowed_counts[owner] += loan.borrower == rank
    slots = experts + max(taken)

    own_counts = counts_WE[rank].tolist()
    runs: list[tuple[int, int]] = []  # of this rank's routes: a new id, and how many take it
    for expert, count in enumerate(own_counts):
        owner, local = divmod(expert, experts)
        if theirs := by_expert.get(expert):
            shares = _shares(
                [loan for loan, _ in theirs], counts_WE[:, expert].tolist(), owner, rank
            )
            new_ids = (loan.borrower * slots + slot for loan, slot in theirs)
            runs += zip(new_ids, shares, strict=True)
            count -= sum(shares)
        runs.append((owner * slots + local, count))

    given = sorted((loan.borrower, loan.expert) for loan in loans if loan.expert // experts == rank)
    staying = [(new_id % slots, count) for new_id, count in runs if new_id // slots == rank]
    return Loans(
        _renamed(kernels, expert_ids, own_counts, runs),
        slots,
        [expert % experts for _, expert in given],
        lent_counts,
        borrowed_counts,
        sum(count for _, count in staying),
        sum(count for slot, count in staying if slot >= experts),
        computed[rank],
        max(computed),
        sum(loan.routes for loan in loans),
    )


def _shares(loans: Sequence[Loan], counts_W: list[int], owner: int, rank: int) -> list[int]:
    """How many of `rank`'s routes to one expert go to each of its loans.

    A borrower's own routes are moved first, since they then skip the wire. The rest come from the
    ranks in turn, and last from the owner, whose routes would otherwise have skipped it.
    """
    own = [min(loan.routes, counts_W[loan.borrower]) for loan in loans]
    for loan, count in zip(loans, own, strict=True):
        counts_W[loan.borrower] -= count
    turns, turn = counts_W[owner + 1 :] + counts_W[: owner + 1], (rank - owner - 1) % len(counts_W)
    first, last = sum(turns[:turn]), sum(turns[: turn + 1])
    shares, start = [], 0
    for loan, count in zip(loans, own, strict=True):
        end = start + loan.routes - count
        shares.append(max(0, min(end, last) - max(start, first)) + count * (loan.borrower == rank))
        start = end
    return shares


def _renamed(
    kernels: Kernels, expert_ids: Tensor, counts_E: list[int], runs: list[tuple[int, int]]
) -> Tensor:
    """`runs` cut the routes, sorted by expert, into those of each new id.

    An expert's routes are shuffled first, by a stride, so that every run draws on all of the
    tokens. Otherwise a loan would relieve only some of the waves.
    """
    new_ids, sizes = zip(*runs, strict=True)
    by_expert = (
        [0, *accumulate(counts_E[:-1])],
        [max(n, 1) for n in counts_E],
        map(_stride, counts_E),
    )
    tables = [number for table in (*by_expert, new_ids, accumulate(sizes)) for number in table]
    uploaded = on_host(tables).to(expert_ids.device, non_blocking=True)
    table_3E, new_ids_N, ends_N = uploaded.split([3 * len(counts_E), len(runs), len(runs)])
    starts, counts, strides = table_3E.view(3, -1)[:, expert_ids.long().clamp(min=0)]
    rows = kernels.sort_routes(expert_ids, len(counts_E), spare=True).slots
    shuffled = starts + (rows - starts) * strides % counts
    run = torch.searchsorted(ends_N, shuffled.contiguous(), right=True).clamp_(max=len(runs) - 1)
    return new_ids_N[run].where(expert_ids >= 0, -1)


def _stride(count: int) -> int:
    """One that visits each of `count` places once, and spreads any run of its steps evenly."""
    stride = max(1, round(count * _GOLDEN_SECTION))
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride
