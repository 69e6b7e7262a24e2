"""The kernel protocol on torch_npu's operators.

The operators round each result to its own dtype. With 16-bit weights that dtype has 16 bits; with
fp32 weights, int8 products and sums of rows are kept in fp32, at some cost in speed.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import merged
from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights, shape_proxy, stacked_view, store_sums
from ..protocol import Kernels, OuterProduct, Rows
from ..reference import ReferenceKernels, saved_z
from ..routes import Routes
from ..sums import TokenSums
from . import assertions, grouped, permutation, quantization, routing, runtime
from .sums import HeldSums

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


def _with_rows(terms: Sequence[OuterProduct]) -> list[OuterProduct]:
    return [t for t in terms if len(t.left if t.left_gather is None else t.left_gather)]


def _is_one_product(terms: Sequence[OuterProduct], like_LND: Tensor) -> bool:
    """Whether one GEMM gives the whole gradient, rounded to no narrower a dtype than its own."""
    return len(terms) == 1 and terms[0].left.dtype == like_LND.dtype


def _gemm(
    rows: Rows,
    weights: Weights,
    offsets: Tensor,
    dtype: torch.dtype | None = None,
    bias_LN: Tensor | None = None,
) -> Tensor:
    """The grouped GEMM, in `dtype` or wider, or without one in `product_dtype`."""
    height = len(rows if isinstance(rows, Tensor) else rows.values)
    dtype = dtype or grouped.product_dtype(rows, weights)
    if isinstance(rows, Tensor):
        dtype = torch.promote_types(rows.dtype, dtype)
    else:
        dtype = quantization.working_dtype(dtype)
    if not height:
        return offsets.new_empty(0, weights.shape[1], dtype=dtype)
    if not grouped.fits(weights.shape):
        live = _REFERENCE.matmul(rows, weights, offsets, dtype)
        result = F.pad(live, (0, 0, 0, height - len(live)))
        return result if bias_LN is None else result.add_(grouped.per_row(bias_LN, offsets, height))

    if isinstance(weights, PackedWeights):
        if isinstance(rows, Int8Rows) and not weights.transposed:
            return grouped.int8_matmul(rows, weights, offsets, dtype, bias_LN)
        weights = quantization.dequantize(grouped.rows_of(weights), dtype).mT
    if isinstance(rows, Tensor):
        return grouped.float_matmul(rows.to(dtype), weights, offsets, bias_LN)
    packed = quantization.quantize_weights(weights, rows.rotated)
    return grouped.int8_matmul(rows, packed, offsets, dtype, bias_LN)


def _in_place(out_LND: Stack) -> tuple[Tensor, bool] | None:
    """The gradients as one contiguous fp32 tensor, if they lie so, and whether it has the last
    expert first. Megatron lays out its buffers in that order."""
    if shape_proxy(out_LND).dtype != torch.float32:
        return None
    if isinstance(out_LND, Tensor):
        return (out_LND, False) if out_LND.is_contiguous() else None
    for is_reversed in (False, True):
        if (stack := stacked_view(list(out_LND)[:: -1 if is_reversed else 1])) is not None:
            return stack, is_reversed
    return None


def _reversed(term: OuterProduct) -> OuterProduct:
    """With the last expert's rows first. Spare rows stay at the end."""
    left, right, offsets, *gathers = term
    height = len(left if term.left_gather is None else term.left_gather)
    rows = (offsets[-1] - 1 - routing.counting(height, offsets.device)).clamp_(min=0)
    flipped = (rows if gather is None else gather.index_select(0, rows) for gather in gathers)
    return OuterProduct(left, right, offsets[-1] - offsets.flip(0), *flipped)


class AscendKernels(Kernels):
    """Routing, permute, grouped GEMM, activation and unpermute, as operators of torch_npu."""

    name = "ascend"
    supports_padded_rows = True

    def __init__(self) -> None:
        self.description = f"ascend ({runtime.chip()})"
        self._tiles_packs = True

    def beside_transfers(self) -> Kernels:
        """A pack that is made while rows travel serves one call, and would not repay its tiling."""
        twin = copy.copy(self)
        twin._tiles_packs = False
        return twin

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
        pack = PackedWeights(
            rows.values, rows.scales, like.shape, like.dtype, self.description, rotate, gated
        )
        return grouped.tiled(pack) if self._tiles_packs else pack

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        rows = grouped.rows_of(weights_LND)
        return Int8Rows(rows.values[expert].contiguous(), rows.scales[expert].float(), rows.rotated)

    def lay_out(self, weights_LND: Int8Rows, dtype: torch.dtype, gated: bool) -> PackedWeights:
        pack = super().lay_out(weights_LND, dtype, gated)
        return grouped.tiled(pack) if self._tiles_packs else pack

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        return routing.top_k(scores_TE, k)

    def count_routes(self, expert_ids: Tensor, num_experts: int) -> Tensor:
        return routing.count_routes(expert_ids, num_experts)

    def over_capacity(self, expert_ids: Tensor, capacity: Tensor, num_experts: int) -> Tensor:
        return routing.over_capacity(expert_ids, capacity, num_experts)

    def sort_routes(self, expert_ids: Tensor, num_experts: int, spare: bool = False) -> Routes:
        routes = routing.sort_routes(expert_ids, num_experts)
        return routes if spare else routes.without_spare_rows(int(routes.offsets[-1]))

    def put(self, routes: Routes, table_TK: Tensor, values_R: Tensor) -> None:
        if routing.knows_every_slot(routes):  # then each slot fetches its value
            places = routing.places_of(routes).view(-1, 1)
            table_TK.copy_(permutation.unpermute(values_R[:, None], places).view_as(table_TK))
        else:
            routing.put(routes, table_TK, values_R)

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        return HeldSums(self, like, tokens, width)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        places = permutation.places_past(slots_TK, len(rows_RD))
        sums_TD += permutation.unpermute(rows_RD, places, probs_TK)

    def sum_rows_backward(
        self,
        dy_TD: Tensor,
        slots_TK: Tensor,
        probs_TK: Tensor | None,
        height: int | None,
        rows_RD: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        # The operator reads the rows even where only their own gradient is wanted.
        rows = dy_TD.new_empty(height or 0, dy_TD.shape[1]) if rows_RD is None else rows_RD
        if not permutation.has_unpermute_backward(slots_TK, len(rows)):
            return super().sum_rows_backward(dy_TD, slots_TK, probs_TK, height, rows_RD)
        drows, dprobs = permutation.unpermute_backward(dy_TD, slots_TK, probs_TK, rows)
        return None if height is None else drows, None if rows_RD is None else dprobs

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        return _gemm(permutation.gather(rows, gather_R), weights_LND, offsets, dtype).to(dtype)

    def merged_matmul(
        self, rows: Rows, weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """Never by a gather, which here would copy the rows. Weights that must be quantised anyway
        are joined in int8."""
        if (
            isinstance(rows, Tensor)
            and rows.dtype == dtype
            and grouped.takes_separately(rows, weights)
        ):
            return grouped.separate_matmuls(rows, weights)
        widths = [len(matrix) for matrix in weights]
        whole: Weights
        if isinstance(rows, Tensor):
            whole = merged.joined(weights)[None]
        else:
            each = [quantization.quantize_weights(w[None], rows.rotated) for w in weights]
            values = torch.cat([matrix.values for matrix in each], dim=1)
            scales = torch.cat([matrix.scales for matrix in each], dim=1)
            form = values.shape, weights[0].dtype, self.description, rows.rotated
            whole = PackedWeights(values, scales, *form, gated=False)
        return merged.split_product(self.matmul, rows, whole, widths, dtype)

    def gated_linear(
        self,
        x_TH: Tensor,
        gate_IH: Tensor,
        up_IH: Tensor,
        bias_Z: Tensor | None,
        activation: Activation,
        keeps_z: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """In 16 bits, one launch writes all of gate and then all of up, and SwiGLU splits that
        along its rows. So neither the weights nor the results are concatenated."""
        if not grouped.takes_separately(x_TH, [gate_IH, up_IH]):
            return super().gated_linear(x_TH, gate_IH, up_IH, bias_Z, activation, keeps_z)
        (z,) = grouped.separate_matmuls(x_TH, [gate_IH, up_IH], bias_Z, stacked=True)
        halves = z.view(2, len(x_TH), -1)
        if activation == _SWIGLU:
            hidden = runtime.torch_npu().npu_swiglu(z, 0)
        else:
            hidden = activation.curve_of(halves[0]).mul_(halves[1])
        return hidden, halves.transpose(0, 1) if keeps_z else None

    def reads_in_place(self, dtype: torch.dtype, gate_IH: Tensor, up_IH: Tensor) -> bool:
        return dtype.itemsize == 2 or super().reads_in_place(dtype, gate_IH, up_IH)

    def gating_backward(
        self, gate: Tensor, up: Tensor, gradient: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        if activation != _SWIGLU or (z := stacked_view([gate, up])) is None:
            return super().gating_backward(gate, up, gradient, activation)
        dz = runtime.torch_npu().npu_swiglu_backward(gradient.contiguous(), z.flatten(0, 1), 0)
        return dz[: len(gate)], dz[len(gate) :]

    def _sorted(self, x_TD: Rows, routes: Routes) -> Rows:
        return permutation.permute(x_TD, routes)

    def _project(
        self, x_TD: Rows, weights_LND: Weights, routes: Routes, bias_LN: Tensor | None = None
    ) -> Tensor:
        """[R, N]: each route's token times its expert's weights, transposed."""
        return _gemm(self._sorted(x_TD, routes), weights_LND, routes.offsets, None, bias_LN)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        if grouped.sums_its_rows(rows_RD, weights_LND, routes):
            assert isinstance(rows_RD, Int8Rows)
            assert isinstance(weights_LND, PackedWeights)
            sums_TN += grouped.matmul_and_sum(rows_RD, weights_LND, routes)
        else:
            products = grouped.widened(_gemm(rows_RD, weights_LND, routes.offsets), weights_LND)
            sums_TN += permutation.unpermute(products, routing.places_of(routes))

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
        needs_z = z_dtype is not None or bias_LZ is not None or term_RZ is not None
        if not needs_z and activation == _SWIGLU and grouped.has_swiglu_quant(x_TH, weights_LZH):
            tokens, kept = self._sorted(x_TH, routes), None
            assert isinstance(tokens, Int8Rows)
            assert isinstance(weights_LZH, PackedWeights)
            rows = grouped.swiglu_quant(tokens, weights_LZH, routes.offsets)
        else:
            z = self._project(x_TH, weights_LZH, routes, bias_LZ)
            if term_RZ is not None:
                z += term_RZ
            hidden, kept = _activated(activation, z), saved_z(z, z_dtype, z_out)
            if isinstance(x_TH, Tensor):
                return hidden.mul_(probs_R[:, None]), kept
            rows = self.quantize(hidden, x_TH.rotated)
        # A route's weight only changes its scale, which saves a pass over the rows.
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
        z = z_RZ.to(incoming.dtype).contiguous()
        hidden = _activated(activation, z)
        incoming, dprobs = permutation.weigh_and_dot(incoming, hidden, probs_R)
        return _activation_backward(activation, z, incoming), hidden.mul_(probs_R[:, None]), dprobs

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        if not grouped.fits(out_LND.shape):
            _REFERENCE.weight_gradient(terms, out_LND, accumulate)
            return
        like, terms = shape_proxy(out_LND), _with_rows(terms)
        if in_place := _in_place(out_LND):
            sums = in_place[0] if accumulate else in_place[0].zero_()
            terms = list(map(_reversed, terms)) if in_place[1] else terms
        elif not accumulate and _is_one_product(terms, like):
            store_sums(grouped.outer_product(*_operands(terms[0])), out_LND, accumulate)
            return
        else:
            sums = like.new_zeros(like.shape, dtype=torch.float32)
        for term in terms:
            grouped.add_outer_product(sums, *_operands(term))
        if not in_place:
            store_sums(sums, out_LND, accumulate)

    def new_weight_gradient(self, terms: Sequence[OuterProduct], like_LND: Tensor) -> Tensor:
        terms = _with_rows(terms)
        if not grouped.fits(like_LND.shape) or not _is_one_product(terms, like_LND):
            return super().new_weight_gradient(terms, like_LND)
        return grouped.outer_product(*_operands(terms[0])).to(like_LND.dtype)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        """In 16 bits: the operators cannot group an int8 product along its summed axis."""
        rounded = [t._replace(left=t.left.bfloat16(), right=t.right.bfloat16()) for t in terms]
        self.weight_gradient(rounded, out_LND, accumulate)


class SortedRowKernels(AscendKernels):
    """For rows that the vendor's dispatch has sorted by expert already, so nothing is permuted."""

    def _sorted(self, x_TD: Rows, routes: Routes) -> Rows:
        return x_TD

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        return _SortedRowSums(self, like, tokens, width)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        sums_TN += _gemm(rows_RD, weights_LND, routes.offsets)


class _SortedRowSums(HeldSums):
    def _by_token(self, rows_RD: Tensor, routes: Routes) -> Tensor:
        return rows_RD


def kernels_for(device: torch.device) -> AscendKernels:
    return AscendKernels()


class _SumsInOrder(TokenSums):
    def result(self) -> Tensor:
        return assertions.spoil_if_failed(super().result())


class InvariantKernels(AscendKernels):
    """The kernels under `batch_invariant`.

    The usual ones rotate by a float matmul and sum by the vendor's unpermute, and neither promises
    a row the same bits in every shape. These keep the NPU's exact int8 GEMM, but quantise and
    combine by the reference's elementwise steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.description += ", invariant"
        self._tiles_packs = False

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

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        return _SumsInOrder(self, like, tokens, width)

    def _project(
        self, x_TD: Rows, weights_LND: Weights, routes: Routes, bias_LN: Tensor | None = None
    ) -> Tensor:
        return super()._project(x_TD, self._weights_operand(weights_LND, x_TD), routes, bias_LN)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        super().matmul_sum(rows_RD, self._weights_operand(weights_LND, rows_RD), routes, sums_TN)
