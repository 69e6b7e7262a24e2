"""Tokens out by `npu_moe_distribute_dispatch_v2`, and back by `npu_moe_distribute_combine_v2`.

Both serve forward and backward alike: a route's weight is applied on its expert's rank, so combine
is a plain sum. Every rank makes the same calls, on chunks of one size, and each dispatch is
followed by its combine before the next begins: the vendor documents no other order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ascend.runtime import chip, torch_npu
from ..exchange import Outgoing, Sums
from ..transport import Handle
from .communicator import Communicator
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
    free_so_far = (ids_TK[:, :, None] != candidates).all(1).cumsum(1)
    unused = ids_TK < 0
    nth_free = (free_so_far[:, None] < unused.cumsum(1)[:, :, None]).sum(2)
    return nth_free.where(unused, ids_TK).int()


@dataclass(frozen=True)
class Distribute:
    """An `ExchangePlan`."""

    schedule = "in_turn"
    carries_own_routes = True
    plan: RoutePlan
    communicator: Communicator
    dtype: torch.dtype
    ids: Tensor  # [chunks, chunk, K]
    used: Tensor  # likewise

    @staticmethod
    def of(
        plan: RoutePlan, communicator: Communicator, dtype: torch.dtype, expert_ids: Tensor
    ) -> "Distribute":
        shape = len(plan.offsets), communicator.chunk, expert_ids.shape[1]
        ids = F.pad(expert_ids, (0, 0, 0, shape[0] * shape[1] - len(expert_ids)), value=-1)
        ids = ids.contiguous()
        return Distribute(plan, communicator, dtype, _filled(ids).view(shape), ids.view(shape) >= 0)

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> RouteExchange:
        return _Exchange(self, direction, outgoing, sums)


class _Exchange(RouteExchange):
    def __init__(
        self, exchange: Distribute, direction: str, outgoing: Outgoing | None, sums: Sums
    ) -> None:
        super().__init__(exchange.plan, direction, outgoing, sums)
        self._exchange = exchange

    def _span(self, wave: int) -> slice:
        chunk = self._exchange.communicator.chunk
        return slice(wave * chunk, (wave + 1) * chunk)

    def _common(self, wave: int) -> dict[str, Any]:
        """The arguments that a dispatch and its combine share."""
        exchange, transport = self._exchange, self._plan.transport
        ids = exchange.ids[wave]
        return {
            "expert_ids": ids,
            "expert_scales": torch.ones_like(ids, dtype=torch.float32),
            "x_active_mask": exchange.used[wave],
            "group_ep": exchange.communicator.name,
            "ep_world_size": transport.size,
            "ep_rank_id": transport.rank,
            "moe_expert_num": transport.size * self._plan.sent.shape[2],
            "global_bs": transport.size * len(ids),
            "comm_alg": "fullmesh" if chip() == "A2" else "",
        }

    def start_dispatch(self, wave: int) -> None:
        if wave >= self.waves:
            return
        communicator = self._exchange.communicator
        if communicator.awaits_combine:
            raise RuntimeError(
                f"{self._plan.transport.name}: an earlier dispatch_v2 was never combined, "
                "because its pass failed; this pass cannot use their communicator"
            )
        communicator.in_use = communicator.awaits_combine = True
        # Dispatch takes no int8, but sends it. Our values are exact in 16 bits and reach +-127, so
        # it quantises them to themselves. Their true scales go with the routes' numbers.
        x = self._values[self._span(wave)].to(self._exchange.dtype)
        x = F.pad(x, (0, 0, 0, communicator.chunk - len(x))).contiguous()
        common, mode = self._common(wave), _PER_TOKEN_INT8 if self._int8 else 0
        self._arguments = common
        self._arriving = communicator.launch(
            lambda: torch_npu().npu_moe_distribute_dispatch_v2(x, quant_mode=mode, **common)
        )

    def _delivered(self, wave: int) -> Tensor:
        rows, _, assist, _, counts, _, scales = self._arriving.wait()
        del self._arriving
        self._capacity = rows.shape
        self._arguments = self._arguments | {
            "assist_info_for_combine": assist,
            "ep_send_counts": counts,
            "expand_scales": scales if chip() == "A2" else None,
        }
        # The buffer is sized for the worst case, and must not be kept for backward.
        return rows[: self._plan.heights[wave]].clone()

    def _send_back(self, wave: int, rows: Tensor | None) -> Handle[Tensor]:
        communicator, arguments = self._exchange.communicator, self._arguments
        buffer = self._values.new_empty(self._capacity, dtype=self._exchange.dtype)
        buffer[: self._plan.heights[wave]] = 0 if rows is None else rows
        communicator.awaits_combine = False
        return communicator.launch(
            lambda: torch_npu().npu_moe_distribute_combine_v2(buffer, **arguments)
        )

    def wait_combine(self, leave: int = 0) -> None:
        super().wait_combine(leave)
        self._exchange.communicator.in_use = leave > 0

    def _add(self, wave: int, returned: Tensor, row_sums: Tensor) -> None:
        sums = row_sums[self._span(wave)]
        # Nothing is promised for a token without routes.
        routed = self._exchange.used[wave, : len(sums)].any(1, keepdim=True)
        sums += returned[: len(sums)].where(routed, 0)
