"""Wgrad in int8: list each expert's rows, quantise their columns, and multiply.

An expert's rows, from one term after another, are padded with zeros to whole *blocks*. Each side is
written as [blocks, columns, BLOCK], since int8 tensor cores want the summed axis innermost. The
blocks of a *span* share their scales, and are few enough for int32 sums.

With n rows before it, expert e begins at block n // BLOCK + e, and its spans are numbered likewise.
That leaves room however the rows fall, so the host needs no counts. The gaps are never read.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import int8
from ..matrices import Stack
from ..protocol import OuterProduct
from . import tiles
from .addresses import address_at, matrix_of
from .arithmetic import add_product
from .gemm import tile_position
from .launch import Launcher
from .quantization import largest_bits, load_signs, rotation_for, rounded, scales_and_inverses
from .wgrad import FIELDS, TYPES, launch_sums, most_rows, store_tile, term_table, uniform_terms

_BLOCK = tl.constexpr(int8.BLOCK)
_SPAN = tl.constexpr(int8.ROWS_PER_SCALE)
_RESIDENT = 2


@triton.jit
def _place(bounds, expert):
    """The expert's number of rows, its first block and its first span."""
    before = tl.load(bounds + expert)
    count = tl.load(bounds + expert + 1) - before
    return count, before // _BLOCK + expert, before // _SPAN + expert


@triton.jit
def _row_addresses(fields, ids, is_live, itemsize, SIDE: tl.constexpr):
    gather = tl.load(fields + 3 + SIDE)
    if gather != 0:
        ids = tl.load(gather.to(tl.pointer_type(tl.int64)) + ids, is_live, 0)
    return tl.load(fields + SIDE) + ids * tl.load(fields + 5 + SIDE) * itemsize


@triton.jit(do_not_specialize=["term_count", "left_size", "right_size"])
def list_rows(terms, term_count, bounds, left_size, right_size, lefts, rights, spans):
    """Writes the address of each row of each block, and each span's first row and number of rows.
    An expert's programs take its spans in turn. The sizes are those of an element, in bytes."""
    expert = tl.program_id(0)
    count, first_block, first_span = _place(bounds, expert)
    span_count = ((count + _SPAN - 1) // _SPAN).to(tl.int32)
    for span in range(tl.program_id(1), span_count, tl.num_programs(1)):
        done = tl.cast(span, tl.int64) * _SPAN
        start = first_block * _BLOCK + done
        tl.store(spans + 2 * (first_span + span), start)
        tl.store(spans + 2 * (first_span + span) + 1, tl.minimum(count - done, _SPAN))
        places = start + tl.arange(0, _SPAN)
        within = done + tl.arange(0, _SPAN)  # counted from the expert's first row in the term
        for term in range(term_count):
            fields = terms + term * FIELDS
            offsets = address_at(fields + 2, tl.int64) + expert
            first, last = tl.load(offsets), tl.load(offsets + 1)
            ids, is_live = first + within, (within >= 0) & (within < last - first)
            tl.store(lefts + places, _row_addresses(fields, ids, is_live, left_size, 0), is_live)
            tl.store(rights + places, _row_addresses(fields, ids, is_live, right_size, 1), is_live)
            within -= last - first


@triton.jit
def _load_columns(
    addresses, count, columns, width, signs, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
):
    """[columns, BLOCK] of a block whose first `count` rows exist: rotated, but for the norm."""
    is_live = tl.arange(0, _BLOCK) < count
    rows = tl.load(addresses + tl.arange(0, _BLOCK), is_live, 0).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        rows = tl.multiple_of(rows, 16)
    mask = (columns < width)[:, None] & is_live[None, :]
    values = tl.load(rows[None, :] + columns[:, None], mask, 0.0)
    if signs is None:
        return values.to(tl.float32)
    else:
        return add_product(values, signs, tl.full(values.shape, 0, tl.float32))


@triton.jit(do_not_specialize=["span_count"])
def quantize_columns(
    addresses, spans, span_count, signs, norms, out, out_scales, width,
    DTYPE: tl.constexpr, ALIGNED: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A tile is some columns of a span. It is read for its scales, and again to be rounded."""
    whole = None if signs is None else load_signs(signs)
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    for tile in range(tl.program_id(0), span_count * column_tiles, tl.num_programs(0)):
        span = tl.cast(tile // column_tiles, tl.int64)
        columns = tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        start = tl.multiple_of(tl.load(spans + 2 * span), _BLOCK)
        count = tl.load(spans + 2 * span + 1).to(tl.int32)
        largest = tl.full((COLUMNS,), 0, tl.int32)
        for done in tl.range(0, count, _BLOCK, num_stages=STAGES):
            block = _load_columns(
                addresses + start + done, count - done, columns, width, whole, DTYPE, ALIGNED
            )
            largest = tl.maximum(largest, largest_bits(block))
        scales, inverses = scales_and_inverses(largest, 0, signs is not None)
        if norms is not None:
            scales *= tl.load(norms)
        tl.store(out_scales + span * width + columns, scales, columns < width)
        places = columns[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        for done in tl.range(0, count, _BLOCK, num_stages=STAGES):
            block = _load_columns(
                addresses + start + done, count - done, columns, width, whole, DTYPE, ALIGNED
            )
            lines = out + (start + done) * width
            tl.store(lines + places, rounded(block, inverses), (columns < width)[:, None])


@triton.jit
def _add_step(lefts, rights, step, exact, STEP: tl.constexpr):
    left, left_places, height = lefts  # triton 3.6 cannot unpack nested tuples
    right, right_places, width = rights
    done = tl.cast(step, tl.int64) * STEP
    start, within = done // _BLOCK * _BLOCK, tl.multiple_of(done % _BLOCK, STEP)
    return add_product(
        tl.load(left + (start * height + within) + left_places),
        tl.load(right + (start * width + within) + right_places),
        exact,
    )


@triton.jit
def _scaled(exact, by_row, by_column, span):
    left, rows, height = by_row
    right, columns, width = by_column
    sums = exact.to(tl.float32) * tl.load(left + span * height + rows, rows < height, 0.0)[:, None]
    return sums * tl.load(right + span * width + columns, columns < width, 0.0)[None, :]


@triton.jit(do_not_specialize=["shares", "accumulates"])
def sum_int8_outer_products(
    left, left_scales, right, right_scales, bounds,
    shares, out, table, expert_stride, row_stride, column_stride, height, width, accumulates,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, IS_FLAT: tl.constexpr,
):  # fmt: skip
    """The int8 wgrad GEMM. For split-K, an expert's spans are cut into `shares`, and `out` has a
    matrix for each. A flat loop keeps its loads pipelined from one span to the next."""
    row_tiles, column_tiles = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    matrix = tl.program_id(0) // (row_tiles * column_tiles)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    down, across = tile_position(tile, row_tiles, column_tiles)
    rows, columns = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)

    count, first_block, first_span = _place(bounds, matrix // shares)
    length = (count + shares * _SPAN - 1) // (shares * _SPAN) * _SPAN
    skipped = matrix % shares * length
    count = tl.maximum(tl.minimum(length, count - skipped), 0)
    # Rotation spreads the last block's rows over all of it.
    steps = ((count + _BLOCK - 1) // _BLOCK).to(tl.int32) * (_BLOCK // STEP)
    first_block += skipped // _BLOCK
    first_span += skipped // _SPAN

    # Past the edge the last line is repeated, so that these loads need no mask.
    left_places = tl.minimum(rows, height - 1)[:, None] * _BLOCK + tl.arange(0, STEP)[None, :]
    right_places = tl.minimum(columns, width - 1)[None, :] * _BLOCK + tl.arange(0, STEP)[:, None]
    lefts = left + first_block * _BLOCK * height, left_places, height
    rights = right + first_block * _BLOCK * width, right_places, width
    by_row, by_column = (left_scales, rows, height), (right_scales, columns, width)
    STEPS: tl.constexpr = _SPAN // STEP
    sums, zeros = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.int32)
    if IS_FLAT:
        exact = zeros
        for step in range(steps):
            exact = _add_step(lefts, rights, step, exact, STEP)
            done = tl.cast(step, tl.int32) + 1
            if (done % STEPS == 0) | (done == steps):
                span = first_span + (done - 1) // STEPS
                sums += _scaled(exact, by_row, by_column, span)
                # Zeros. A constant would leave the branch, and be selected in every step.
                exact = tl.full((ROWS, COLUMNS), tl.minimum(span, 0), tl.int32)
    else:
        for first in tl.range(0, steps, STEPS, disable_licm=True):
            exact = zeros
            for step in range(first, tl.minimum(first + STEPS, steps)):
                exact = _add_step(lefts, rights, step, exact, STEP)
            span = first_span + first // STEPS
            sums += _scaled(exact, by_row, by_column, span)
    store_tile(
        sums, matrix_of(out, table, expert_stride, matrix), row_stride, column_stride,
        down, across, height, width, accumulates, steps, 4,
    )  # fmt: skip


def _quantized(
    launch: Launcher, like: Tensor, addresses: Tensor, spans: Tensor, rotate: bool
) -> tuple[Tensor, Tensor]:
    """The values and scales of one side, whose rows have the width and dtype of `like`."""
    width = like.shape[1]
    values = like.new_empty(len(addresses), width, int8.BLOCK, dtype=torch.int8)
    scales = like.new_empty(len(spans), width, dtype=torch.float32)
    tile = tiles.for_columns(launch.architecture, width, like.itemsize)
    launch(
        quantize_columns,
        (min(len(spans) * -(-width // tile.rows), launch.multiprocessors * _RESIDENT),),
        addresses, spans, len(spans), *rotation_for(like.dtype, 0, rotate, launch.device),
        values, scales, width, DTYPE=TYPES[like.dtype], ALIGNED=not width % tiles.ALIGNMENT,
        COLUMNS=tile.rows, STAGES=tile.stages, num_warps=tile.warps, **launch.all_registers,
    )  # fmt: skip
    return values, scales


def weight_gradient(
    launch: Launcher, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
) -> None:
    terms, (experts, height, width) = uniform_terms(terms), out_LND.shape
    (left, right, bounds, *_), rows = terms[0], most_rows(terms)
    if len(terms) > 1:
        bounds = torch.stack([term.offsets for term in terms]).sum(0)
    lefts, rights = bounds.new_empty(2, rows // int8.BLOCK + experts, int8.BLOCK)
    spans = bounds.new_zeros(rows // int8.ROWS_PER_SCALE + experts, 2)
    launch(
        list_rows, (experts, min(len(spans) // experts, launch.multiprocessors)),
        term_table(launch, terms), len(terms), bounds,
        left.itemsize, right.itemsize, lefts, rights, spans, num_warps=8,
    )  # fmt: skip
    operands = (
        *_quantized(launch, left, lefts, spans, rotate),
        *_quantized(launch, right, rights, spans, rotate),
        bounds,
    )
    is_regular = not (height | width) % tiles.ALIGNMENT
    tile = tiles.choose(
        launch.architecture, "int8_weight_gradient", height, width, int8.BLOCK, is_regular
    )
    tile = tile._replace(depth_bytes=min(tile.depth_bytes, int8.BLOCK))
    launch_sums(
        launch, sum_int8_outer_products, operands, tile, rows // experts // int8.ROWS_PER_SCALE,
        out_LND, accumulate, **tile.options(1),
        IS_FLAT=launch.architecture not in tiles.WITH_TENSOR_MEMORY,
    )  # fmt: skip
