"""Rotating rows and rounding them to int8, and the way back.

A block is rotated on tensor cores, by a matrix of +-1, and normalised afterwards. The sums are
made in another order than the reference's, so a value next to a tie may round the other way.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import int8
from ..int8 import Int8Rows
from ..matrices import Stack, shape_proxy
from . import tiles
from .addresses import Located, addressable, in_units, locate, matrix_of, row_major, stride_unit
from .arithmetic import add_product, narrow, store
from .launch import Launcher

_BLOCK = tl.constexpr(int8.BLOCK)
_BLOCKS_PER_TILE = 64
_RESIDENT = 2
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_GAIN = tl.constexpr(int8.GAIN)
# Adding this rounds a small float32 to the nearest even integer, held in its low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)


# Never evicted, since a CUDA graph may hold the addresses.
@cache
def _rotation(tail: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Signs [2, BLOCK, BLOCK] and column norms [2, BLOCK]: of a whole block, and of the tail."""
    with torch.inference_mode(False), torch.device("cpu"):
        matrices = torch.zeros(2, int8.BLOCK, int8.BLOCK, dtype=torch.float32)
        for matrix, size in zip(matrices, (int8.BLOCK, tail or int8.BLOCK), strict=True):
            ones = torch.ones(size, dtype=torch.float32)
            matrix[:size, :size] = int8.dequantize(Int8Rows(ones.diag().char(), ones, True)).T
        return matrices.sign().to(device, dtype), matrices.abs().amax(1).to(device)


def rotation_for(
    dtype: torch.dtype, tail: int, rotate: bool, device: torch.device
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The Hadamard signs and norms for rows of a dtype. The signs are in bf16, except for fp16
    rows, which tensor cores multiply only by fp16."""
    sign_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
    return _rotation(tail, sign_dtype, device) if rotate else (None, None)


@triton.jit
def load_signs(signs):
    return tl.load(signs + tl.arange(0, _BLOCK)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :])


@triton.jit
def _rotated(values, signs, norms):
    sums = add_product(values, signs, tl.full(values.shape, 0, tl.float32))
    return sums * tl.load(norms + tl.arange(0, _BLOCK))[None, :]


@triton.jit
def _load_blocks(rows, is_live, starts, stride, depth, whole, tail, norms):
    """Line i of the result is the block of rows[i] that begins at column starts[i], rotated."""
    within = tl.arange(0, _BLOCK)[None, :]
    mask = is_live[:, None] & (starts[:, None] + within < depth)
    firsts = rows + starts.to(tl.int64) * stride
    values = tl.load(firsts[:, None] + within.to(tl.int64) * stride, mask, 0.0)
    if whole is None:
        result = values.to(tl.float32)
    else:
        result = _rotated(values, whole, norms)
        if tail is not None:
            is_tail = starts[:, None] + _BLOCK > depth
            result = tl.where(is_tail, _rotated(values, tail, norms + _BLOCK), result)
    return result


@triton.jit
def largest_bits(values):
    """Each row's absolute maximum, as bits: those keep their order, and put NaN above Inf."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def scales_and_inverses(largest, dropped_bits, ROTATED: tl.constexpr):
    """Scales and their reciprocals from `largest_bits`, rounded up to clear `dropped_bits`."""
    least = tl.full((), _TINY, tl.float32) * (_GAIN if ROTATED else 1.0)
    scales = tl.maximum(largest.to(tl.float32, bitcast=True) * (1 / 127), least)
    bits = (scales.to(tl.int32, bitcast=True) + dropped_bits) & ~dropped_bits
    scales = tl.where(largest < _INFINITY_BITS, bits, _NAN_BITS).to(tl.float32, bitcast=True)
    return scales, tl.div_rn(tl.full(scales.shape, 1, tl.float32), scales)


@triton.jit
def rounded(values, inverses):
    """Scales and rounds to int8. The FMA is spelt out, so that all compiled variants agree."""
    factors = inverses[:, None].broadcast_to(values.shape)
    bits = tl.fma(values, factors, tl.full(values.shape, _ROUNDER, tl.float32))
    return tl.where(factors > 0, bits.to(tl.int32, bitcast=True), 0).to(tl.int8)


@triton.jit
def _store_blocks(rows, is_live, starts, depth, values, inverses):
    columns = starts[:, None] + tl.arange(0, _BLOCK)[None, :]
    mask = is_live[:, None] & (columns < depth)
    tl.store(rows[:, None] + columns, rounded(values, inverses), mask)


@triton.jit(do_not_specialize=["experts", "dropped_bits"])
def quantize_rows(
    source, table, expert_stride, row_stride, column_stride,
    offsets, signs, norms, out, out_scales, experts, height, depth, dropped_bits,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, HAS_TAIL: tl.constexpr, IS_LONG: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    """A tile is BLOCKS blocks of each of ROWS rows. Only what a long row has beyond them is read
    twice. One block of a long row is too little to be worth its registers, and is not held."""
    SPAN: tl.constexpr = BLOCKS * _BLOCK
    HELD: tl.constexpr = 0 if IS_LONG and BLOCKS == 1 else SPAN
    whole = None if signs is None else load_signs(signs)
    tail = load_signs(signs + _BLOCK * _BLOCK) if HAS_TAIL else None
    lines = tl.arange(0, ROWS * BLOCKS)
    starts = lines % BLOCKS * _BLOCK
    if UNIT > 1:
        row_stride = in_units(row_stride, UNIT)
    start, programs = tl.program_id(0), tl.num_programs(0)
    for expert in range(experts):
        count = (height + ROWS - 1) // ROWS
        if offsets is not None:
            count = tl.where(tl.load(offsets + expert + 1) > tl.load(offsets + expert), count, 0)
        matrix = matrix_of(source, table, expert_stride, expert)
        for tile in range(start, count, programs):
            ids = tl.cast(tile, tl.int64) * ROWS + lines // BLOCKS
            rows, is_live = matrix + ids * row_stride, ids < height
            largest = tl.full((ROWS * BLOCKS,), 0, tl.int32)
            if HELD:
                head = _load_blocks(rows, is_live, starts, column_stride, depth, whole, tail, norms)
                largest = largest_bits(head)
            if IS_LONG:
                for done in range(HELD, depth, SPAN):
                    rest = _load_blocks(
                        rows, is_live, starts + done, column_stride, depth, whole, tail, norms
                    )
                    largest = tl.maximum(largest, largest_bits(rest))
            largest = tl.max(largest.reshape(ROWS, BLOCKS), 1, keep_dims=True)
            largest = largest.broadcast_to(ROWS, BLOCKS).reshape(ROWS * BLOCKS)

            scales, inverses = scales_and_inverses(largest, dropped_bits, signs is not None)
            ids += tl.cast(expert, tl.int64) * height
            tl.store(out_scales + ids, scales, is_live & (starts == 0))
            if HELD:
                _store_blocks(out + ids * depth, is_live, starts, depth, head, inverses)
            if IS_LONG:
                for done in range(HELD, depth, SPAN):
                    rest = _load_blocks(
                        rows, is_live, starts + done, column_stride, depth, whole, tail, norms
                    )
                    _store_blocks(out + ids * depth, is_live, starts + done, depth, rest, inverses)
        start = (start + programs - count % programs) % programs


def _quantize(
    launch: Launcher,
    source: Located,
    like: Tensor,
    rotate: bool,
    bf16_scales: bool = False,
    offsets: Tensor | None = None,
    unit: int = 1,
) -> Int8Rows:
    """`like` has the shape and dtype of the matrices, and `unit` is their `stride_unit`."""
    experts, height, depth = like.shape
    values = like.new_empty(like.shape, dtype=torch.int8)
    scales = like.new_empty(experts, height, dtype=torch.float32)
    tail = depth % int8.BLOCK
    rotation = rotation_for(like.dtype, tail, rotate, launch.device)

    is_aligned = unit > 1 or source.is_aligned
    tile = tiles.for_quantizing(
        launch.architecture, depth, like.itemsize, is_aligned, source.column_stride != 1
    )
    launch(
        quantize_rows,
        (min(experts * -(-height // tile.rows), launch.multiprocessors * _RESIDENT),),
        *source, offsets, *rotation, values, scales, experts, height, depth, 0xFFFF * bf16_scales,
        ROWS=tile.rows, BLOCKS=tile.blocks, HAS_TAIL=rotate and tail > 0,
        IS_LONG=depth > tile.blocks * int8.BLOCK, num_warps=tile.warps, num_stages=tile.stages,
        UNIT=unit, **launch.all_registers,
    )  # fmt: skip
    return Int8Rows(values, scales, rotate)


def quantize(
    launch: Launcher, stack: Stack, rotate: bool, bf16_scales: bool, offsets: Tensor | None = None
) -> Int8Rows:
    """Quantises each row of [L, N, D] matrices. Given `offsets`, idle experts' are not written."""
    stack = addressable(stack)
    return _quantize(
        launch, locate(launch, stack), shape_proxy(stack), rotate, bf16_scales, offsets
    )


def quantize_tokens(launch: Launcher, x_TD: Tensor, rotate: bool) -> Int8Rows:
    x = row_major(x_TD)
    source = Located(x, None, 0, x.stride(0), 1)
    rows = _quantize(launch, source, x[None], rotate, unit=stride_unit(x))
    return Int8Rows(rows.values[0], rows.scales[0], rotate)


@triton.jit(do_not_specialize=["height", "scale_stride"], do_not_specialize_on_alignment=["scales"])
def dequantize_rows(
    values, row_stride, scales, scale_stride, signs, norms, out, height, depth, ROWS: tl.constexpr
):
    """A program keeps to one block of columns, and so to one rotation."""
    within = tl.arange(0, _BLOCK)
    columns = tl.program_id(0) * _BLOCK + within
    if signs is not None:
        first = (tl.program_id(0) == depth // _BLOCK).to(tl.int32) * _BLOCK
        back = tl.load(signs + (first + within[None, :]) * _BLOCK + within[:, None])
    for tile in range(tl.program_id(1), (height + ROWS - 1) // ROWS, tl.num_programs(1)):
        ids = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        places = ids[:, None] * row_stride + columns[None, :]
        mask = (ids < height)[:, None] & (columns < depth)[None, :]
        block = tl.load(values + places, mask, 0).to(tl.float32)
        if signs is not None:
            block = _rotated(narrow(block, tl.bfloat16), back, norms + first)
        block *= tl.load(scales + ids * scale_stride, ids < height, 0.0)[:, None]
        store(out + ids[:, None] * depth + columns[None, :], block, mask)


def dequantize(launch: Launcher, rows: Int8Rows, dtype: torch.dtype) -> Tensor:
    """Scales int8 rows and undoes their rotation. They may have any number of leading axes."""
    values, scales = row_major(rows.values.flatten(0, -2)), rows.scales.flatten()
    out, (height, depth) = values.new_empty(rows.values.shape, dtype=dtype), values.shape
    tail, blocks = depth % int8.BLOCK, -(-depth // int8.BLOCK)
    rotation = rotation_for(torch.bfloat16, tail, rows.rotated, launch.device)
    sharers = min(-(-height // _BLOCKS_PER_TILE), -(-launch.multiprocessors * _RESIDENT // blocks))
    launch(
        dequantize_rows, (blocks, sharers), values, values.stride(0), scales, scales.stride(0),
        *rotation, out, height, depth, ROWS=_BLOCKS_PER_TILE, num_warps=8, num_stages=2,
        **({} if rows.rotated else launch.all_registers),
    )  # fmt: skip
    return out
