"""Copying tokens to sorted rows, and summing rows back into tokens. Each is the other's gradient.

`slots` [T, K] holds the row of each of a token's routes, or -1. No row appears in it twice.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels import Kernels, sum_dtype
from ..torch_support import eager_only
from .first_order import Saved, first_order


def _sum(kernels: Kernels, rows: Tensor, slots: Tensor, probs: Tensor | None) -> Tensor:
    sums = rows.new_zeros(len(slots), rows.shape[1], dtype=sum_dtype(rows.dtype))
    kernels.sum_rows(rows, slots, probs, sums)
    return sums.to(rows.dtype)


class Permute(torch.autograd.Function):
    """Row r is x[tokens[r]]."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(slots)
        return x.index_select(0, tokens)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, drows: Tensor) -> tuple[None, Tensor, None, None]:
        (slots,) = saved
        return None, _sum(ctx.kernels, drows, slots, None), None, None


class Unpermute(torch.autograd.Function):
    """Token t is the sum over k of probs[t, k] * rows[slots[t, k]], with probs in `sum_dtype`."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, rows: Tensor, slots: Tensor, probs: Tensor | None
    ) -> Tensor:
        ctx.kernels, ctx.height = kernels, len(rows)
        ctx.save_for_backward(rows if ctx.needs_input_grad[3] else None, slots, probs)
        return _sum(kernels, rows, slots, probs)

    @staticmethod
    @eager_only
    @first_order
    def backward(
        ctx: Any, saved: Saved, dy: Tensor
    ) -> tuple[None, Tensor | None, None, Tensor | None]:
        rows, slots, probs = saved
        drows = dprobs = None
        if ctx.needs_input_grad[1]:
            # Unused slots all point at one more row, which is cut off.
            places = torch.arange(slots.numel(), device=slots.device)
            order = slots.new_full((ctx.height + 1,), -1)
            order = order.index_put_((slots.flatten(),), places)[:-1]
            tokens = order.div(slots.shape[1], rounding_mode="floor")
            weights = None if probs is None or not len(dy) else probs.flatten()[order, None]
            drows = _sum(ctx.kernels, dy, tokens[:, None], weights)
        if rows is not None:
            dprobs, wide = torch.zeros_like(probs), dy.to(probs.dtype)
            for k, column in enumerate(slots.T if len(rows) else ()):
                dprobs[:, k] = (rows[column] * wide).sum(1).where(column >= 0, 0)
        return None, drows, None, dprobs
