"""The kernels in plain torch: slow, obvious, and right on any device."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from . import int8
from .activation import Activation
from .int8 import Int8Rows
from .matrices import PackedWeights, Stack, Weights, shape_proxy
from .protocol import Kernels, OuterProduct, Rows
from .routes import Routes
from .sums import sum_dtype

# Sums of up to this many products of +-127 stay below 2**24, and so are exact in float32.
_EXACT_DEPTH = 1024


def integer_matmul(left_RD: Tensor, right_ND: Tensor) -> Tensor:
    """left @ right^T of int8 matrices, exactly, in int32. Few devices have an integer matmul."""
    sums = left_RD.new_zeros(len(left_RD), len(right_ND), dtype=torch.int32)
    for left, right in zip(
        left_RD.split(_EXACT_DEPTH, 1), right_ND.split(_EXACT_DEPTH, 1), strict=True
    ):
        sums += (left.float() @ right.float().T).int()
    return sums


def _spans(offsets: Tensor, gather: Tensor | None) -> Iterator[slice | Tensor]:
    """For each expert, the index of its rows: a slice, or its part of the gather."""
    for first, last in pairwise(offsets.tolist()):
        yield slice(first, last) if gather is None else gather[first:last]


def _unpack(weights: PackedWeights, expert: int) -> Int8Rows:
    return Int8Rows(weights.values[expert], weights.scales[expert], weights.rotated)


def _floating(weights: Weights, expert: int) -> Tensor:
    if isinstance(weights, PackedWeights):
        assert weights.transposed
        return int8.dequantize(_unpack(weights, expert)).T
    return weights[expert]


def _scaled_product(left: Int8Rows, right: Int8Rows) -> Tensor:
    return integer_matmul(left.values, right.values).float() * left.scales[:, None] * right.scales


def _multiply(rows: Rows, span: slice | Tensor, weights: Weights, expert: int) -> Tensor:
    if isinstance(rows, Tensor):
        wide = sum_dtype(rows.dtype)
        return rows[span].to(wide) @ _floating(weights, expert).to(wide).T
    if isinstance(weights, PackedWeights) and not weights.transposed:
        matrix = _unpack(weights, expert)
    else:
        matrix = int8.quantize(_floating(weights, expert), rows.rotated, bf16_scales=True)
    return _scaled_product(Int8Rows(rows.values[span], rows.scales[span], rows.rotated), matrix)


def rows_by_expert(terms: Sequence[OuterProduct]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each expert's two wgrad operands: its left and right rows, concatenated over the terms."""
    left_spans = [list(_spans(term.offsets, term.left_gather)) for term in terms]
    right_spans = [list(_spans(term.offsets, term.right_gather)) for term in terms]
    for expert in range(len(terms[0].offsets) - 1):
        lefts = [term.left[spans[expert]] for term, spans in zip(terms, left_spans, strict=True)]
        rights = [term.right[spans[expert]] for term, spans in zip(terms, right_spans, strict=True)]
        yield torch.cat(lefts), torch.cat(rights)


def _grouped(rows: Rows, weights: Weights, offsets: Tensor, gather: Tensor | None) -> Tensor:
    spans = enumerate(_spans(offsets, gather))
    return torch.cat([_multiply(rows, span, weights, expert) for expert, span in spans])


def saved_z(z: Tensor, z_dtype: torch.dtype | None, z_out: Tensor | None) -> Tensor | None:
    """`gate_up`'s second result, for back ends that compute z in a tensor of their own."""
    if z_dtype is None:
        return None
    return z.to(z_dtype) if z_out is None else z_out.copy_(z)


def activate(
    z: Tensor,
    bias_LZ: Tensor | None,
    term_RZ: Tensor | None,
    routes: Routes,
    probs_R: Tensor,
    activation: Activation,
) -> Tensor:
    """`gate_up`'s epilogue. It completes the GEMM's result `z` in place."""
    if bias_LZ is not None:
        z += bias_LZ.repeat_interleave(routes.offsets.diff(), dim=0, output_size=len(z))
    if term_RZ is not None:
        z += term_RZ
    return activation(z) * probs_R[:, None]


def activation_backward(
    incoming: Tensor, term_RI: Tensor | None, z_RZ: Tensor, probs_R: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """`down_backward`'s epilogue, given its GEMM's result."""
    if term_RI is not None:
        incoming += term_RI
    z = z_RZ.to(torch.promote_types(incoming.dtype, probs_R.dtype))
    dz, hidden = activation.backward(z, incoming * probs_R[:, None]), activation(z)
    return dz, hidden * probs_R[:, None], (incoming * hidden).sum(1)


class ReferenceKernels(Kernels):
    """The protocol in torch operators, one expert at a time. It defines the int8 bits."""

    name = description = "reference"
    supports_padded_rows = False

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        return int8.quantize(x_TD, rotate)

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        return int8.dequantize(x_TD).to(dtype)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        matrices = [int8.quantize(matrix, rotate, bf16_scales=True) for matrix in weights_LND]
        return PackedWeights(
            torch.stack([matrix.values for matrix in matrices]),
            torch.stack([matrix.scales for matrix in matrices]),
            weights_LND.shape,
            shape_proxy(weights_LND).dtype,
            self.description,
            rotate,
            gated,
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        return _unpack(weights_LND, expert)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        if not len(rows_RD):
            return
        for k, slots in enumerate(slots_TK.T):
            terms = rows_RD[slots].to(sums_TD.dtype)
            if probs_TK is not None:
                terms *= probs_TK[:, k, None]
            sums_TD += terms.where(slots[:, None] >= 0, 0)

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        return _grouped(rows, weights_LND, offsets, gather_R).to(dtype)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        products = _grouped(rows_RD, weights_LND, routes.offsets, None)
        self.sum_rows(products, routes.slots, None, sums_TN)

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
        z = _grouped(x_TH, weights_LZH, routes.offsets, routes.tokens)
        hidden = activate(z, bias_LZ, term_RZ, routes, probs_R, activation)
        kept = saved_z(z, z_dtype, z_out)
        if isinstance(x_TH, Int8Rows):
            return self.quantize(hidden, x_TH.rotated), kept
        return hidden, kept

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
        incoming = _grouped(dy_TH, weights_LIH, routes.offsets, routes.tokens)
        return activation_backward(incoming, term_RI, z_RZ, probs_R, activation)

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        wide = sum_dtype(out_LND[0].dtype)
        for out, (left, right) in zip(out_LND, rows_by_expert(terms), strict=True):
            product = left.to(wide).T @ right.to(wide)
            out.copy_(out + product if accumulate else product)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        for out, sides in zip(out_LND, rows_by_expert(terms), strict=True):
            product = torch.zeros_like(out, dtype=torch.float32)
            for first in range(0, len(sides[0]), int8.ROWS_PER_SCALE):
                columns = (rows[first : first + int8.ROWS_PER_SCALE].T for rows in sides)
                product += _scaled_product(*(int8.quantize(each, rotate) for each in columns))
            out.copy_(out + product if accumulate else product)
