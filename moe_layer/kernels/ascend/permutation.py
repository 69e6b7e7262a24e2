"""Tokens to sorted rows, and back by the vendor's unpermute."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..int8 import Int8Rows
from ..protocol import Rows
from ..reference import ReferenceKernels
from ..routes import Routes
from .routing import SortedRoutes, counting, init_routing, ones
from .runtime import chip, torch_npu

_MAX_TOP_K = 512
_MAX_SLOTS = 16_777_214


def _fits(num_tokens: int, top_k: int) -> bool:
    return top_k <= _MAX_TOP_K and 0 < num_tokens * top_k <= _MAX_SLOTS


def gather(rows: Rows, places: Tensor | None) -> Rows:
    if places is None:
        return rows
    if isinstance(rows, Tensor):
        return rows.index_select(0, places)
    values, scales = rows.values.index_select(0, places), rows.scales.index_select(0, places)
    return Int8Rows(values, scales, rows.rotated)


def permute(x_TD: Rows, routes: Routes) -> Rows:
    """Each route's token. The operator reads a token once for all its routes, and brings its scale
    along. But it writes a row for every slot, so it serves only routes that have one."""
    if not isinstance(routes, SortedRoutes) or len(routes) < routes.keys_TK.numel():
        return gather(x_TD, routes.tokens)
    keys, groups = routes.keys_TK, routes.groups
    if isinstance(x_TD, Tensor):
        return init_routing(x_TD, keys, groups)[0]
    values, _, _, scales = init_routing(x_TD.values, keys, groups, x_TD.scales)
    return Int8Rows(values, scales, x_TD.rotated)


def places_past(slots_TK: Tensor, rows: int) -> Tensor:
    """From slots to what `unpermute` takes."""
    return slots_TK.where(slots_TK >= 0, rows).int()


def _weights(places_TK: Tensor, probs_TK: Tensor | None) -> Tensor:
    if probs_TK is None:
        return ones(places_TK.numel(), places_TK.device).view(places_TK.shape)
    return probs_TK.float().contiguous()


def unpermute(rows_RD: Tensor, places_TK: Tensor, probs_TK: Tensor | None = None) -> Tensor:
    """[T, D]: each token's weighted rows, summed in fp32 and rounded to their dtype. A place past
    the last row adds nothing."""
    height, width = rows_RD.shape
    if not height or not _fits(*places_TK.shape):
        sums = rows_RD.new_zeros(len(places_TK), width, dtype=torch.float32)
        slots = places_TK.where(places_TK < height, -1)
        ReferenceKernels().sum_rows(rows_RD, slots, probs_TK, sums)
        return sums.to(rows_RD.dtype)
    if chip() == "950":  # whose kernel skips no slot, so the unused ones get a row of zeros
        probs_TK = None if probs_TK is None else probs_TK.where(places_TK < height, 0)
        rows_RD, places_TK = F.pad(rows_RD, (0, 0, 0, 1)), places_TK.clamp(max=height)
    return torch_npu().npu_moe_token_unpermute(
        rows_RD.contiguous(), places_TK.flatten(), _weights(places_TK, probs_TK)
    )


def unpermute_backward(
    dy_TD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, rows_RD: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the probs, in one pass."""
    height = len(rows_RD)
    places = places_past(slots_TK, height).flatten()
    drows, dprobs = torch_npu().npu_moe_token_unpermute_grad(
        rows_RD.contiguous(), dy_TD.contiguous(), places, _weights(slots_TK, probs_TK)
    )
    # The operator does not write the rows that no slot names.
    named = places.new_zeros(height + 1).scatter_(0, places.long(), 1)
    return drows.masked_fill_(named[:height, None] == 0, 0), dprobs.where(slots_TK >= 0, 0)


def has_unpermute_backward(slots_TK: Tensor, height: int) -> bool:
    return height > 0 and _fits(*slots_TK.shape) and chip() != "950"


def weigh_and_dot(gradient_RD: Tensor, rows_RD: Tensor, probs_R: Tensor) -> tuple[Tensor, Tensor]:
    """probs * gradient, and each row's dot product with it in fp32. That is unpermute's gradient
    where each token has one row, so one pass gives both."""
    if not _fits(len(rows_RD), 1):
        return gradient_RD * probs_R[:, None].to(rows_RD.dtype), (
            gradient_RD.float() * rows_RD
        ).sum(1)
    weighted, dots = torch_npu().npu_moe_token_unpermute_grad(
        rows_RD, gradient_RD, counting(len(rows_RD), rows_RD.device), probs_R.float()[:, None]
    )
    return weighted, dots[:, 0]
