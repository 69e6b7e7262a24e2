"""The exchange of `batch_invariant`: a row returns for each route, to be summed in k order.

That sum needs all of a token's rows at once. A wave is therefore a run of each rank's tokens with
all their copies, those that stay on the rank too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Routes
from .counts import Plan, Wave
from .exchange import RoundTrip
from .header import Table
from .transport import Transport


@dataclass(frozen=True)
class TokenWave(Wave):
    tokens: slice
    returning: Routes  # the routes of those tokens, sorted by their experts' ranks
    local_experts: int


def token_waves(
    transport: Transport, plan: Plan, expert_ids: Tensor, count: int, max_routes: int | None
) -> list[TokenWave]:
    """`count` waves, or more while any rank could have over `max_routes` in one."""
    whole, local = plan.everything, plan.local_experts
    ranks_TK = expert_ids.long().div(local, rounding_mode="floor")
    if count == 1:
        counts, routes = (
            (whole.send_counts, whole.receive_counts),
            Routes.sort(ranks_TK, transport.size),
        )
        return [TokenWave(whole.copies, *counts, slice(None), routes, local)]
    step, sent, received = _agree_on_waves(transport, plan, ranks_TK, count, max_routes)
    by_wave = whole.copies.order[(whole.copies.tokens // step).argsort(stable=True)]
    waves = []
    for wave, order in enumerate(by_wave.split([*map(sum, sent)])):
        tokens = slice(wave * step, (wave + 1) * step)
        copies = Routes(order, order.new_tensor([0, *accumulate(sent[wave])]), *ranks_TK.shape)
        routes = Routes.sort(ranks_TK[tokens], transport.size)
        waves.append(TokenWave(copies, sent[wave], received[wave], tokens, routes, local))
    return waves


def _agree_on_waves(
    transport: Transport, plan: Plan, ranks_TK: Tensor, count: int, max_routes: int | None
) -> tuple[int, Table, Table]:
    """This rank's tokens per wave, and each wave's copies to and from each rank. Only the sender
    knows how its copies fall into waves, so this takes another exchange of counts."""
    size, copies = transport.size, plan.everything.copies
    tokens_T1, ones = torch.arange(len(ranks_TK), device=ranks_TK.device)[:, None], [1] * size
    copy_ranks = torch.repeat_interleave(copies.offsets.diff())
    while True:
        count = max(1, min(count, plan.most_tokens))
        step = max(1, -(-len(ranks_TK) // count))
        copy_cells = copies.tokens // step * size + copy_ranks
        route_cells = (tokens_T1 // step * size + ranks_TK)[ranks_TK >= 0]
        sent_NW, routes_NW = (
            cells.bincount(minlength=count * size).view(count, size)
            for cells in (copy_cells, route_cells)
        )
        peaks = torch.stack([routes_NW.max(), routes_NW.sum(1).max()]).expand(size, 2)
        rows = torch.cat([peaks, sent_NW.T], dim=1).to(transport.header_device)
        arrived = transport.all_to_all(rows, ones, ones, "count exchange").wait()
        to_one, to_all, *received = arrived.T.tolist()
        fits = max_routes is None or max(sum(to_one), *to_all) <= max_routes
        if fits or count >= plan.most_tokens:
            return step, sent_NW.tolist(), received
        count *= 2


class PerRouteTrip(RoundTrip):
    """Forward's trip over `TokenWave`s. Its first column holds the expert ids. An answer has a row
    for each route to this rank, by copy and then by k."""

    _plans: Sequence[TokenWave]

    def receive(self, wave: int) -> list[Tensor]:
        columns, plan = super().receive(wave), self._plans[wave]
        ranks = columns[0].div(plan.local_experts, rounding_mode="floor")
        before = F.pad((ranks == self._transport.rank).sum(1).cumsum(0), (1, 0))
        self._answers_per_rank = before[[0, *accumulate(plan.receive_counts)]].diff().tolist()
        return columns

    def _counts_back(self, wave: int) -> tuple[list[int], list[int]]:
        return self._answers_per_rank, self._plans[wave].returning.offsets.diff().tolist()

    def _places(self, wave: int) -> tuple[slice, Tensor]:
        return self._plans[wave].tokens, self._plans[wave].returning.slots
