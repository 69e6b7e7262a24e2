"""Tokens to sorted rows and back, by the vendor's permute and unpermute."""

import torch.nn.functional as F
from torch import Tensor

from ..int8 import Int8Rows
from ..protocol import Rows
from ..reference import ReferenceKernels
from ..routes import Routes
from .runtime import torch_npu

_MAX_TOP_K = 512
_MAX_SLOTS = 16_777_214


def _fits(num_tokens: int, top_k: int) -> bool:
    return top_k <= _MAX_TOP_K and num_tokens * top_k <= _MAX_SLOTS


def gather(rows: Rows, places: Tensor | None) -> Rows:
    if places is None:
        return rows
    if isinstance(rows, Tensor):
        return rows.index_select(0, places)
    values, scales = rows.values.index_select(0, places), rows.scales.index_select(0, places)
    return Int8Rows(values, scales, rows.rotated)


def permute(x_TD: Rows, routes: Routes) -> Rows:
    """Each route's token. The operator reads a token once for all its routes, but sorts every slot
    anew, so it is left out where few slots are used. Before the 950 it takes no int8."""
    shape = routes.num_tokens, routes.top_k
    if isinstance(x_TD, Int8Rows) or 2 * len(routes) < shape[0] * shape[1] or not _fits(*shape):
        return gather(x_TD, routes.tokens)
    slots = routes.slots
    keys = slots.where(slots >= 0, len(routes)).int()
    return torch_npu().npu_moe_token_permute(x_TD.contiguous(), keys, len(routes))[0]


def add_rows(
    rows_RD: Tensor,
    slots_TK: Tensor,
    probs_TK: Tensor | None,
    sums_TD: Tensor,
    last_is_zero: bool = False,
) -> None:
    """Combine by the vendor's unpermute. That knows no unused slots, so they point at a row of
    zeros. One is appended, at the price of a copy, unless `last_is_zero` promises that the last row
    is zero whenever a slot is unused."""
    if not len(rows_RD) or not slots_TK.numel():
        return
    if not _fits(*slots_TK.shape):
        ReferenceKernels().sum_rows(rows_RD, slots_TK, probs_TK, sums_TD)
        return
    rows = rows_RD.contiguous() if last_is_zero else F.pad(rows_RD, (0, 0, 0, 1)).contiguous()
    used = slots_TK >= 0
    places = slots_TK.where(used, len(rows) - 1).int().flatten()
    probs = used.float() if probs_TK is None else probs_TK.float().where(used, 0)
    sums_TD += torch_npu().npu_moe_token_unpermute(rows, places, probs.contiguous())


def unpermute(rows_RD: Tensor, routes: Routes, sums_TD: Tensor) -> None:
    """Adds each row to its token's sums. It may overwrite the rows."""
    # With a row for every slot, the last row is spare just when some slot is unused.
    whole = len(routes) == routes.num_tokens * routes.top_k
    if whole:
        rows_RD[-1:].masked_fill_(routes.offsets[-1] < len(routes), 0)
    add_rows(rows_RD, routes.slots, None, sums_TD, last_is_zero=whole)
