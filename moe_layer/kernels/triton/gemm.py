"""The grouped GEMMs of forward and dgrad: one loop over tiles, which ends in one of `epilogues`.

Programs are persistent. Each takes every n-th tile in the list of all experts' tiles, so the host
need not know how the rows fall. A tile never holds rows of two experts, and one program makes all
of its sums. Row numbers are int64, and so is the offset of every row's start.

Scales are None unless the operands are int8. `rows` and `weights` are pointers, or tensor
descriptors, which load by TMA. `width` is the number of outputs in one projection, of which gated
weights have two.
"""

import triton
import triton.language as tl

from .addresses import in_units, matrix_of
from .arithmetic import add_product
from .epilogues import activate, activate_backward, store_product
from .quantization import load_signs

_BAND = tl.constexpr(8)
# Scales may lie anywhere in the wire's rows. One compiled kernel serves all such layouts.
UNSPECIALIZED = {
    "do_not_specialize": ["experts", "scale_stride"],
    "do_not_specialize_on_alignment": ["row_scales"],
}


@triton.jit
def tile_position(tile, row_tiles, column_tiles):
    """Swizzles tiles, column by column through a band of rows, so that neighbours share L2."""
    top = tile // (_BAND * column_tiles) * _BAND
    height = tl.minimum(row_tiles - top, _BAND)
    within = tile - top * column_tiles
    return top + within % height, within // height


@triton.jit
def _row_tiles(offsets, expert, ROWS: tl.constexpr):
    rows = tl.load(offsets + expert + 1) - tl.load(offsets + expert)
    return (tl.maximum(rows + ROWS - 1, 0) // ROWS).to(tl.int32)


@triton.jit
def count_row_tiles(offsets, experts, lanes, ROWS: tl.constexpr):
    """Of all experts, taken as many at a time as the range `lanes` is long."""
    count = 0
    for first in tl.range(0, experts, lanes.shape[0], num_stages=1):
        counts = _row_tiles(offsets, tl.minimum(first + lanes, experts - 1), ROWS)
        count += tl.sum(tl.where(first + lanes < experts, counts, 0), 0)
    return count


@triton.jit
def find_tile(tile, expert, end, offsets, column_tiles, ROWS: tl.constexpr):
    """Walks on from an `expert` whose tiles stop at `end`, at first -1 and 0, to the one that has
    `tile`. Returns those two, the tile's first row, the end of the expert's rows, and which of the
    tiles across it is."""
    while tile >= end:
        expert += 1
        end += _row_tiles(offsets, expert, ROWS) * column_tiles
    row_tiles = _row_tiles(offsets, expert, ROWS)
    down, across = tile_position(tile - end + row_tiles * column_tiles, row_tiles, column_tiles)
    top = tl.load(offsets + expert) + down.to(tl.int64) * ROWS
    return expert, end, top, tl.load(offsets + expert + 1), across


@triton.jit
def source_rows(gather, ids, last):
    """Rows past the expert's last repeat it, so that their loads need no mask."""
    sources = tl.minimum(ids, last - 1)
    if gather is not None:
        sources = tl.load(gather + sources)
    return sources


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
        left, right = _halves(tile)
        return column_strips(left, STRIPS // 2) + column_strips(right, STRIPS // 2)


@triton.jit
def _load_rows(left, top, done, depth, STEP: tl.constexpr, IS_WHOLE: tl.constexpr):
    """[ROWS, STEP], from column `done` on. `left` is a descriptor, or points to the first step."""
    if isinstance(left, tl.tensor_descriptor):
        return left.load([top.to(tl.int32), done])
    elif IS_WHOLE:
        return tl.load(left + done)
    else:
        return tl.load(left + done, (tl.arange(0, STEP) < depth - done)[None, :], 0)


@triton.jit
def _load_weights(
    right, expert, unit, has_column, done, depth, depth_stride,
    STEP: tl.constexpr, IS_WHOLE: tl.constexpr,
):  # fmt: skip
    """[STEP, COLUMNS], likewise. A descriptor is of [L, D, N], or of [L, projections, N, D]."""
    COLUMNS: tl.constexpr = has_column.shape[0]
    if isinstance(right, tl.tensor_descriptor):
        if len(right.block_shape) == 3:
            return right.load([expert, done, unit]).reshape(STEP, COLUMNS)
        else:
            return right.load([expert, 0, unit, done]).reshape(COLUMNS, STEP).T
    else:
        places = right + tl.cast(done, tl.int64) * depth_stride
        if IS_WHOLE:
            return tl.load(places)
        else:
            has_step = tl.arange(0, STEP) < depth - done
            return tl.load(places, has_step[:, None] & has_column[None, :], 0)


@triton.jit
def _multiply(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth, arguments,
    EPILOGUE: tl.constexpr, PARTS: tl.constexpr, CURVE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr, IS_WHOLE: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    """A tile takes the same columns of each of the weights' `PARTS` projections. `IS_WHOLE` says
    that tiles and steps divide the weights, whose loads then need no mask."""
    UNITS: tl.constexpr = COLUMNS // PARTS
    DOTS: tl.constexpr = 2 if LOOP == "paired" else 1
    column_tiles = (width + UNITS - 1) // UNITS
    count = count_row_tiles(offsets, experts, tl.arange(0, 128), ROWS) * column_tiles
    expert, end = -1, 0
    # Hoisted out of this loop, the epilogue's addresses would take the main loop's registers.
    for tile in tl.range(
        tl.program_id(0), count, tl.num_programs(0), flatten=LOOP == "flat", disable_licm=True
    ):
        expert, end, top, last, across = find_tile(tile, expert, end, offsets, column_tiles, ROWS)
        steps, units = tl.arange(0, STEP), across * UNITS + tl.arange(0, COLUMNS) % UNITS
        sources = source_rows(gather, top + tl.arange(0, ROWS), last)
        if isinstance(rows, tl.tensor_descriptor):
            left = rows
        else:
            left = rows + sources[:, None] * in_units(row_stride, UNIT) + steps[None, :]
        if isinstance(weights, tl.tensor_descriptor):
            right = weights
        else:
            columns = (units + tl.arange(0, COLUMNS) // UNITS * width).to(tl.int64)
            right = matrix_of(weights, table, expert_stride, expert)
            right = right + columns[None, :] * output_stride
            right += steps.to(tl.int64)[:, None] * depth_stride

        sums = tl.full((ROWS, COLUMNS), 0, tl.float32 if row_scales is None else tl.int32)
        for start in range(0, depth, DOTS * STEP):
            for i in tl.static_range(DOTS):
                done = start + i * STEP
                a = _load_rows(left, top, done, depth, STEP, IS_WHOLE)
                b = _load_weights(
                    right, expert, across * UNITS, units < width, done, depth, depth_stride,
                    STEP, IS_WHOLE,
                )  # fmt: skip
                sums = add_product(a, b, sums)

        if row_scales is not None:
            scaled = sums.to(tl.float32) * tl.load(row_scales + sources * scale_stride)[:, None]
        else:
            scaled = sums
        within = tl.arange(0, COLUMNS // STRIPS)
        window = top, last, tl.arange(0, ROWS), within, None if IS_WHOLE else width
        EPILOGUE(
            column_strips(scaled, STRIPS), window, tl.cast(expert, tl.int64), across.to(tl.int64),
            weight_scales, width, arguments, CURVE, GATED,
        )  # fmt: skip


@triton.jit(**UNSPECIALIZED)
def matmul(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr, IS_WHOLE: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    _multiply(
        rows, row_stride, row_scales, scale_stride, gather,
        weights, table, expert_stride, output_stride, depth_stride, weight_scales,
        offsets, experts, width, depth, (out,),
        store_product, 1, None, False, ROWS, COLUMNS, STEP, STRIPS, UNIT, IS_WHOLE, LOOP,
    )  # fmt: skip


@triton.jit(**UNSPECIALIZED)
def gate_up(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth,
    bias, term, probs, hidden, hidden_scales, signs, norms, z, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr, IS_WHOLE: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    """Forward's first GEMM, with the activation as its epilogue."""
    if signs is not None:
        signs = load_signs(signs)
    _multiply(
        rows, row_stride, row_scales, scale_stride, gather,
        weights, table, expert_stride, output_stride, depth_stride, weight_scales,
        offsets, experts, width, depth,
        (bias, term, probs, hidden, hidden_scales, signs, norms, z, clamp, offset),
        activate, 2 if GATED else 1, CURVE, GATED,
        ROWS, COLUMNS, STEP, STRIPS, UNIT, IS_WHOLE, LOOP,
    )  # fmt: skip


@triton.jit(**UNSPECIALIZED)
def down_backward(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth,
    term, probs, z, dz, hidden, dprobs_by_tile, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIPS: tl.constexpr,
    UNIT: tl.constexpr, IS_WHOLE: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    """The down projection's dgrad, with the activation's backward as its epilogue."""
    _multiply(
        rows, row_stride, row_scales, scale_stride, gather,
        weights, table, expert_stride, output_stride, depth_stride, weight_scales,
        offsets, experts, width, depth,
        (term, probs, z, dz, hidden, dprobs_by_tile, clamp, offset),
        activate_backward, 1, CURVE, GATED, ROWS, COLUMNS, STEP, STRIPS, UNIT, IS_WHOLE, LOOP,
    )  # fmt: skip
