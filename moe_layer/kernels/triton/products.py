"""The host's side of the GEMMs in `gemm`: their operands, their tiles and their results."""

import math
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from ..protocol import Rows
from ..routes import Routes
from . import gemm, quantization, tiles
from .addresses import addressable, dense, dense_or_none, locate, row_major, stride_unit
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


def intermediate_dtype(rows: Rows, weights: Weights) -> torch.dtype:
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


def floating_weights(launch: Launcher, weights: Weights, dtype: torch.dtype) -> Stack:
    """The weights as they multiply floating rows of `dtype`."""
    if isinstance(weights, PackedWeights):
        packed = Int8Rows(weights.values, weights.scales, weights.rotated)
        return quantization.dequantize(launch, packed, dtype).mT
    # As autocast would. Adapters and biases are thin, and cheap to multiply unrounded.
    if dtype.itemsize > 2 or weights[0].dtype == dtype or min(weights.shape[1:]) <= _THIN:
        return addressable(weights)
    if isinstance(weights, WeightList):
        cast = tuple(matrix.to(dtype) for matrix in weights.tensors)
        return addressable(WeightList(cast, weights.transposed))
    return weights.to(dtype)


def _weights_operand(
    launch: Launcher, weights: Weights, rows: Rows, offsets: Tensor
) -> tuple[Stack, Tensor | None]:
    """The weights in the form that multiplies these rows, and their scales if that is int8."""
    if isinstance(rows, Tensor):
        return floating_weights(launch, weights, rows.dtype), None
    if isinstance(weights, PackedWeights):
        if not weights.transposed:
            return weights.values, weights.scales
        weights = floating_weights(launch, weights, _BEFORE_INT8)
    packed = quantization.quantize(launch, weights, rows.rotated, True, offsets)
    return packed.values, packed.scales


def _plan_gemm(
    launch: Launcher,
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
    offsets = dense(offsets)
    values, scales = (rows.values, rows.scales) if isinstance(rows, Int8Rows) else (rows, None)
    values = row_major(values)
    stack, weight_scales = _weights_operand(launch, weights, rows, offsets)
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
        *(values, values.stride(0), scales, 0 if scales is None else scales.stride(0)),
        *(dense_or_none(gather), *located, weight_scales, offsets, experts, outputs, depth),
    )
    grid = launch.persistent_grid(tile, height, outputs, experts)
    is_small = tile in (tiles.SMALL, tiles.PLAIN)
    options = tile.options(max(values.itemsize, located.first.itemsize))
    options |= {"STRIPS": tile.strips, "UNIT": stride_unit(values)}
    options |= launch.all_registers if is_small else {}
    if is_int8 and job != "down_backward":
        # The tile depends on the batch, and FMA contraction on the tile. Bits must not.
        options["enable_fp_fusion"] = False
    return _GemmLaunch(grid, arguments, options, stack)


def matmul(
    launch: Launcher,
    rows: Rows,
    weights_LND: Weights,
    offsets: Tensor,
    dtype: torch.dtype,
    gather_R: Tensor | None = None,
) -> Tensor:
    plan = _plan_gemm(launch, "matmul", rows, gather_R, weights_LND, offsets)
    values = rows.values if isinstance(rows, Int8Rows) else rows
    height = len(values if gather_R is None else gather_R)
    out = launch.empty(height, weights_LND.shape[1], dtype=dtype)
    launch(gemm.matmul, plan.grid, *plan.arguments, out, **plan.options)
    return out


def gate_up(
    launch: Launcher,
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
    dtype = x_TH.dtype if isinstance(x_TH, Tensor) else intermediate_dtype(x_TH, weights_LZH)
    is_usual = bias_LZ is None and term_RZ is None and activation.curve == "silu"
    is_usual &= dtype.itemsize == 2 or launch.architecture not in tiles.BLACKWELL
    widest = None if is_usual else 128
    plan = _plan_gemm(
        launch, "gate_up", x_TH, routes.tokens, weights_LZH, routes.offsets, parts, widest
    )
    hidden = launch.empty(len(routes), z_width // parts, dtype=dtype)
    if z_dtype is None:
        z = None
    elif z_out is not None and z_out.data_ptr() % tiles.ALIGNMENT == 0:
        z = z_out
    else:  # An unaligned pointer would compile a second kernel, with scalar stores.
        z = launch.empty(len(routes), z_width, dtype=z_dtype)
    launch(
        gemm.gate_up, plan.grid, *plan.arguments,
        dense_or_none(bias_LZ), dense_or_none(term_RZ), dense(probs_R), hidden, z,
        hidden.shape[1], **_activation(activation), **plan.options,
    )  # fmt: skip
    if z is not None and z_out is not None and z is not z_out:
        z = z_out.copy_(z)
    # Quantisation is not fused: a row's scale depends on all its columns, and no tile has all.
    if isinstance(x_TH, Int8Rows):
        return quantization.quantize_tokens(launch, hidden, x_TH.rotated), z
    return hidden, z


def down_backward(
    launch: Launcher,
    dy_TH: Rows,
    weights_LIH: Weights,
    routes: Routes,
    probs_R: Tensor,
    activation: Activation,
    z_RZ: Tensor,
    term_RI: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    plan = _plan_gemm(launch, "down_backward", dy_TH, routes.tokens, weights_LIH, routes.offsets)
    height, width = len(routes), weights_LIH.shape[1]
    dtype = dy_TH.dtype if isinstance(dy_TH, Tensor) else _BEFORE_INT8
    dz = launch.empty(height, z_RZ.shape[1], dtype=dtype)
    hidden = launch.empty(height, width, dtype=dtype)
    dprobs = launch.empty(height, -(-width // plan.options["COLUMNS"]), dtype=torch.float32)
    launch(
        gemm.down_backward, plan.grid, *plan.arguments,
        dense_or_none(term_RI), dense(probs_R), dense(z_RZ), dz, hidden, dprobs,
        **_activation(activation), **plan.options,
    )  # fmt: skip
    return dz, hidden, dprobs.sum(1)
