"""The native CPU kernels. This side allocates and lays out; csrc/ checks and computes."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..activation import Activation
from ..int8 import BLOCK, Int8Rows, rotation_factors
from ..matrices import Matrices, PackedWeights, Stack, Weights, stand_in
from ..protocol import OuterProduct, Rows
from ..routes import Routes

_native = importlib.import_module(f"{__package__}._native")

_CACHE_LINE = 64
# Those whose kPanelByteOffset is 0. The other instruction sets store each weight plus 128.
_SIGNED_LAYOUTS = ("cpu (neon_dot)", "cpu (neon_i8mm)")


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""
    return [native.name for native in _native.instruction_sets()]


def _handed(argument: Any) -> Any:
    """Tensors become capsules, which take a tenth of the time to hand over."""
    if isinstance(argument, Tensor):
        return to_dlpack(argument)
    return type(argument)(map(_handed, argument)) if type(argument) in (tuple, list) else argument


def _call(kernel: Callable[..., None], *arguments: Any) -> None:
    kernel(*map(_handed, arguments), torch.get_num_threads())


def _optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _matrix(tensor: Tensor) -> Tensor:
    """Rows may lie any distance apart, as long as each is contiguous and none overlap."""
    spaced = tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    return tensor if spaced else tensor.contiguous()


def _rows(rows: Rows) -> tuple[Tensor, Tensor | None]:
    if isinstance(rows, Int8Rows):
        return _matrix(rows.values), rows.scales.contiguous()
    return _matrix(rows), None


def _rotation(rotate: bool, depth: int) -> Tensor | None:
    return rotation_factors(depth, torch.device("cpu")) if rotate else None


def _arrays(stack: Stack) -> list[Any]:
    return [to_dlpack(t.contiguous()) for t in (stack if isinstance(stack, Matrices) else [stack])]


def _floating(weights: Stack, gated: bool, rotate: bool) -> Any:
    *_, down, across = (weights[0] if isinstance(weights, Matrices) else weights).stride()
    transposed = down == 1 and across > 1
    arrays = _arrays(weights.mT if transposed else weights)
    rotation = _handed(_rotation(rotate, weights.shape[2]))
    return _native.Weights(arrays, [], transposed, gated, rotation)


def _weights(weights: Weights, rows: Rows, gated: bool = False) -> Any:
    if isinstance(weights, PackedWeights):
        return _packed(weights)
    return _floating(weights, gated, isinstance(rows, Int8Rows) and rows.rotated)


def finished_product(product_RN: Tensor, weights: Weights, gated: bool) -> Any:
    """Stands for weights whose product with the rows is known, so that only the epilogue runs."""
    return _native.Weights(to_dlpack(product_RN), len(weights), weights.shape[2], gated)


_native_packs: "WeakKeyDictionary[PackedWeights, Any]" = WeakKeyDictionary()


def _packed(pack: PackedWeights) -> Any:
    if (native := _native_packs.get(pack)) is None:
        outputs, depth = pack.shape[:0:-1] if pack.transposed else pack.shape[1:]
        rotations = (_rotation(pack.rotated, size) for size in (depth, pack.shape[2]))
        storage = _handed((pack.values, pack.scales))
        native = _native.Weights(*storage, outputs, depth, pack.transposed, pack.gated, *rotations)
        _native_packs[pack] = native
    return native


def _term(term: OuterProduct) -> tuple[Tensor | None, ...]:
    left, right, offsets, left_gather, right_gather = term
    return _matrix(left), left_gather, _matrix(right), right_gather, offsets


def _results(out_LND: Stack) -> list[Tensor]:
    return list(out_LND) if isinstance(out_LND, Matrices) else [out_LND]


@lru_cache(maxsize=64)
def _activation(activation: Activation) -> Any:
    clamp = math.inf if activation.clamp is None else activation.clamp
    curve = _native.Function[activation.curve]
    return _native.Activation(curve, activation.gated, clamp, activation.offset)


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _empty_int8(rows: int, width: int, rotated: bool) -> Int8Rows:
    scales = _empty(rows, dtype=torch.float32)
    return Int8Rows(_empty(rows, width, dtype=torch.int8), scales, rotated)


class CpuKernels:
    """For float32, bfloat16 and float16 tensors."""

    takes_spare_rows = False

    def __init__(self, instruction_set: str) -> None:
        self._native = _native.instruction_sets()[instruction_sets().index(instruction_set)]
        self.description = f"cpu ({instruction_set})"

    def _empty_operand(self, rows: int, width: int, source: Rows) -> Tensor:
        """Rows that the next matmul reads in place: an odd number of cache lines apart, so that
        neighbours fall into different cache sets."""
        in_bf16 = isinstance(source, Int8Rows) or (
            source.dtype == torch.bfloat16 and self._native.multiplies_bf16
        )
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        per_line = _CACHE_LINE // dtype.itemsize
        return _empty(rows, (-(-width // per_line) | 1) * per_line, dtype=dtype)[:, :width]

    def _factor(self, rows: Rows, weights: Weights, routes: Routes, gated: bool = False) -> Any:
        """What a kernel with an epilogue multiplies the routes' rows by."""
        return _weights(weights, rows, gated)

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self._native.multiplies_bf16 and dtype == torch.float32 else dtype

    def quantize(self, x_TD: Tensor, rotate: bool, *, bf16_scales: bool = False) -> Int8Rows:
        count, depth = x_TD.shape
        out = _empty_int8(count, depth, rotate)
        rotation = _rotation(rotate, depth)
        _call(self._native.quantize, _matrix(x_TD), rotation, bf16_scales, _rows(out))
        return out

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        out = _empty(*x_TD.values.shape, dtype=dtype)
        rotation = _rotation(x_TD.rotated, out.shape[1])
        _call(self._native.dequantize, _rows(x_TD), rotation, out)
        return out

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        experts, outputs, depth = weights_LND.shape
        columns, width = _native.banded_columns(outputs, gated), self._native.panel_width
        words = _empty(experts, columns // width, -(-depth // 4), width, dtype=torch.int32)
        scales = _empty(experts, columns, dtype=torch.float32)
        source = _floating(weights_LND, gated, rotate)
        _call(self._native.pack, source, words, scales)
        dtype = stand_in(weights_LND).dtype
        return PackedWeights(
            words, scales, weights_LND.shape, dtype, self.description, rotate, gated
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        """Reads any instruction set's panels."""
        _, outputs, depth = weights_LND.shape
        parts = 2 if weights_LND.gated else 1

        def rows_of(columns: Tensor) -> Tensor:
            halves = columns.unflatten(0, (-1, parts, _native.BAND // parts)).transpose(0, 1)
            return halves.flatten(1, 2)[:, : outputs // parts].flatten(0, 1)

        words = rows_of(weights_LND.values[expert].mT.flatten(0, 1))
        stored = words.clone(memory_format=torch.contiguous_format).view(torch.int8)[:, :depth]
        signed = stored ^ (0 if weights_LND.layout in _SIGNED_LAYOUTS else -128)
        return Int8Rows(signed, rows_of(weights_LND.scales[expert]), weights_LND.rotated)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        _call(
            self._native.sum_rows,
            _matrix(rows_RD),
            slots_TK.contiguous(),
            _optional(probs_TK),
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
        weights = _weights(weights_LND, rows)
        _call(self._native.matmul, _rows(rows), gather_R, weights, offsets, out)
        return out

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        weights = _weights(weights_LND, rows_RD)
        _call(
            self._native.matmul_sum, _rows(rows_RD), weights, routes.offsets, routes.tokens, sums_TN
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
    ) -> tuple[Rows, Tensor | None]:
        z_width = weights_LZH.shape[1]
        width = z_width // activation.projections
        hidden: Rows
        if isinstance(x_TH, Int8Rows):
            hidden = _empty_int8(len(routes), width, x_TH.rotated)
        else:
            hidden = self._empty_operand(len(routes), width, x_TH)
        z = None if z_dtype is None else _empty(len(routes), z_width, dtype=z_dtype)
        _call(
            self._native.gate_up,
            _rows(x_TH),
            routes.tokens,
            self._factor(x_TH, weights_LZH, routes, activation.gated),
            _optional(bias_LZ),
            _optional(term_RZ),
            routes.offsets,
            probs_R.contiguous(),
            _activation(activation),
            _rotation(isinstance(x_TH, Int8Rows) and x_TH.rotated, width),
            _rows(hidden),
            z,
        )
        return hidden, z

    def infer(
        self,
        x_TH: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        packs: Sequence[PackedWeights],
        activation: Activation,
    ) -> Tensor:
        """One rank's whole forward pass with packed weights. It is not part of the protocol. It
        raises TypeError or ValueError for ids that are not contiguous int64, and for bad input."""
        sums = torch.empty(x_TH.shape, dtype=torch.float32, device="cpu")
        arrays = map(to_dlpack, (x_TH, expert_ids, probs))
        weights = map(_packed, packs)
        threads = torch.get_num_threads()
        self._native.infer(*arrays, *weights, _activation(activation), to_dlpack(sums), threads)
        return sums.to(x_TH.dtype)

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        """`selection.top_k` of float32 scores. It is not part of the protocol."""
        ids = _empty(len(scores_TE), k, dtype=torch.int64)
        _native.top_k(*_handed((_matrix(scores_TE), ids)))
        return ids

    def sort_routes(self, expert_ids: Tensor, num_experts: int) -> Routes:
        """`Routes.sort`. It is not part of the protocol."""
        order = _empty(expert_ids.numel(), dtype=torch.int64)
        offsets = _empty(num_experts + 1, dtype=torch.int64)
        rows = _native.sort_routes(*_handed((expert_ids.long().contiguous(), order, offsets)))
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
        """`gate_up` of a dense layer, whose halves are read where they lie. Results are in x's
        dtype. This is not part of the protocol: elsewhere the layer's own forward is as fast."""
        tokens, width = len(x_TH), len(gate_IH)
        hidden = _empty(tokens, width, dtype=x_TH.dtype)
        z = _empty(tokens, 2 * width, dtype=x_TH.dtype) if keeps_z else None
        _call(
            self._native.gate_up,
            _rows(x_TH),
            torch.arange(tokens, device="cpu"),
            _native.Weights(_arrays(gate_IH), _arrays(up_IH), False, True, None),
            None if bias_Z is None else bias_Z[None].contiguous(),
            None,
            torch.tensor([0, tokens], device="cpu"),
            torch.ones(tokens, dtype=torch.float32, device="cpu"),
            _activation(activation),
            None,
            _rows(hidden),
            z,
        )
        return hidden, z

    def gating_backward(
        self, gate: Tensor, up: Tensor, gradient: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the halves of `gated_linear`'s z, in one pass."""
        dgate, dup = (_empty(*gate.shape, dtype=gate.dtype) for _ in range(2))
        operands = map(_matrix, (gate, up, gradient))
        _call(self._native.gating_backward, *operands, _activation(activation), dgate, dup)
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
        _call(
            self._native.down_backward,
            _rows(dy_TH),
            routes.tokens,
            self._factor(dy_TH, weights_LIH, routes),
            _optional(term_RI),
            routes.offsets,
            probs_R.contiguous(),
            _activation(activation),
            _matrix(z_RZ),
            dz,
            hidden,
            dprobs,
        )
        return dz, hidden, dprobs

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        _call(self._native.weight_gradient, list(map(_term, terms)), _results(out_LND), accumulate)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        arrays, signs = list(map(_term, terms)), _rotation(rotate, BLOCK)
        _call(self._native.int8_weight_gradient, arrays, signs, _results(out_LND), accumulate)

    def multiply_at_peak(self, dtype: torch.dtype, in_tiles: bool) -> float:
        """For benchmarks: multiplies registers, or tiles in L1, and returns the operations done."""
        return self._native.multiply_at_peak(_empty(1, dtype=dtype), in_tiles)
