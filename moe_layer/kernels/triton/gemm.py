"""The grouped GEMMs of forward and dgrad: one main loop, and three epilogues.

Programs are persistent. Each walks through the experts and takes every n-th tile of them all, so
the host need not know how the rows fall. A tile never holds rows of two experts, and one program
makes all of its sums. Row numbers are int64, and so is the offset of every row's start.

Epilogues take a tile in strips of columns, since a whole one would not fit in registers. For
the same reason their addresses are not hoisted out of the loops (`disable_licm`). Scales are None
unless the operands are int8.
"""

import triton
import triton.language as tl

from .addresses import in_units, matrix_of
from .arithmetic import add_product, store
from .curves import up_factor, value_and_backward

_BAND = tl.constexpr(8)
# Scales may lie anywhere in the wire's rows. One compiled kernel serves all such layouts.
_gemm_kernel = triton.jit(
    do_not_specialize=["experts", "scale_stride"], do_not_specialize_on_alignment=["row_scales"]
)


@triton.jit
def tile_position(tile, row_tiles, column_tiles):
    """Swizzles tiles, column by column through a band of rows, so that neighbours share L2."""
    top = tile // (_BAND * column_tiles) * _BAND
    height = tl.minimum(row_tiles - top, _BAND)
    within = tile - top * column_tiles
    return top + within % height, within // height


@triton.jit
def _group(offsets, expert, start, column_tiles, ROWS: tl.constexpr):
    """The expert's rows and row tiles, and this program's first tile of the next expert."""
    first, last = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    row_tiles = (tl.maximum(last - first + ROWS - 1, 0) // ROWS).to(tl.int32)
    programs = tl.num_programs(0)
    following = (start + programs - row_tiles * column_tiles % programs) % programs
    return first, last, row_tiles, following


@triton.jit
def _main_loop(
    rows, row_stride, row_scales, scale_stride, gather, ids, last,
    matrix, output_stride, depth_stride, columns, has_column, depth, STEP: tl.constexpr,
):  # fmt: skip
    """Accumulates one tile along the depth. Returns it in float32, with the rows' scales applied
    but not the weights'. Rows past the expert's last repeat it, so their loads need no mask."""
    sources = tl.minimum(ids, last - 1)
    if gather is not None:
        sources = tl.load(gather + sources)
    steps = tl.arange(0, STEP)
    left = rows + sources[:, None] * row_stride + steps[None, :]
    right = matrix + columns.to(tl.int64)[None, :] * output_stride
    right += steps.to(tl.int64)[:, None] * depth_stride
    sums = tl.full(
        (ids.shape[0], columns.shape[0]), 0, tl.float32 if row_scales is None else tl.int32
    )
    for done in range(0, depth, STEP):
        has_step = steps < depth - done
        sums = add_product(
            tl.load(left, has_step[None, :], 0),
            tl.load(right, has_step[:, None] & has_column[None, :], 0),
            sums,
        )
        left += STEP
        right += tl.cast(depth_stride, tl.int64) * STEP
    if row_scales is not None:
        sums = sums.to(tl.float32) * tl.load(row_scales + sources * scale_stride)[:, None]
    return sums


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def column_strips(tile, STRIPS: tl.constexpr):
    if STRIPS == 1:
        return (tile,)
    elif STRIPS == 2:
        return _halves(tile)
    else:
        tl.static_assert(STRIPS == 4)
        left, right = _halves(tile)
        first, second = _halves(left)
        third, fourth = _halves(right)
        return first, second, third, fourth


@triton.jit
def _strip(values, top, last, row_length, column, width):
    """Addresses a strip shaped like `values` at (top, column) of a row-major matrix. Returns the
    offset of row `top`, each element's offset from there, and the mask of those in bounds."""
    rows, columns = tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    mask = (rows < (last - top).to(tl.int32))[:, None] & (columns < width)[None, :]
    return top * row_length, rows[:, None] * row_length + columns[None, :], mask


@triton.jit
def _store_strip(out, values, top, last, row_length, column, width):
    start, places, mask = _strip(values, top, last, row_length, column, width)
    store(out + start + places, values, mask)


@triton.jit
def _load_strip(source, like, top, last, row_length, column, width):
    start, places, mask = _strip(like, top, last, row_length, column, width)
    return tl.load(source + start + places, mask, 0.0).to(tl.float32)


@triton.jit
def _per_column(source, like, column, width):
    columns = column + tl.arange(0, like.shape[1])
    return tl.load(source + columns, columns < width, 0.0).to(tl.float32)[None, :]


@_gemm_kernel
def matmul(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, outputs, depth,
    out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    column_tiles = (outputs + COLUMNS - 1) // COLUMNS
    row_stride = in_units(row_stride, UNIT)
    start, programs = tl.program_id(0), tl.num_programs(0)
    for expert in tl.range(experts, disable_licm=True):
        first, last, row_tiles, following = _group(offsets, expert, start, column_tiles, ROWS)
        for tile in tl.range(start, row_tiles * column_tiles, programs, disable_licm=True):
            down, across = tile_position(tile, row_tiles, column_tiles)
            top, columns = first + down * ROWS, across * COLUMNS + tl.arange(0, COLUMNS)
            sums = _main_loop(
                rows, row_stride, row_scales, scale_stride, gather, top + tl.arange(0, ROWS), last,
                matrix_of(weights, table, expert_stride, expert), output_stride, depth_stride,
                columns, columns < outputs, depth, STEP,
            )  # fmt: skip
            strips = column_strips(sums, STRIPS)
            for i in tl.static_range(STRIPS):
                column = across * COLUMNS + i * (COLUMNS // STRIPS)
                strip = strips[i]
                if weight_scales is not None:
                    scales = weight_scales + tl.cast(expert, tl.int64) * outputs
                    strip *= _per_column(scales, strip, column, outputs)
                _store_strip(out, strip, top, last, outputs, column, outputs)
        start = following


@triton.jit
def _finish_z(sums, scales, bias, first_output, term, z, top, last, outputs, shift, unit, width):
    """Scales a strip of sums, adds the bias and the adapter's term, and saves it in z if that is
    given. `shift` is the projection's first column: 0 for gate, and `width` for up."""
    if scales is not None:
        sums *= _per_column(scales + first_output + shift, sums, unit, width)
    if bias is not None:
        sums += _per_column(bias + first_output + shift, sums, unit, width)
    if term is not None:
        sums += _load_strip(term + shift, sums, top, last, outputs, unit, width)
    if z is not None:
        _store_strip(z + shift, sums, top, last, outputs, unit, width)
    return sums


@_gemm_kernel
def gate_up(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, outputs, depth,
    bias, term, probs, hidden, z, width, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    """Forward's first GEMM, with the activation as its epilogue. A gated tile has gate columns in
    its left half, and their up columns in its right."""
    UNITS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    column_tiles = (width + UNITS - 1) // UNITS
    row_stride = in_units(row_stride, UNIT)
    start, programs = tl.program_id(0), tl.num_programs(0)
    for expert in tl.range(experts, disable_licm=True):
        first, last, row_tiles, following = _group(offsets, expert, start, column_tiles, ROWS)
        for tile in tl.range(start, row_tiles * column_tiles, programs, disable_licm=True):
            down, across = tile_position(tile, row_tiles, column_tiles)
            top, first_output = first + down * ROWS, tl.cast(expert, tl.int64) * outputs
            ids, units = top + tl.arange(0, ROWS), across * UNITS + tl.arange(0, COLUMNS) % UNITS
            sums = _main_loop(
                rows, row_stride, row_scales, scale_stride, gather, ids, last,
                matrix_of(weights, table, expert_stride, expert), output_stride, depth_stride,
                units + tl.arange(0, COLUMNS) // UNITS * width, units < width, depth, STEP,
            )  # fmt: skip
            strips = column_strips(sums, STRIPS)
            prob = tl.load(probs + ids, ids < last, 0.0).to(tl.float32)[:, None]
            for i in tl.static_range(STRIPS // 2 if GATED else STRIPS):
                unit = across * UNITS + i * (COLUMNS // STRIPS)
                gate = _finish_z(
                    strips[i], weight_scales, bias, first_output, term, z, top, last, outputs, 0,
                    unit, width,
                )  # fmt: skip
                value, _ = value_and_backward(gate, gate, clamp, CURVE)
                if GATED:
                    up = _finish_z(
                        strips[i + STRIPS // 2], weight_scales, bias, first_output, term, z, top,
                        last, outputs, width, unit, width,
                    )  # fmt: skip
                    value *= up_factor(up, clamp, offset)
                _store_strip(hidden, value * prob, top, last, width, unit, width)
        start = following


@triton.jit
def _through_activation(
    incoming, prob, z, dz, hidden, top, last, unit, width, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Writes a strip of dz and of prob * activation(z). Returns the strip's terms of dprobs."""
    z_width = 2 * width if GATED else width
    gate, gradient = _load_strip(z, incoming, top, last, z_width, unit, width), incoming * prob
    if GATED:
        up = _load_strip(z + width, incoming, top, last, z_width, unit, width)
        factor = up_factor(up, clamp, offset)
        value, dgate = value_and_backward(gate, gradient * factor, clamp, CURVE)
        dup = tl.where(tl.abs(up) > clamp, 0.0, gradient * value)
        _store_strip(dz + width, dup, top, last, z_width, unit, width)
        value *= factor
    else:
        value, dgate = value_and_backward(gate, gradient, clamp, CURVE)
    _store_strip(dz, dgate, top, last, z_width, unit, width)
    _store_strip(hidden, value * prob, top, last, width, unit, width)
    return tl.where((unit + tl.arange(0, value.shape[1]) < width)[None, :], incoming * value, 0.0)


@_gemm_kernel
def down_backward(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth,
    term, probs, z, dz, hidden, dprobs_by_tile, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    """The down projection's dgrad, with the activation's backward as its epilogue. Each tile
    writes its own part of dprobs, so that no atomic decides the order of the sum."""
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    row_stride = in_units(row_stride, UNIT)
    start, programs = tl.program_id(0), tl.num_programs(0)
    for expert in tl.range(experts, disable_licm=True):
        first, last, row_tiles, following = _group(offsets, expert, start, column_tiles, ROWS)
        for tile in tl.range(start, row_tiles * column_tiles, programs, disable_licm=True):
            down, across = tile_position(tile, row_tiles, column_tiles)
            top, units = first + down * ROWS, across * COLUMNS + tl.arange(0, COLUMNS)
            ids = top + tl.arange(0, ROWS)
            sums = _main_loop(
                rows, row_stride, row_scales, scale_stride, gather, ids, last,
                matrix_of(weights, table, expert_stride, expert), output_stride, depth_stride,
                units, units < width, depth, STEP,
            )  # fmt: skip
            strips, share = column_strips(sums, STRIPS), tl.full((ROWS,), 0, tl.float32)
            prob = tl.load(probs + ids, ids < last, 0.0).to(tl.float32)[:, None]
            for i in tl.static_range(STRIPS):
                incoming, unit = strips[i], across * COLUMNS + i * (COLUMNS // STRIPS)
                if weight_scales is not None:
                    scales = weight_scales + tl.cast(expert, tl.int64) * width
                    incoming *= _per_column(scales, incoming, unit, width)
                if term is not None:
                    incoming += _load_strip(term, incoming, top, last, width, unit, width)
                terms = _through_activation(
                    incoming, prob, z, dz, hidden, top, last, unit, width, clamp, offset,
                    CURVE, GATED,
                )  # fmt: skip
                share += tl.sum(terms, 1)
            tl.store(dprobs_by_tile + ids * column_tiles + across, share, ids < last)
        start = following
