"""Copying tokens to sorted rows, and summing rows back into tokens. Each is the other's gradient.

`slots` [T, K] holds the row of each of a token's routes, or -1. No row appears in it twice.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels import Kernels
from ..kernels.sums import summed_rows
from ..torch_support import eager_only
from .first_order import Saved, first_order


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
        return None, summed_rows(ctx.kernels, drows, slots, None), None, None


class Unpermute(torch.autograd.Function):
    """Token t is the sum over k of probs[t, k] * rows[slots[t, k]], with probs in `sum_dtype`."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, rows: Tensor, slots: Tensor, probs: Tensor | None
    ) -> Tensor:
        ctx.kernels, ctx.height = kernels, len(rows)
        ctx.save_for_backward(rows if ctx.needs_input_grad[3] else None, slots, probs)
        return summed_rows(kernels, rows, slots, probs)

    @staticmethod
    @eager_only
    @first_order
    def backward(
        ctx: Any, saved: Saved, dy: Tensor
    ) -> tuple[None, Tensor | None, None, Tensor | None]:
        rows, slots, probs = saved
        height = ctx.height if ctx.needs_input_grad[1] else None
        drows, dprobs = ctx.kernels.sum_rows_backward(dy, slots, probs, height, rows)
        return None, drows, None, dprobs
