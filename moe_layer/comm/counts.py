"""The count exchange, and the plan that follows from it.

A token travels once to each rank that holds any of its experts. Such a (token, rank) pair is a
*copy*. Copies are sorted by rank just as routes are by expert, so both are held as `Routes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Routes
from .header import Settings, exchange_headers
from .transport import Transport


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


_GRAD_MODE_OFF = -1


def announce(needs: GradNeeds) -> int:
    """This rank's needs as a number for a header."""
    return int(needs) if torch.is_grad_enabled() else _GRAD_MODE_OFF


def joint_needs(name: str, announced: Sequence[int]) -> GradNeeds:
    """What any rank needs. All must then take part in backward."""
    needs = GradNeeds(reduce(or_, (max(number, 0) for number in announced)))
    if needs and _GRAD_MODE_OFF in announced:
        raise ValueError(
            f"{name}: rank {announced.index(max(announced))} needs gradients, but rank "
            f"{announced.index(_GRAD_MODE_OFF)} runs with gradients disabled"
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


class _Counts(NamedTuple):
    """One rank's numbers in the count exchange. Only the last differs by addressee."""

    needs: int
    fingerprint: int
    routes: int
    own_routes: int
    copies: int
    own_copies: int
    most_copies_to_one: int
    most_routes_to_one: int
    fewest_routes_to_one: int
    tokens: int
    offer: int
    copies_for_you: int


@dataclass(frozen=True)
class Wave:
    """Copies that travel together."""

    copies: Routes
    send_counts: list[int]
    receive_counts: list[int]


@dataclass(frozen=True)
class Plan:
    rank: int
    local_experts: int
    everything: Wave  # with the copies that a rank addresses to itself
    needs: GradNeeds
    traffic: Traffic
    fingerprints: tuple[int, ...]  # of each rank's routing
    most_tokens: int
    fewest_remote_routes: int  # no rank sends fewer to the others, or gets fewer from them
    offered_by_all: bool

    def remote_waves(self, count: int) -> list[Wave]:
        """The copies that leave their rank, with each pair of ranks' share cut evenly."""
        whole = self.everything
        per_rank = whole.copies.order.split(whole.send_counts)

        def span(rank: int, copies: int, wave: int) -> range:
            copies = 0 if rank == self.rank else copies
            return range(copies * wave // count, copies * (wave + 1) // count)

        def cut(wave: int) -> Wave:
            sent = [span(r, copies, wave) for r, copies in enumerate(whole.send_counts)]
            received = [span(r, copies, wave) for r, copies in enumerate(whole.receive_counts)]
            order = torch.cat([o[s.start : s.stop] for o, s in zip(per_rank, sent, strict=True)])
            offsets = order.new_tensor([0, *accumulate(map(len, sent))])
            copies = Routes(order, offsets, whole.copies.num_tokens, whole.copies.top_k)
            return Wave(copies, list(map(len, sent)), list(map(len, received)))

        return [cut(wave) for wave in range(count)]


def agree(
    transport: Transport,
    expert_ids: Tensor,
    local_experts: int,
    needs: GradNeeds,
    settings: Settings,
    offer: bool = False,
) -> Plan:
    """The one blocking step. `expert_ids` [T, K] are global, or -1. `offer` says that this rank
    could use the device's own exchange."""
    size, rank = transport.size, transport.rank
    ranks_TK = expert_ids.long().div(local_experts, rounding_mode="floor").sort(dim=1).values
    routes = torch.bincount(ranks_TK.flatten() + 1, minlength=size + 1)[1:].tolist()
    ranks_TK[:, 1:].masked_fill_(ranks_TK[:, 1:] == ranks_TK[:, :-1], -1)
    copies = Routes.sort(ranks_TK, size)
    sent = copies.offsets.diff().tolist()

    totals = sum(routes), routes[rank], sum(sent), sent[rank], max(sent), max(routes)
    opening = announce(needs), _fingerprint(expert_ids)
    mine = [_Counts(*opening, *totals, min(routes), len(expert_ids), offer, n) for n in sent]
    table = exchange_headers(transport, settings, mine, "count exchange").wait()
    theirs = [_Counts(*row) for row in table]

    traffic = Traffic(
        size,
        sum(c.routes for c in theirs) / size,
        sum(c.own_routes for c in theirs) / size,
        sum(c.copies - c.own_copies for c in theirs) / size,
        max(sum(c.most_copies_to_one for c in theirs), *(c.copies for c in theirs)),
        sum(c.most_routes_to_one for c in theirs),
    )
    fewest = [c.fewest_routes_to_one for c in theirs]
    return Plan(
        rank,
        local_experts,
        Wave(copies, sent, [c.copies_for_you for c in theirs]),
        joint_needs(transport.name, [c.needs for c in theirs]),
        traffic,
        tuple(c.fingerprint for c in theirs),
        max(c.tokens for c in theirs),
        min(sum(fewest) - max(fewest), *(c.routes - c.own_routes for c in theirs)),
        all(c.offer for c in theirs),
    )


class WayBack(NamedTuple):
    """Two sums with a transfer between them. Each table gives the rows to add up, or -1."""

    leaving: Tensor  # for each row that is sent, from the experts' rows
    send_counts: list[int]
    receive_counts: list[int]
    arriving: Tensor  # for each token, from the rows that were received


def way_back(plan: Plan, routes: Routes, expert_ids: Tensor, per_route: bool) -> WayBack:
    """For the `routes` of the received copies. One row returns per copy, or else per route: more
    bytes, but a token's sum then keeps its k order at any group size."""
    wave = plan.everything
    if not per_route:
        return WayBack(routes.slots, wave.receive_counts, wave.send_counts, wave.copies.slots)
    places, rows = routes.order.sort()
    first_places = places.new_tensor([0, *accumulate(wave.receive_counts)]) * routes.top_k
    send_counts = torch.searchsorted(places, first_places).diff().tolist()
    ranks_TK = expert_ids.div(plan.local_experts, rounding_mode="floor")
    by_rank = Routes.sort(ranks_TK, len(send_counts))
    return WayBack(rows[:, None], send_counts, by_rank.offsets.diff().tolist(), by_rank.slots)


def _fingerprint(expert_ids: Tensor) -> int:
    """A hash of the ids and their places, modulo a prime."""
    prime = 2**31 - 1
    places = torch.arange(1, expert_ids.numel() + 1, device=expert_ids.device)
    weights = (places * 48271 % prime).square_() % prime
    return int((weights * (expert_ids.flatten() + 2) % prime).sum())
