"""The kernel protocol in Triton. This side allocates, chooses and launches; it reads no values."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from ..protocol import Kernels, OuterProduct, Rows
from ..routes import Routes
from . import combine, gemm, int8_wgrad, quantization, tiles, wgrad
from .addresses import addressable, dense, dense_or_none, locate
from .launch import Launcher

_THIN = 64  # weights with a side this short are adapters or biases
# The dtype of values that backward quantises next, where range matters and precision does not.
_BEFORE_INT8 = torch.bfloat16


class _GemmLaunch(NamedTuple):
    """The grid, leading arguments and options that all the kernels in `gemm` take."""

    grid: tuple[int]
    arguments: tuple[Any, ...]
    options: dict[str, int]
    held: Stack  # keeps alive the weights that the arguments' address table points to


def _intermediate_dtype(rows: Rows, weights: Weights) -> torch.dtype:
    """The dtype of a GEMM's result that another kernel reads: bf16 if the model is in it, or else
    float32, since fp16 lacks the range."""
    dtype = shape_proxy(weights).dtype if isinstance(rows, Int8Rows) else rows.dtype
    return dtype if dtype == torch.bfloat16 else torch.float32


def _activation(activation: Activation) -> dict[str, Any]:
    return {
        "clamp": math.inf if activation.clamp is None else float(activation.clamp),
        "offset": float(activation.offset),
        "CURVE": activation.curve,
        "GATED": activation.gated,
    }


@cache
def _warn_of_slow_int8(architecture: str) -> None:
    warnings.warn(
        f"moe_layer: this GPU ({architecture}) multiplies int8 far more slowly than bf16; "
        'use precision="float"',
        stacklevel=1,
    )


class TritonKernels(Kernels):
    """The Triton kernels on one device, for float32, bfloat16 and float16 tensors."""

    name = "triton"
    supports_padded_rows = True

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self.description = f"triton ({launch.architecture})"

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._launch.device)

    def _weights_operand(
        self, weights: Weights, rows: Rows, offsets: Tensor
    ) -> tuple[Stack, Tensor | None]:
        """The weights in the form that multiplies these rows, and their scales if that is int8."""
        if isinstance(weights, PackedWeights):
            if isinstance(rows, Int8Rows) and not weights.transposed:
                return weights.values, weights.scales
            packed = Int8Rows(weights.values, weights.scales, weights.rotated)
            dtype = rows.dtype if isinstance(rows, Tensor) else _BEFORE_INT8
            weights = self.dequantize(packed, dtype).mT
        if isinstance(rows, Int8Rows):
            packed = quantization.quantize(self._launch, weights, rows.rotated, True, offsets)
            return packed.values, packed.scales
        # As autocast would. Adapters and biases are thin, and cheap to multiply unrounded.
        is_thin = min(weights.shape[1:]) <= _THIN
        if rows.itemsize == 2 and weights[0].dtype != rows.dtype and not is_thin:
            if isinstance(weights, WeightList):
                cast = tuple(matrix.to(rows.dtype) for matrix in weights.tensors)
                return addressable(WeightList(cast, weights.transposed)), None
            return weights.to(rows.dtype), None
        return addressable(weights), None

    def _plan_gemm(
        self,
        job: tiles.Job,
        rows: Rows,
        gather: Tensor | None,
        weights: Weights,
        offsets: Tensor,
        parts: int = 1,
        widest: int | None = None,
    ) -> _GemmLaunch:
        """Prepares a grouped GEMM's operands and chooses its tile.

        `parts` is the number of projections that lie side by side in the outputs. An epilogue
        that needs more registers than usual limits the tile to `widest` columns.
        """
        launch, offsets = self._launch, dense(offsets)
        values, scales = (rows.values, rows.scales) if isinstance(rows, Int8Rows) else (rows, None)
        stack, weight_scales = self._weights_operand(weights, rows, offsets)
        located, (experts, outputs, depth) = locate(launch, stack), stack.shape
        height = len(values if gather is None else gather)
        is_aligned = located.is_aligned and not (outputs // parts | depth) % tiles.ALIGNMENT
        is_regular = is_aligned and values.itemsize <= 2 and located.first.dtype == values.dtype
        is_int8 = scales is not None
        if is_int8 and launch.architecture in tiles.WITH_SLOW_INT8:
            _warn_of_slow_int8(launch.architecture)
        tile = tiles.for_product(
            launch.architecture, job, height // experts, outputs, depth, is_regular, is_int8
        )
        tile = tile._replace(columns=min(tile.columns, widest or tile.columns))
        arguments = (
            *(dense(values), dense_or_none(scales), dense_or_none(gather)),
            *(*located, weight_scales, offsets, experts, outputs, depth),
        )
        grid = launch.persistent_grid(tile, height, outputs, experts)
        is_small = tile in (tiles.SMALL, tiles.PLAIN)
        options = tile.options(max(values.itemsize, located.first.itemsize))
        options |= {"STRIPS": tile.strips} | (launch.all_registers if is_small else {})
        if is_int8 and job != "down_backward":
            # The tile depends on the batch, and FMA contraction on the tile. Bits must not.
            options["enable_fp_fusion"] = False
        return _GemmLaunch(grid, arguments, options, stack)

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if dtype == torch.float32 else dtype

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        # In one layout, down to the strides of a single row, since the layout chooses the tile.
        x_1TD = dense(x_TD).flatten().view(1, *x_TD.shape)
        rows = quantization.quantize(self._launch, x_1TD, rotate, bf16_scales=False)
        return Int8Rows(rows.values[0], rows.scales[0], rotate)

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        return quantization.dequantize(self._launch, x_TD, dtype)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        rows = quantization.quantize(self._launch, weights_LND, rotate, bf16_scales=True)
        shape, dtype = weights_LND.shape, weights_LND[0].dtype
        return PackedWeights(
            rows.values, rows.scales, shape, dtype, self.description, rotate, gated
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        return Int8Rows(weights_LND.values[expert], weights_LND.scales[expert], weights_LND.rotated)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        combine.sum_rows(self._launch, rows_RD, slots_TK, probs_TK, sums_TD)

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        plan = self._plan_gemm("matmul", rows, gather_R, weights_LND, offsets)
        values = rows.values if isinstance(rows, Int8Rows) else rows
        height = len(values if gather_R is None else gather_R)
        out = self._empty(height, weights_LND.shape[1], dtype=dtype)
        self._launch(gemm.matmul, plan.grid, *plan.arguments, out, **plan.options)
        return out

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        dtype = _intermediate_dtype(rows_RD, weights_LND)
        terms = self.matmul(rows_RD, weights_LND, routes.offsets, dtype)
        self.sum_rows(terms, routes.slots, None, sums_TN)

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
        parts, z_width = activation.projections, weights_LZH.shape[1]
        dtype = x_TH.dtype if isinstance(x_TH, Tensor) else _intermediate_dtype(x_TH, weights_LZH)
        is_usual = bias_LZ is None and term_RZ is None and activation.curve == "silu"
        is_usual &= dtype.itemsize == 2 or self._launch.architecture not in tiles.BLACKWELL
        widest = None if is_usual else 128
        plan = self._plan_gemm(
            "gate_up", x_TH, routes.tokens, weights_LZH, routes.offsets, parts, widest
        )
        hidden = self._empty(len(routes), z_width // parts, dtype=dtype)
        if z_dtype is None:
            z = None
        elif z_out is not None and z_out.data_ptr() % tiles.ALIGNMENT == 0:
            z = z_out
        else:  # An unaligned pointer would compile a second kernel, with scalar stores.
            z = self._empty(len(routes), z_width, dtype=z_dtype)
        self._launch(
            gemm.gate_up, plan.grid, *plan.arguments,
            dense_or_none(bias_LZ), dense_or_none(term_RZ), dense(probs_R), hidden, z,
            hidden.shape[1], **_activation(activation), **plan.options,
        )  # fmt: skip
        if z is not None and z_out is not None and z is not z_out:
            z = z_out.copy_(z)
        # Quantisation is not fused: a row's scale depends on all its columns, and no tile has all.
        if isinstance(x_TH, Int8Rows):
            return self.quantize(hidden, x_TH.rotated), z
        return hidden, z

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
        plan = self._plan_gemm("down_backward", dy_TH, routes.tokens, weights_LIH, routes.offsets)
        height, width = len(routes), weights_LIH.shape[1]
        dtype = dy_TH.dtype if isinstance(dy_TH, Tensor) else _BEFORE_INT8
        dz = self._empty(height, z_RZ.shape[1], dtype=dtype)
        hidden = self._empty(height, width, dtype=dtype)
        dprobs = self._empty(height, -(-width // plan.options["COLUMNS"]), dtype=torch.float32)
        self._launch(
            gemm.down_backward, plan.grid, *plan.arguments,
            dense_or_none(term_RI), dense(probs_R), dense(z_RZ), dz, hidden, dprobs,
            **_activation(activation), **plan.options,
        )  # fmt: skip
        return dz, hidden, dprobs.sum(1)

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        wgrad.weight_gradient(self._launch, terms, out_LND, accumulate)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        int8_wgrad.weight_gradient(self._launch, terms, out_LND, accumulate, rotate)
