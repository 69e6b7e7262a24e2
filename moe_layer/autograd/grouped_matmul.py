"""Sorted rows times their experts' weights."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..kernels import Int8Rows, Kernels, OuterProduct
from .split import without_autocast


class GroupedMatmul(torch.autograd.Function):
    """rows [R, D] by weights [L, N, D], in `dtype`. Rounding to int8 is passed straight through."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor,
        offsets: Tensor,
        kernels: Kernels,
        dtype: torch.dtype,
        int8: bool,
        rotate: bool,
    ) -> Tensor:
        ctx.kernels, ctx.rows_dtype, ctx.rotate = kernels, rows.dtype, rotate
        ctx.backward_dtype = kernels.int8_backward_dtype(rows.dtype) if int8 else rows.dtype
        with without_autocast(rows):
            operand = kernels.quantize(rows, rotate) if int8 else rows
            product = kernels.matmul(operand, weights, offsets, dtype)
        kept = (operand.values, operand.scales) if isinstance(operand, Int8Rows) else (rows, None)
        ctx.save_for_backward(
            weights, offsets, *(kept if ctx.needs_input_grad[1] else (None, None))
        )
        return product

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weights, offsets, rows, scales = ctx.saved_tensors
        kernels, dy = ctx.kernels, dy.to(ctx.backward_dtype)
        drows = dweights = None
        with without_autocast(dy):
            if ctx.needs_input_grad[0]:
                drows = kernels.matmul(dy, weights.mT, offsets, ctx.rows_dtype)
            if rows is not None:
                if scales is not None:
                    rows = kernels.dequantize(Int8Rows(rows, scales, ctx.rotate), dy.dtype)
                dweights = weights.new_empty(weights.shape)
                kernels.weight_gradient([OuterProduct(dy, rows, offsets)], dweights, False)
        return drows, dweights, None, None, None, None, None
