"""The kernel protocol on torch_npu's operators.

The operators round each result to its own dtype. With 16-bit weights that dtype has 16 bits; with
fp32 weights, int8 products and sums of rows are kept in fp32, at some cost in speed.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights, shape_proxy, store_sums
from ..protocol import Kernels, OuterProduct, Rows
from ..reference import ReferenceKernels, saved_z
from ..routes import Routes
from . import grouped, permutation, quantization, runtime

_SWIGLU = Activation.named("swiglu")
_REFERENCE = ReferenceKernels()


def _activated(activation: Activation, z: Tensor) -> Tensor:
    if activation == _SWIGLU:
        return runtime.torch_npu().npu_swiglu(z)
    return activation(z.float()).to(z.dtype)


def _activation_backward(activation: Activation, z: Tensor, gradient: Tensor) -> Tensor:
    if activation == _SWIGLU:
        return runtime.torch_npu().npu_swiglu_backward(gradient, z)
    return activation.backward(z.float(), gradient.float()).to(z.dtype)


def _operands(term: OuterProduct) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(term.left.dtype, term.right.dtype)
    left, right = (
        (rows if places is None else rows.index_select(0, places)).to(dtype).contiguous()
        for rows, places in ((term.left, term.left_gather), (term.right, term.right_gather))
    )
    return left, right, term.offsets


def _gemm(rows: Rows, weights: Weights, offsets: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The grouped GEMM, in `dtype` or wider. Without one, the result has the dtype of floating
    rows, or for int8 rows is as wide as the weights."""
    height = len(rows if isinstance(rows, Tensor) else rows.values)
    if isinstance(rows, Tensor):
        dtype = torch.promote_types(rows.dtype, dtype or rows.dtype)
    else:
        dtype = quantization.working_dtype(dtype or shape_proxy(weights).dtype)
    if not height:
        return offsets.new_empty(0, weights.shape[1], dtype=dtype)
    if not grouped.fits(weights.shape):
        live = _REFERENCE.matmul(rows, weights, offsets, dtype)
        return F.pad(live, (0, 0, 0, height - len(live)))

    if isinstance(weights, PackedWeights):
        packed = Int8Rows(weights.values, weights.scales, weights.rotated)
        if isinstance(rows, Int8Rows) and not weights.transposed:
            return grouped.int8_matmul(rows, packed, offsets, dtype)
        weights = quantization.dequantize(packed, dtype).mT
    if isinstance(rows, Tensor):
        return grouped.float_matmul(rows.to(dtype), weights, offsets)
    packed = quantization.quantize_weights(weights, rows.rotated)
    return grouped.int8_matmul(rows, packed, offsets, dtype)


class AscendKernels(Kernels):
    """Permute, grouped GEMM, activation and unpermute, each as an operator of torch_npu."""

    name = "ascend"
    supports_padded_rows = True

    def __init__(self) -> None:
        self.description = f"ascend ({runtime.chip()})"

    def invariant_form(self) -> Kernels:
        return InvariantKernels()

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if dtype == torch.float32 else dtype

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        return quantization.quantize(x_TD, rotate)

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        return quantization.dequantize(x_TD, dtype)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        rows, like = quantization.quantize_weights(weights_LND, rotate), shape_proxy(weights_LND)
        return PackedWeights(
            rows.values, rows.scales, like.shape, like.dtype, self.description, rotate, gated
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        return _REFERENCE.unpack(weights_LND, expert)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        permutation.add_rows(rows_RD, slots_TK, probs_TK, sums_TD)

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        return _gemm(permutation.gather(rows, gather_R), weights_LND, offsets, dtype).to(dtype)

    def _project(self, x_TD: Rows, weights_LND: Weights, routes: Routes) -> Tensor:
        """[R, N]: each route's token times its expert's weights, transposed."""
        return _gemm(permutation.permute(x_TD, routes), weights_LND, routes.offsets, None)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        products = _gemm(rows_RD, weights_LND, routes.offsets, None)
        dtype = torch.float32 if shape_proxy(weights_LND).dtype == torch.float32 else products.dtype
        permutation.unpermute(products.to(dtype), routes, sums_TN)

    def gate_up(
        self,
        x_TH: Rows,
        weights_LZH: Weights,
        bias_LZ: Tensor | None,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_dtype: torch.dtype | None,
        term_RZ: Tensor | None = None,
        z_out: Tensor | None = None,
    ) -> tuple[Rows, Tensor | None]:
        z = self._project(x_TH, weights_LZH, routes)
        if bias_LZ is not None:
            z += grouped.per_row(bias_LZ, routes.offsets, len(z))
        if term_RZ is not None:
            z += term_RZ
        hidden, kept = _activated(activation, z), saved_z(z, z_dtype, z_out)
        if isinstance(x_TH, Tensor):
            return hidden.mul_(probs_R[:, None]), kept
        # A route's weight only changes its scale, which saves a pass over the rows.
        rows = self.quantize(hidden, x_TH.rotated)
        return Int8Rows(rows.values, rows.scales * probs_R, rows.rotated), kept

    def down_backward(
        self,
        dy_TH: Rows,
        weights_LIH: Weights,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_RZ: Tensor,
        term_RI: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        incoming = self._project(dy_TH, weights_LIH, routes)
        if term_RI is not None:
            incoming += term_RI
        z, probs = z_RZ.to(incoming.dtype).contiguous(), probs_R[:, None]
        hidden = _activated(activation, z)
        dprobs = (incoming.float() * hidden).sum(1)
        return _activation_backward(activation, z, incoming.mul_(probs)), hidden.mul_(probs), dprobs

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        if not grouped.fits(out_LND.shape):
            _REFERENCE.weight_gradient(terms, out_LND, accumulate)
            return
        like = shape_proxy(out_LND)
        terms = [t for t in terms if len(t.left if t.left_gather is None else t.left_gather)]
        if isinstance(out_LND, Tensor) and like.dtype == torch.float32 and like.is_contiguous():
            sums = out_LND if accumulate else out_LND.zero_()
        elif len(terms) == 1 and not accumulate and terms[0].left.dtype == like.dtype:
            store_sums(grouped.outer_product(*_operands(terms[0])), out_LND, accumulate)
            return
        else:
            sums = like.new_zeros(like.shape, dtype=torch.float32)
        for term in terms:
            grouped.add_outer_product(sums, *_operands(term))
        if sums is not out_LND:
            store_sums(sums, out_LND, accumulate)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        """In 16 bits: the operators cannot group an int8 product along its summed axis."""
        rounded = [t._replace(left=t.left.bfloat16(), right=t.right.bfloat16()) for t in terms]
        self.weight_gradient(rounded, out_LND, accumulate)


class SortedRowKernels(AscendKernels):
    """For rows that the vendor's dispatch has sorted by expert already, so nothing is permuted."""

    def _project(self, x_TD: Rows, weights_LND: Weights, routes: Routes) -> Tensor:
        return _gemm(x_TD, weights_LND, routes.offsets, None)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        sums_TN += _gemm(rows_RD, weights_LND, routes.offsets, None)


def kernels_for(device: torch.device) -> AscendKernels:
    return AscendKernels()


class InvariantKernels(AscendKernels):
    """The kernels under `batch_invariant`.

    The usual ones rotate by a float matmul and sum by the vendor's unpermute, and neither promises
    a row the same bits in every shape. These keep the NPU's exact int8 GEMM, but quantise and
    combine by the reference's elementwise steps.
    """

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
