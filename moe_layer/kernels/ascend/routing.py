"""Choosing, counting and sorting routes on the AI cores.

On A2 and A3, CANN leaves integer sorts, `searchsorted`, and most int64 scatters, divisions and
running sums to the AI CPU, a few Arm cores that are many times slower. So keys here are floats,
and indices are int32, including the `order` of the routes.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from ..routes import Routes
from .runtime import torch_npu

_MAX_EXPERTS = 10_240
_MAX_SLOTS = 1 << 24


@lru_cache(maxsize=32)
def _constant(size: int, counts: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (torch.arange if counts else torch.ones)(size, dtype=dtype, device=device)


def counting(size: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """0 to size - 1, without a launch. It is shared, and must not be written."""
    return _constant(1 << size.bit_length(), True, dtype, device)[:size]


def ones(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Shared, like `counting`."""
    return _constant(1 << size.bit_length(), False, dtype, device)[:size]


def top_k(scores_TE: Tensor, k: int) -> Tensor:
    """A stable sort, since `topk` breaks ties as it likes. Adding 0 makes -0 equal to it."""
    if scores_TE.shape[1] == 1:
        return torch.zeros_like(scores_TE, dtype=torch.int64)
    keys = scores_TE.nan_to_num(torch.inf, torch.inf, -torch.inf).add_(0.0)
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()


def count_routes(expert_ids: Tensor, num_experts: int) -> Tensor:
    ids = expert_ids.flatten() + 1
    counts = ids.new_zeros(num_experts + 1, dtype=torch.int32)
    return counts.index_add_(0, ids, ones(len(ids), ids.device, torch.int32))[1:].long()


def init_routing(
    x_TD: Tensor, keys_TK: Tensor, groups: int, scales_T: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens sorted by key, each slot's row, where each group ends, and the sorted scales."""
    return torch_npu().npu_moe_init_routing_v2(
        x_TD.contiguous(),
        keys_TK,
        scale=None if scales_T is None else scales_T.contiguous(),
        expert_num=groups,
        active_expert_range=[0, groups],
        expert_tokens_num_flag=True,
    )


@dataclass
class _Inverse:
    """The row of each slot, in the whole `order` that the vendor's sort gave. It is kept on that
    order's storage, where a part of the routes finds it, and so does backward."""

    rows_TK: Tensor
    first_spare_row: Tensor | None  # None once the routes have no spare rows

    @cached_property
    def live_rows_TK(self) -> Tensor:
        """With a number past all rows for each unused slot."""
        rows = self.rows_TK
        if self.first_spare_row is None:
            return rows
        return rows.where(rows < self.first_spare_row, rows.numel())


def _inverse_of(routes: Routes) -> _Inverse | None:
    """None for an order that has been copied, as by a hook that offloads saved tensors."""
    return vars(routes.order.untyped_storage()).get("inverse")


@dataclass(frozen=True)
class SortedRoutes(Routes):
    """As the vendor's sort gave them, which takes unused slots for one more expert's."""

    keys_TK: Tensor = field(kw_only=True)  # int32
    groups: int = field(kw_only=True)  # that the keys count, whatever becomes of the offsets

    def without_spare_rows(self, rows: int) -> "SortedRoutes":
        if inverse := _inverse_of(self):
            inverse.first_spare_row = None
        return replace(self, order=self.order[:rows])

    @cached_property
    def slots(self) -> Tensor:
        places = places_of(self)
        return places.where(places < len(self), -1)


def sort_routes(expert_ids: Tensor, num_experts: int) -> Routes:
    """With spare rows. The operator's tokens are the bytes of the slots' own numbers, so its sorted
    tokens are the order."""
    slots, groups, device = expert_ids.numel(), num_experts + 1, expert_ids.device
    if not 0 < slots <= _MAX_SLOTS or groups > _MAX_EXPERTS:
        return Routes.sort(expert_ids, num_experts, spare=True)
    keys = expert_ids.clamp(-1, num_experts).int().remainder_(groups).contiguous()
    numbers = counting(slots, device).view(torch.int8).view(slots, -1)
    order, rows, ends, _ = init_routing(numbers, keys.view(-1, 1), groups)
    vars(order.untyped_storage())["inverse"] = _Inverse(rows.view(keys.shape), ends[-2])
    offsets = torch.cat([counting(1, device, torch.int64), ends[:-1]])
    return SortedRoutes(
        order.view(torch.int32)[:, 0],
        offsets,
        len(keys),
        keys.shape[1],
        keys_TK=keys,
        groups=groups,
    )


def _unless_spare(routes: Routes, values_R: Tensor, otherwise: int) -> Tensor:
    if (inverse := _inverse_of(routes)) and inverse.first_spare_row is None:
        return values_R
    return values_R.where(counting(len(routes), values_R.device) < routes.offsets[-1], otherwise)


def knows_every_slot(routes: Routes) -> bool:
    """Whether each slot has a row, perhaps a spare one, and the sort has told which."""
    return len(routes) == routes.num_tokens * routes.top_k and _inverse_of(routes) is not None


def places_of(routes: Routes) -> Tensor:
    """[T, K] int32: `routes.slots`, but an unused slot points somewhere past the last row."""
    height, slots = len(routes), routes.num_tokens * routes.top_k
    if (inverse := _inverse_of(routes)) is None:
        rows = _unless_spare(routes, counting(height, routes.order.device), height)
        places = rows.new_full((slots,), height).scatter_(0, routes.order.long(), rows)
        return places.view(routes.num_tokens, routes.top_k)
    rows = inverse.live_rows_TK
    if first := int(routes.order.storage_offset()):  # the rows of earlier parts wrap around
        rows = (rows - first).remainder_(slots)
    return rows


def put(routes: Routes, table_TK: Tensor, values_R: Tensor) -> None:
    table_TK.view(-1).scatter_(0, routes.order.long(), _unless_spare(routes, values_R, 0))


def over_capacity(expert_ids: Tensor, capacity: Tensor, num_experts: int) -> Tensor:
    routes = sort_routes(expert_ids, num_experts)
    firsts = routes.offsets.index_select(0, expert_ids.clamp(min=0).flatten())
    return (routes.slots - firsts.view(expert_ids.shape) >= capacity) & (expert_ids >= 0)


def expert_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """[R]. Spare rows get the last expert."""
    return (counting(rows, offsets.device)[:, None] >= offsets[1:-1]).sum(1)
