"""Sorted rows times their experts' weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.arithmetic import backward_dtype, without_autocast
from ..engine.options import PRECISIONS, Int8Use, is_unrounded
from ..engine.pack_cache import reused
from ..kernels import (
    Int8Rows,
    Kernels,
    OuterProduct,
    PackedWeights,
    Precision,
    Rows,
    Weights,
    sum_dtype,
)
from ..kernels.flops import counted
from ..torch_support import eager_only, is_counting_flops, will_execute
from .first_order import Saved, first_order, graph_edge


class Product(NamedTuple):
    """rows [R, D] by weights [L, N, D], in `dtype`. Rounding to int8 is passed straight through."""

    kernels: Kernels
    dtype: torch.dtype
    precision: Precision = "float"
    rotate: bool = False
    merges: bool = False  # several weights of one group each, into one GEMM

    @property
    def int8(self) -> Int8Use:
        is_float = self.precision == "float" or is_unrounded(self.dtype)
        return PRECISIONS["float" if is_float else self.precision]

    def operand(self, rows: Tensor) -> Rows:
        return self.kernels.quantize(rows, self.rotate) if self.int8.forward else rows

    def multiply(self, rows: Rows, weights: Weights, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(rows, Int8Rows):
            weights = reused(self.kernels, weights, self.rotate)
        return counted(self.kernels).matmul(rows, weights, offsets, dtype)

    def multiply_each(self, rows: Rows, weights: Sequence[Any], offsets: Tensor) -> list[Tensor]:
        if self.merges and len(weights) > 1 and not is_counting_flops():
            return self.kernels.merged_matmul(rows, [each[0] for each in weights], self.dtype)
        return [self.multiply(rows, each, offsets, self.dtype) for each in weights]

    def backward_dtype(self, rows_dtype: torch.dtype) -> torch.dtype:
        return backward_dtype(self.kernels, self.int8, rows_dtype)

    def input_gradient(
        self, dy: Tensor, weights: Weights, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        operand = self.operand(dy) if self.int8.dgrad else dy
        return self.multiply(operand, weights.mT, offsets, dtype)

    def weight_gradient(self, dy: Tensor, operand: Rows, offsets: Tensor, like: Tensor) -> Tensor:
        """The wgrad, laid out like the weights, so that autograd need not copy it."""
        if isinstance(operand, Int8Rows):
            operand = self.kernels.dequantize(operand, dy.dtype)
        if like.mT.is_contiguous() and not like.is_contiguous():
            return self.weight_gradient(operand, dy, offsets, like.mT).mT
        terms, kernels = [OuterProduct(dy, operand, offsets)], counted(self.kernels)
        if not self.int8.wgrad:
            return kernels.new_weight_gradient(terms, like)
        gradient = like.new_empty(like.shape)
        kernels.int8_weight_gradient(terms, gradient, False, self.rotate)
        return gradient


class GroupedMatmul(torch.autograd.Function):
    """One `Product` for each of several weights. The rows are quantised and kept only once."""

    @staticmethod
    def forward(
        ctx: Any, product: Product, rows: Tensor, offsets: Tensor, *weights: Tensor | PackedWeights
    ) -> tuple[Tensor, ...]:
        ctx.product, ctx.rows_dtype = product, rows.dtype
        ctx.packs = [w if isinstance(w, PackedWeights) else None for w in weights]
        with without_autocast(rows):
            operand = product.operand(rows)
            results = product.multiply_each(operand, weights, offsets)
        kept: tuple[Tensor | None, ...] = None, None, None
        if any(ctx.needs_input_grad[3:]):
            kept = rows, None, None
            if isinstance(operand, Int8Rows):
                kept = operand.values, operand.scales, graph_edge(rows)
        ctx.save_for_backward(
            offsets,
            *kept,
            *(w if isinstance(w, Tensor) else None for w in weights),
        )
        return tuple(results)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        offsets, rows, scales, _, *tensors = saved
        product = ctx.product
        # Every tensor argument has an entry, and a pack has none.
        needed = (will_execute(node) for node, _ in ctx.next_functions)
        wants_rows, _ = next(needed), next(needed)
        wanted = [pack is None and next(needed) for pack in ctx.packs]
        operand = rows if scales is None else Int8Rows(rows, scales, product.rotate)
        dtype = ctx.rows_dtype if len(tensors) == 1 else sum_dtype(ctx.rows_dtype)
        drows, dweights = None, []
        for dy, tensor, pack, wants in zip(gradients, tensors, ctx.packs, wanted, strict=True):
            dy = dy.to(product.backward_dtype(ctx.rows_dtype))
            with without_autocast(dy):
                if wants_rows:
                    weights = tensor if pack is None else pack
                    term = product.input_gradient(dy, weights, offsets, dtype)
                    drows = term if drows is None else drows.add_(term)
                dweights.append(
                    product.weight_gradient(dy, operand, offsets, tensor) if wants else None
                )
        return None, None if drows is None else drows.to(ctx.rows_dtype), None, *dweights
