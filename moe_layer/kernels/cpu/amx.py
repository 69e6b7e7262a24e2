"""The CPU kernels with their large GEMMs on torch's matmuls, which reach AMX through oneDNN.

Quantisation and the epilogues stay native, so int8 results keep their bits.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights
from ..protocol import OuterProduct, Rows
from ..reference import rows_by_expert
from ..routes import Routes
from .arguments import as_finished_gemm, as_rows, call
from .kernels import CpuKernels

_TILE_ROWS = 16
# Routers, biases and adapters are thinner, and keep the native kernels' fixed order of sums.
_MIN_WIDTH = 256


def has_amx() -> bool:
    """Whether the CPU has AMX and the OS permits it. Nothing is timed, so like ranks agree."""
    has_tiles = torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()
    return has_tiles and torch.cpu._init_amx()


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*span) for span in pairwise(offsets.tolist()))


def _gathered(rows: Tensor, gather: Tensor | None, span: slice) -> Tensor:
    return rows[span] if gather is None else rows.index_select(0, gather[span])


class AmxKernels(CpuKernels):
    """Gives torch the bf16 and int8 GEMMs that fill AMX tiles. All else stays native."""

    def __init__(self, instruction_set: str) -> None:
        super().__init__(instruction_set)
        self.description = f"cpu ({instruction_set} and AMX)"

    def _suits_amx(self, dtype: torch.dtype, weights: Weights, rows: int) -> bool:
        experts, *widths = weights.shape
        return (
            dtype in (torch.bfloat16, torch.int8)
            and not isinstance(weights, PackedWeights)
            and min(widths) >= _MIN_WIDTH
            and rows >= _TILE_ROWS * experts
        )

    def _torch_gemm(
        self, rows: Rows, weights: Weights, offsets: Tensor, gather: Tensor | None
    ) -> Tensor | None:
        """The grouped GEMM by torch: in fp32 for int8 rows, else in bf16. None if unfit for AMX."""
        values, height = rows.values if isinstance(rows, Int8Rows) else rows, int(offsets[-1])
        if not self._suits_amx(values.dtype, weights, height):
            return None
        assert not isinstance(weights, PackedWeights)
        dtype = torch.float32 if isinstance(rows, Int8Rows) else values.dtype
        out = values.new_empty(height, weights.shape[1], dtype=dtype)
        for expert, span in _groups(offsets):
            if span.start == span.stop:
                continue
            left = _gathered(values, gather, span)
            if isinstance(rows, Int8Rows):
                right = self.quantize(weights[expert], rows.rotated, bf16_scales=True)
                sums = torch._int_mm(left.contiguous(), right.values.T)
                torch.mul(sums, _gathered(rows.scales, gather, span)[:, None], out=out[span])
                out[span] *= right.scales
            else:
                torch.mm(left, weights[expert].to(dtype).T, out=out[span])
        return out

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        keeps_precision = isinstance(rows, Int8Rows) or dtype == torch.bfloat16
        out = self._torch_gemm(rows, weights_LND, offsets, gather_R) if keeps_precision else None
        if out is None:
            return super().matmul(rows, weights_LND, offsets, dtype, gather_R)
        return out.to(dtype)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        if (out := self._torch_gemm(rows_RD, weights_LND, routes.offsets, None)) is None:
            super().matmul_sum(rows_RD, weights_LND, routes, sums_TN)
        elif len(routes) * torch.get_num_threads() < routes.num_tokens:
            # For few rows, a scatter on one thread beats a pass over every token's slots.
            product = as_finished_gemm(out, weights_LND, gated=False)
            arguments = as_rows(rows_RD), product, routes.offsets, routes.tokens, sums_TN
            call(self._native.matmul_sum, *arguments)
        else:
            self.sum_rows(out, routes.slots.sort(1).values, None, sums_TN)  # in expert order

    def _weights_operand(
        self, rows: Rows, weights: Weights, routes: Routes, gated: bool = False
    ) -> Any:
        products = self._torch_gemm(rows, weights, routes.offsets, routes.tokens)
        if products is None:
            return super()._weights_operand(rows, weights, routes, gated)
        return as_finished_gemm(products, weights, gated)

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        dtype = torch.promote_types(terms[0].left.dtype, terms[0].right.dtype)
        rows = sum(int(term.offsets[-1]) for term in terms)
        # Sums that are kept in fp32 must not pass through torch's bf16 result.
        if out_LND[0].dtype != dtype or not self._suits_amx(dtype, out_LND, rows):
            super().weight_gradient(terms, out_LND, accumulate)
            return
        for out, (left, right) in zip(out_LND, rows_by_expert(terms), strict=True):
            if len(left) or not accumulate:
                torch.addmm(out, left.T, right, beta=int(accumulate), out=out)
