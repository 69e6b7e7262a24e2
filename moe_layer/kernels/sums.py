"""The sums of a combine: each token's rows, added in `sum_dtype` and rounded once."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .int8 import Rows
from .matrices import Weights
from .routes import Routes

ALL_TOKENS = slice(None)


class SumKernels(Protocol):
    """The part of `Kernels` that sums use."""

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None: ...

    def matmul(
        self, rows: Rows, weights_LND: Weights, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor: ...

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None: ...


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The accumulators' dtype, for operands of this one."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def summed_rows(kernels: SumKernels, rows: Tensor, slots: Tensor, probs: Tensor | None) -> Tensor:
    """`sum_rows`, starting from zero and rounded to the rows' dtype."""
    sums = rows.new_zeros(len(slots), rows.shape[1], dtype=sum_dtype(rows.dtype))
    kernels.sum_rows(rows, slots, probs, sums)
    return sums.to(rows.dtype)


def sum_rows_backward(
    kernels: SumKernels,
    dy: Tensor,
    slots: Tensor,
    probs: Tensor | None,
    height: int | None,
    rows: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """`Kernels.sum_rows_backward`, by `sum_rows` itself and plain torch."""
    drows = dprobs = None
    if height is not None:
        # Unused slots all point at one more row, which is cut off.
        places = torch.arange(slots.numel(), device=slots.device)
        order = places.new_full((height + 1,), -1).index_put_((slots.flatten(),), places)[:-1]
        tokens = order.div(slots.shape[1], rounding_mode="floor")
        weights = None if probs is None or not len(dy) else probs.flatten()[order, None]
        drows = summed_rows(kernels, dy, tokens[:, None], weights)
    if rows is not None and probs is not None:
        dprobs, wide = torch.zeros_like(probs), dy.to(probs.dtype)
        for k, column in enumerate(slots.T if len(rows) else ()):
            dprobs[:, k] = (rows[column] * wide).sum(1).where(column >= 0, 0)
    return drows, dprobs


class TokenSums:
    """[T, D] sums, whose result has the device and the dtype of `like`.

    These add each term to accumulators as it comes. A back end's own may instead hold its terms,
    up to `max_held_bytes`, and write only the result. So a term must not change once it is added.
    """

    max_held_bytes: int | None = None

    def __init__(self, kernels: SumKernels, like: Tensor, tokens: int, width: int) -> None:
        self.shape, self.dtype, self.device = (tokens, width), like.dtype, like.device
        self._kernels = kernels
        self._accumulators: Tensor | None = None

    def reserve(self) -> None:
        """Takes the memory now, for a caller that could not report a failure later."""
        self.accumulators()

    def accumulators(self) -> Tensor:
        """The sums so far, to which the caller may add."""
        if self._accumulators is None:
            wide = sum_dtype(self.dtype)
            self._accumulators = torch.zeros(self.shape, dtype=wide, device=self.device)
        return self._accumulators

    def add_rows(self, rows_RD: Tensor, routes: Routes, tokens: slice = ALL_TOKENS) -> None:
        """Adds each row to its token, in k order. The routes are those of the run `tokens`."""
        self._kernels.sum_rows(rows_RD, routes.slots, None, self.accumulators()[tokens])

    def add_products(
        self,
        kernels: SumKernels,
        products: Sequence[tuple[Rows, Weights]],
        routes: Routes,
        tokens: slice = ALL_TOKENS,
    ) -> None:
        """`add_rows` for the results of grouped GEMMs, which these `kernels` make."""
        for rows, weights in products:
            kernels.matmul_sum(rows, weights, routes, self.accumulators()[tokens])

    def result(self) -> Tensor:
        """Nothing may be added afterwards."""
        return self.accumulators().to(self.dtype)

    def write(self, out_TD: Tensor) -> None:
        """`result`, into a buffer of the caller's."""
        out_TD.copy_(self.accumulators())
