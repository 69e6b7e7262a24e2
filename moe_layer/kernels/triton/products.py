"""The host's side of the GEMMs in `gemm`: their operands, their tiles and their results."""

from typing import Any, Literal, cast

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from ..protocol import Rows
from ..routes import Routes
from . import advice, epilogues, gemm, quantization, tiles
from .addresses import addressable, dense, dense_or_none, descriptor, locate, row_major, stride_unit
from .arithmetic import INTERPRETED
from .launch import Launcher

_THIN = 64  # weights with a side this short are adapters or biases
# The dtype of values that backward quantises next, where range matters and precision does not.
_BEFORE_INT8 = torch.bfloat16
_EPILOGUES = {
    "matmul": epilogues.store_product,
    "gate_up": epilogues.activate,
    "down_backward": epilogues.activate_backward,
}


def intermediate_dtype(rows: Rows, weights: Weights) -> torch.dtype:
    """The dtype of a GEMM's result that another kernel reads: bf16 if the model is in it, or else
    float32, since fp16 lacks the range."""
    dtype = shape_proxy(weights).dtype if isinstance(rows, Int8Rows) else rows.dtype
    return dtype if dtype == torch.bfloat16 else torch.float32


def floating_weights(launch: Launcher, weights: Weights, dtype: torch.dtype) -> Stack:
    """The weights as they multiply floating rows of `dtype`."""
    if isinstance(weights, PackedWeights):
        packed = Int8Rows(weights.values, weights.scales, weights.rotated)
        return quantization.dequantize(launch, packed, dtype).mT
    # As autocast would. Adapters and biases are thin, and cheap to multiply unrounded.
    if dtype.itemsize > 2 or weights[0].dtype == dtype or min(weights.shape[1:]) <= _THIN:
        return addressable(weights)
    if isinstance(weights, WeightList):
        narrowed = tuple(matrix.to(dtype) for matrix in weights.tensors)
        return addressable(WeightList(narrowed, weights.transposed))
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


def _descriptors(
    tile: tiles.Tile, values: Tensor, gather: Tensor | None, stack: Stack, parts: int
) -> tuple[Any, Any]:
    """Of the rows and of the weights, for those that TMA can load."""
    if not tile.descriptors:
        return None, None
    step = tile.step(values.itemsize)
    of_rows = descriptor(values, (tile.rows, step)) if gather is None else None
    if isinstance(stack, WeightList):
        return of_rows, None
    if stack.stride(2) != 1 and parts == 1:
        return of_rows, descriptor(stack.mT, (1, step, tile.columns))
    block = 1, parts, tile.columns // parts, step
    return of_rows, descriptor(stack.unflatten(1, (parts, -1)), block)


class _Gemm:
    """A grouped GEMM's operands and tile, ready for its epilogue's arguments.

    `parts` is the number of projections that lie side by side in the outputs. An epilogue that
    `is_heavy` needs more registers than the table's tiles leave. One that `may_quantize` its
    rows does so if the table has a tile for that.
    """

    def __init__(
        self,
        launch: Launcher,
        kernel: Literal["matmul", "gate_up", "down_backward"],
        rows: Rows,
        gather: Tensor | None,
        weights: Weights,
        offsets: Tensor,
        parts: int = 1,
        is_heavy: bool = False,
        may_quantize: bool = False,
    ) -> None:
        values, scales = (rows.values, rows.scales) if isinstance(rows, Int8Rows) else (rows, None)
        values, gather, offsets = row_major(values), dense_or_none(gather), dense(offsets)
        # Held, since an address table points into it.
        self._stack, weight_scales = _weights_operand(launch, weights, rows, offsets)
        located, (experts, outputs, depth) = locate(launch, self._stack), self._stack.shape
        self.height, width = len(values if gather is None else gather), outputs // parts
        is_aligned = located.is_aligned and not (width | depth) % tiles.ALIGNMENT
        is_regular = is_aligned and values.itemsize <= 2 and located.first.dtype == values.dtype

        if scales is not None:
            advice.check_int8(launch.architecture)
        job = cast(tiles.Job, kernel if scales is None else f"int8_{kernel}")
        self.quantizes = (
            may_quantize and is_regular and tiles.holds_rows(launch.architecture, width, parts)
        )
        tile = tiles.for_product(
            launch.architecture, "quantizing_gate_up" if self.quantizes else job,
            self.height // experts, outputs, depth, is_regular,
        )  # fmt: skip
        self.tile = tile = tiles.with_fewer_sums(tile) if is_heavy else tile
        options: dict[str, Any] = tile.options(max(values.itemsize, located.first.itemsize))
        turn = options["STEP"] * (2 if tile.loop == "paired" else 1)
        is_whole = not (depth % turn or outputs % tile.columns)
        options["STRIPS"] = tile.strips
        options |= launch.registers_for(tile)
        # An int8 tile depends on the batch, and FMA contraction on the tile. Bits must not.
        options["enable_fp_fusion"] = scales is None or kernel == "down_backward"

        by_row = values.stride(0), scales, 0 if scales is None else scales.stride(0), gather
        sizes = weight_scales, offsets, experts, width, depth
        self._is_asynchronous = tile.loop == "asynchronous" and is_whole and not INTERPRETED
        self._operands: tuple[Any, ...]
        if self._is_asynchronous:
            self._operands = values, *by_row, *located, *sizes
            options |= {"EPILOGUE": _EPILOGUES[kernel], "PARTS": parts, "STAGES": tile.stages}
            options |= {"CURVE": None, "GATED": False}
        else:
            of_rows, of_weights = _descriptors(tile, values, gather, self._stack, parts)
            by_expert = of_weights or located.first, *located[1:]
            self._operands = of_rows or values, *by_row, *by_expert, *sizes
            options |= {"UNIT": stride_unit(values), "IS_WHOLE": is_whole, "LOOP": tile.loop}
        self._launch, self._kernel, self._options = launch, getattr(gemm, kernel), options
        self._grid = launch.persistent_grid(tile, self.height, outputs, experts)

    def run(self, *arguments: Any, activation: Activation | None = None) -> None:
        kernel, options = self._kernel, self._options
        if activation is not None:
            clamp = None if activation.clamp is None else float(activation.clamp)
            arguments += clamp, float(activation.offset)
            options = options | {"CURVE": activation.curve, "GATED": activation.gated}
        if self._is_asynchronous:
            from .asynchronous_gemm import asynchronous_gemm

            kernel, arguments = asynchronous_gemm, (arguments,)
        self._launch(kernel, self._grid, *self._operands, *arguments, **options)


def matmul(
    launch: Launcher,
    rows: Rows,
    weights_LND: Weights,
    offsets: Tensor,
    dtype: torch.dtype,
    gather_R: Tensor | None = None,
) -> Tensor:
    product = _Gemm(launch, "matmul", rows, gather_R, weights_LND, offsets)
    out = launch.empty(product.height, weights_LND.shape[1], dtype=dtype)
    product.run(out)
    return out


def _is_usual(activation: Activation, *extras: Tensor | None) -> bool:
    """Whether the epilogue is the one for whose registers the table's tiles were chosen."""
    is_swiglu = activation.curve == "silu" and activation.gated and activation.clamp is None
    return is_swiglu and all(extra is None for extra in extras)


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
    is_int8, rotate = isinstance(x_TH, Int8Rows), isinstance(x_TH, Int8Rows) and x_TH.rotated
    dtype = x_TH.dtype if isinstance(x_TH, Tensor) else intermediate_dtype(x_TH, weights_LZH)
    is_usual = _is_usual(activation, bias_LZ, term_RZ)
    is_usual &= dtype.itemsize == 2 or launch.architecture not in tiles.BLACKWELL
    product = _Gemm(
        launch, "gate_up", x_TH, routes.tokens, weights_LZH, routes.offsets, parts,
        is_heavy=not is_usual, may_quantize=is_usual and is_int8 and dtype == torch.bfloat16,
    )  # fmt: skip
    folds = product.quantizes
    hidden = launch.empty(len(routes), z_width // parts, dtype=torch.int8 if folds else dtype)
    scales = launch.empty(len(routes), dtype=torch.float32) if folds else None
    rotation = quantization.rotation_for(dtype, 0, rotate and folds, launch.device)
    if z_dtype is None:
        z = None
    elif z_out is not None and z_out.data_ptr() % tiles.ALIGNMENT == 0:
        z = z_out
    else:  # An unaligned pointer would compile a second kernel, with scalar stores.
        z = launch.empty(len(routes), z_width, dtype=z_dtype)
    product.run(
        dense_or_none(bias_LZ), dense_or_none(term_RZ), dense(probs_R), hidden, scales, *rotation,
        z, activation=activation,
    )  # fmt: skip
    if z is not None and z_out is not None and z is not z_out:
        z = z_out.copy_(z)
    if scales is not None:
        return Int8Rows(hidden, scales, rotate), z
    return quantization.quantize_tokens(launch, hidden, rotate) if is_int8 else hidden, z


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
    height, (_, width, depth) = len(routes), weights_LIH.shape
    # Two residents have no registers to spare, for masks or for the weights' addresses.
    is_usual = _is_usual(activation, term_RI) and not (width | depth) % 128
    is_usual &= isinstance(dy_TH, Int8Rows) or not isinstance(weights_LIH, WeightList)
    product = _Gemm(
        launch, "down_backward", dy_TH, routes.tokens, weights_LIH, routes.offsets,
        is_heavy=not is_usual,
    )  # fmt: skip
    dtype = dy_TH.dtype if isinstance(dy_TH, Tensor) else _BEFORE_INT8
    dz = launch.empty(height, z_RZ.shape[1], dtype=dtype)
    hidden = launch.empty(height, width, dtype=dtype)
    dprobs = launch.empty(height, -(-width // product.tile.columns), dtype=torch.float32)
    product.run(
        dense_or_none(term_RI), dense(probs_R), dense(z_RZ), dz, hidden, dprobs,
        activation=activation,
    )  # fmt: skip
    return dz, hidden, dprobs.sum(1)
