"""Tokens out by `npu_moe_distribute_dispatch_v2`, and back by `npu_moe_distribute_combine_v2`.

Both serve forward and backward alike: a route's weight is applied on its expert's rank, so combine
is a plain sum. Every rank makes the same calls, on chunks of one size, and each dispatch is
followed by its combine before the next begins: the vendor documents no other order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ascend.runtime import chip, torch_npu
from ..exchange import Outgoing, Sums
from ..transport import GroupTransport, Handle, then
from .communicator import Communicator
from .limits import Window
from .route_exchange import RouteExchange
from .route_plan import RoutePlan

_PER_TOKEN_INT8 = 2


def has_repeats(expert_ids: Tensor) -> bool:
    """Whether any token names an expert twice."""
    same = (expert_ids[:, :, None] == expert_ids[:, None]).sum(2) > 1
    return bool((same & (expert_ids >= 0)).any())


def _filled(ids_TK: Tensor) -> Tensor:
    """Even masked slots must hold distinct, valid ids. A token's nth unused slot gets the nth id
    below K that the token does not name."""
    candidates = torch.arange(ids_TK.shape[1], device=ids_TK.device)
    free_so_far = (ids_TK[:, :, None] != candidates).all(1).cumsum(1, dtype=torch.int32)
    unused = ids_TK < 0
    nth_unused = unused.cumsum(1, dtype=torch.int32)
    nth_free = (free_so_far[:, None] < nth_unused[:, :, None]).sum(2, dtype=torch.int32)
    return nth_free.where(unused, ids_TK)


class Chunk(NamedTuple):
    """A run of a rank's tokens that the operators take in one call."""

    ids: Tensor  # [tokens, K] int32
    used: Tensor | None  # likewise; None under the hierarchical algorithm, where all are

    @staticmethod
    def all_of(expert_ids: Tensor, window: Window, count: int) -> list["Chunk"]:
        """A mask needs equal batches, so with one the last chunks are padded."""
        ids = expert_ids.int().contiguous()
        if window.hierarchical:
            return [Chunk(each, None) for each in ids.split(window.chunk)]
        ids = F.pad(ids, (0, 0, 0, count * window.chunk - len(ids)), value=-1)
        return list(map(Chunk, _filled(ids).split(window.chunk), (ids >= 0).split(window.chunk)))

    def padded(self, rows: Tensor) -> Tensor:
        missing = len(self.ids) - len(rows)
        return (F.pad(rows, (0, 0, 0, missing)) if missing else rows).contiguous()


class RoundTrip:
    """The dispatch of one chunk, which making this starts, and its combine."""

    def __init__(
        self,
        communicator: Communicator,
        transport: GroupTransport,
        num_experts: int,
        chunk: Chunk,
        values_TH: Tensor,
        dtype: torch.dtype,
    ) -> None:
        if (make_way := communicator.make_way) is not None:
            communicator.make_way = None
            make_way()
        if communicator.awaits_combine:
            raise RuntimeError(
                f"{transport.name}: an earlier dispatch_v2 was never combined, "
                "because its pass failed; this pass cannot use their communicator"
            )
        communicator.awaits_combine = True
        self._communicator, self._chunk, self._dtype = communicator, chunk, dtype
        self._tokens, self._ones = len(values_TH), torch.ones_like(chunk.ids, dtype=torch.float32)
        algorithm = "hierarchy" if communicator.window.hierarchical else "fullmesh"
        self._arguments: dict[str, Any] = {
            "expert_ids": chunk.ids,
            "x_active_mask": chunk.used,
            "group_ep": communicator.name,
            "ep_world_size": transport.size,
            "ep_rank_id": transport.rank,
            "moe_expert_num": num_experts,
            "global_bs": transport.size * communicator.window.chunk,
            "comm_alg": algorithm if chip() == "A2" else "",
        }
        # Dispatch takes no int8, but sends it. Our values are exact in 16 bits and reach +-127, so
        # it quantises them to themselves. Their true scales go with the routes' numbers.
        x = chunk.padded(values_TH.to(dtype))
        arguments = self._arguments | {
            "quant_mode": _PER_TOKEN_INT8 if values_TH.dtype == torch.int8 else 0,
            "expert_scales": self._ones if chip() == "A2" else None,
        }
        self._arriving: Handle[Any] | None = communicator.launch(
            lambda: torch_npu().npu_moe_distribute_dispatch_v2(x, **arguments)
        )

    def wait_dispatch(self, height: int) -> Tensor:
        """Gives the rows that came, once. The host knows that there are `height`."""
        assert self._arriving is not None
        (rows, _, assist, _, counts, _, scales), self._arriving = self._arriving.wait(), None
        self._capacity = rows.shape
        self._arguments |= {
            "assist_info_for_combine": assist,
            "ep_send_counts": counts,
            "expand_scales": scales if chip() == "A2" else None,
        }
        # The buffer is sized for the worst case, and must not be kept for backward.
        return rows[:height].clone()

    def start_combine(self, rows: Tensor | None, probs_TK: Tensor | None = None) -> Handle[Tensor]:
        """Waiting gives each token's sum. Without `rows` it only closes the round trip. The
        hierarchical algorithm takes no probs."""
        buffer = self._ones.new_empty(self._capacity, dtype=self._dtype)
        if rows is not None:
            buffer[: len(rows)] = rows
        self._communicator.awaits_combine = False
        tokens, used, weights = self._tokens, self._chunk.used, self._ones
        if probs_TK is not None and used is not None:
            weights = self._chunk.padded(probs_TK.float()).where(used, 0)
        arguments = self._arguments | {"expert_scales": weights}
        returning = self._communicator.launch(
            lambda: torch_npu().npu_moe_distribute_combine_v2(buffer, **arguments)
        )
        if used is None:
            return returning
        # Nothing is promised for a token without routes.
        return then(returning, lambda y: y[:tokens].where(used[:tokens].any(1, keepdim=True), 0))


@dataclass(frozen=True)
class Distribute:
    """An `ExchangePlan`."""

    schedule = "in_turn"
    carries_own_routes = True
    plan: RoutePlan
    communicator: Communicator
    dtype: torch.dtype
    chunks: list[Chunk]

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> RouteExchange:
        return _Exchange(self, direction, outgoing, sums)


class _Exchange(RouteExchange):
    def __init__(
        self, exchange: Distribute, direction: str, outgoing: Outgoing | None, sums: Sums
    ) -> None:
        super().__init__(exchange.plan, direction, outgoing, sums)
        self._exchange = exchange

    def _span(self, wave: int) -> slice:
        chunk = self._exchange.communicator.window.chunk
        return slice(wave * chunk, (wave + 1) * chunk)

    def start_dispatch(self, wave: int) -> None:
        if wave >= self.waves:
            return
        exchange, transport = self._exchange, self._plan.transport
        experts, values = transport.size * self._plan.sent.shape[2], self._values[self._span(wave)]
        self._trip = RoundTrip(
            exchange.communicator, transport, experts, exchange.chunks[wave], values, exchange.dtype
        )
        exchange.communicator.in_use = True

    def _delivered(self, wave: int) -> Tensor:
        return self._trip.wait_dispatch(self._plan.heights[wave])

    def _send_back(self, wave: int, rows: Tensor | None) -> Handle[Tensor]:
        return self._trip.start_combine(rows)

    def wait_combine(self, leave: int = 0) -> None:
        super().wait_combine(leave)
        self._exchange.communicator.in_use = leave > 0

    def _add(self, wave: int, returned: Tensor, row_sums: Tensor) -> None:
        row_sums[self._span(wave)].add_(returned)
