"""The native CPU kernels. This side allocates and lays out; csrc/ checks and computes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import BLOCK, Int8Rows
from ..matrices import PackedWeights, Stack, Weights, shape_proxy
from ..protocol import Kernels, OuterProduct, Rows
from ..routes import Routes, one_group
from .arguments import (
    as_activation,
    as_arrays,
    as_floating,
    as_gathered,
    as_matrix,
    as_native,
    as_optional,
    as_packed,
    as_results,
    as_rotation,
    as_rows,
    as_term,
    as_weights,
    call,
    capsule,
    native,
)
from .buffers import BufferPool

_CACHE_LINE = 64
# The pack layouts whose zero point, kPanelByteOffset, is 0. The others store each weight plus 128.
_SIGNED_LAYOUTS = ("cpu (neon_dot)", "cpu (neon_i8mm)")


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU runs, fastest first."""
    return [each.name for each in native.instruction_sets()]


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _empty_int8(rows: int, width: int, rotated: bool) -> Int8Rows:
    scales = _empty(rows, dtype=torch.float32)
    return Int8Rows(_empty(rows, width, dtype=torch.int8), scales, rotated)


def _columns_of_rows(outputs: int, gated: bool) -> Tensor:
    """Each weight row's column in a pack, whose bands interleave gate and up, and are padded."""
    parts = 2 if gated else 1
    columns = torch.arange(native.banded_columns(outputs, gated), device="cpu")
    halves = columns.view(-1, parts, native.BAND // parts).transpose(0, 1)
    return halves.flatten(1)[:, : outputs // parts].flatten()


def _zero_point(layout: str) -> int:
    """XOR with this turns a signed byte into a pack's, and back."""
    return 0 if layout in _SIGNED_LAYOUTS else -128


class CpuKernels(Kernels):
    """The C++ kernels of one instruction set, for float32, bfloat16 and float16 tensors.

    csrc/api.h has a picture of their packed weights.
    """

    name = "cpu"
    has_fixed_order = True
    supports_padded_rows = False

    def __init__(self, instruction_set: str) -> None:
        self._native = native.instruction_sets()[instruction_sets().index(instruction_set)]
        self.description = f"cpu ({instruction_set})"
        self._operands = BufferPool()

    def limit_kept_memory(self, max_bytes: int) -> None:
        self._operands.limit(max_bytes)

    def _empty_operand(self, rows: int, width: int, source: Rows) -> Tensor:
        """A result that the next GEMM can read in place. Its rows lie an odd number of cache lines
        apart, so that neighbours fall into different cache sets."""
        in_bf16 = isinstance(source, Int8Rows) or (
            source.dtype == torch.bfloat16 and self._native.multiplies_bf16
        )
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        per_line = _CACHE_LINE // dtype.itemsize
        lines = math.ceil(width / per_line) | 1
        return self._operands.empty(rows, lines * per_line, dtype=dtype)[:, :width]

    def _weights_operand(
        self, rows: Rows, weights: Weights, routes: Routes, gated: bool = False
    ) -> Any:
        """The weights for `gate_up` or `down_backward`. The AMX subclass does their GEMM here."""
        return as_weights(weights, rows, gated)

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self._native.multiplies_bf16 and dtype == torch.float32 else dtype

    def quantize(self, x_TD: Tensor, rotate: bool, *, bf16_scales: bool = False) -> Int8Rows:
        count, depth = x_TD.shape
        out = _empty_int8(count, depth, rotate)
        rotation = as_rotation(rotate, depth)
        call(self._native.quantize, as_matrix(x_TD), rotation, bf16_scales, as_rows(out))
        return out

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        out = _empty(*x_TD.values.shape, dtype=dtype)
        rotation = as_rotation(x_TD.rotated, out.shape[1])
        call(self._native.dequantize, as_rows(x_TD), rotation, out)
        return out

    def _empty_panels(self, shape_LND: Sequence[int], gated: bool) -> tuple[Tensor, Tensor]:
        """A pack's words and scales."""
        experts, outputs, depth = shape_LND
        columns, width = native.banded_columns(outputs, gated), self._native.panel_width
        words = _empty(experts, columns // width, -(-depth // 4), width, dtype=torch.int32)
        return words, _empty(experts, columns, dtype=torch.float32)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        words, scales = self._empty_panels(weights_LND.shape, gated)
        source = as_floating(weights_LND, gated, rotate)
        call(self._native.pack, source, words, scales)
        dtype = shape_proxy(weights_LND).dtype
        return PackedWeights(
            words, scales, weights_LND.shape, dtype, self.description, rotate, gated
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        """Reads any instruction set's panels, so that a pack can move between CPUs."""
        _, outputs, depth = weights_LND.shape
        columns = _columns_of_rows(outputs, weights_LND.gated)
        words = weights_LND.values[expert].mT.flatten(0, 1).index_select(0, columns)
        signed = words.view(torch.int8)[:, :depth] ^ _zero_point(weights_LND.layout)
        return Int8Rows(signed, weights_LND.scales[expert, columns], weights_LND.rotated)

    def lay_out(self, weights_LND: Int8Rows, dtype: torch.dtype, gated: bool) -> PackedWeights:
        _, outputs, depth = shape = weights_LND.values.shape
        columns = _columns_of_rows(outputs, gated)
        words, scales = self._empty_panels(shape, gated)
        scales.zero_()[:, columns] = weights_LND.scales
        padded = _empty(scales.shape[1], 4 * words.shape[2], dtype=torch.int8).zero_()
        for panels, matrix in zip(words, weights_LND.values, strict=True):
            padded[:, :depth].index_copy_(0, columns, matrix)
            stored = (padded ^ _zero_point(self.description)).view(torch.int32)
            panels.mT.copy_(stored.unflatten(0, (len(panels), -1)))
        form = shape, dtype, self.description, weights_LND.rotated, gated
        return PackedWeights(words, scales, *form)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        call(
            self._native.sum_rows,
            as_matrix(rows_RD),
            slots_TK.contiguous(),
            as_optional(probs_TK),
            sums_TD,
        )

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        out = _empty(int(offsets[-1]), weights_LND.shape[1], dtype=dtype)
        weights = as_weights(weights_LND, rows)
        call(self._native.matmul, *as_gathered(rows, gather_R), weights, offsets, out)
        return out

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        weights = as_weights(weights_LND, rows_RD)
        call(
            self._native.matmul_sum,
            as_rows(rows_RD),
            weights,
            routes.offsets,
            routes.tokens,
            sums_TN,
        )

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
        z_width = weights_LZH.shape[1]
        width = z_width // activation.projections
        hidden: Rows
        if isinstance(x_TH, Int8Rows):
            hidden = _empty_int8(len(routes), width, x_TH.rotated)
        else:
            hidden = self._empty_operand(len(routes), width, x_TH)
        z = None
        if z_dtype is not None:
            z = _empty(len(routes), z_width, dtype=z_dtype) if z_out is None else z_out
        call(
            self._native.gate_up,
            *as_gathered(x_TH, routes.tokens),
            self._weights_operand(x_TH, weights_LZH, routes, activation.gated),
            as_optional(bias_LZ),
            as_optional(term_RZ),
            routes.offsets,
            probs_R.contiguous(),
            as_activation(activation),
            as_rotation(isinstance(x_TH, Int8Rows) and x_TH.rotated, width),
            as_rows(hidden),
            z,
        )
        return hidden, z

    def choose_experts(
        self, x_TH: Tensor, weight_EH: Tensor, k: int, load: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = x_TH.shape[0]
        logits = _empty(tokens, weight_EH.shape[0], dtype=torch.float32)
        ids = _empty(tokens, k, dtype=torch.int64)
        arrays = map(capsule, (x_TH, weight_EH, logits, ids, load))
        self._native.choose_experts(*arrays, torch.get_num_threads())
        return logits, ids

    def infer(
        self,
        x_TH: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        packs: Sequence[PackedWeights],
        activation: Activation,
    ) -> Tensor:
        """The native code checks the arguments. The ids must be contiguous int64."""
        sums = torch.empty(x_TH.shape, dtype=torch.float32, device="cpu")
        arrays = map(capsule, (x_TH, expert_ids, probs))
        weights = map(as_packed, packs)
        threads = torch.get_num_threads()
        self._native.infer(*arrays, *weights, as_activation(activation), capsule(sums), threads)
        return sums.to(x_TH.dtype)

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        ids = _empty(len(scores_TE), k, dtype=torch.int64)
        native.top_k(*as_native((as_matrix(scores_TE), ids)))
        return ids

    def sort_routes(self, expert_ids: Tensor, num_experts: int, spare: bool = False) -> Routes:
        order = _empty(expert_ids.numel(), dtype=torch.int64)
        offsets = _empty(num_experts + 1, dtype=torch.int64)
        rows = native.sort_routes(*as_native((expert_ids.long().contiguous(), order, offsets)))
        order = order if rows == len(order) else order[:rows].clone()
        return Routes(order, offsets, *expert_ids.shape)

    def gated_linear(
        self,
        x_TH: Tensor,
        gate_IH: Tensor,
        up_IH: Tensor,
        bias_Z: Tensor | None,
        activation: Activation,
        keeps_z: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The native kernel reads both weights where they lie."""
        tokens, width = len(x_TH), len(gate_IH)
        hidden = _empty(tokens, width, dtype=x_TH.dtype)
        z = _empty(tokens, 2 * width, dtype=x_TH.dtype) if keeps_z else None
        call(
            self._native.gate_up,
            as_rows(x_TH),
            torch.arange(tokens, device="cpu"),
            native.Weights(as_arrays(gate_IH), as_arrays(up_IH), False, True, None),
            None if bias_Z is None else bias_Z[None].contiguous(),
            None,
            one_group(x_TH),
            torch.ones(tokens, dtype=torch.float32, device="cpu"),
            as_activation(activation),
            None,
            as_rows(hidden),
            z,
        )
        return hidden, z

    def gating_backward(
        self, gate: Tensor, up: Tensor, gradient: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the halves of `gated_linear`'s z, in one pass."""
        dgate, dup = (_empty(*gate.shape, dtype=gate.dtype) for _ in range(2))
        operands = map(as_matrix, (gate, up, gradient))
        call(self._native.gating_backward, *operands, as_activation(activation), dgate, dup)
        return dgate, dup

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
        dz = self._empty_operand(len(routes), z_RZ.shape[1], dy_TH)
        hidden = self._empty_operand(len(routes), weights_LIH.shape[1], dy_TH)
        dprobs = _empty(len(routes), dtype=torch.float32)
        call(
            self._native.down_backward,
            *as_gathered(dy_TH, routes.tokens),
            self._weights_operand(dy_TH, weights_LIH, routes),
            as_optional(term_RI),
            routes.offsets,
            probs_R.contiguous(),
            as_activation(activation),
            as_matrix(z_RZ),
            dz,
            hidden,
            dprobs,
        )
        return dz, hidden, dprobs

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        call(
            self._native.weight_gradient, list(map(as_term, terms)), as_results(out_LND), accumulate
        )

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        arrays, signs = list(map(as_term, terms)), as_rotation(rotate, BLOCK)
        call(self._native.int8_weight_gradient, arrays, signs, as_results(out_LND), accumulate)

    def multiply_at_peak(self, dtype: torch.dtype, in_tiles: bool) -> float:
        """For benchmarks: multiplies registers, or tiles in L1, and returns the operations done."""
        return self._native.multiply_at_peak(_empty(1, dtype=dtype), in_tiles)
