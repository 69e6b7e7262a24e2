"""Ascend's kernels under `batch_invariant`.

The usual ones rotate by a float matmul and sum by the vendor's unpermute, and neither promises a
row the same bits in every shape. Here both are the reference's elementwise steps.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights
from ..protocol import Rows
from ..reference import ReferenceKernels
from ..routes import Routes
from .kernels import AscendKernels

_REFERENCE = ReferenceKernels()


class InvariantKernels(AscendKernels):
    """Keeps the NPU's exact int8 GEMM, but quantises and combines as the reference does."""

    def __init__(self) -> None:
        super().__init__()
        self.description += ", invariant"

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        return _REFERENCE.quantize(x_TD, rotate)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        return replace(_REFERENCE.pack(weights_LND, rotate, gated), layout=self.description)

    def _weights_operand(self, weights: Weights, rows: Rows) -> Weights:
        if isinstance(rows, Tensor) or isinstance(weights, PackedWeights):
            return weights
        return self.pack(weights, rows.rotated, False)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        _REFERENCE.sum_rows(rows_RD, slots_TK, probs_TK, sums_TD)

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        return super().matmul(
            rows, self._weights_operand(weights_LND, rows), offsets, dtype, gather_R
        )

    def _project(self, x_TD: Rows, weights_LND: Weights, routes: Routes) -> Tensor:
        return super()._project(x_TD, self._weights_operand(weights_LND, x_TD), routes)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        super().matmul_sum(rows_RD, self._weights_operand(weights_LND, rows_RD), routes, sums_TN)
