"""Wgrad, the weight gradient: for each expert, the sum of its rows' outer products.

The host knows how many tiles there are but not how long each takes, so these programs are not
persistent: the GPU hands them out as others finish.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matrices import Stack, shape_proxy, store_sums
from ..protocol import OuterProduct
from . import tiles
from .addresses import (
    address_at,
    address_table,
    dense,
    in_units,
    is_addressable,
    locate,
    matrix_of,
    row_major,
    stride_unit,
)
from .arithmetic import add_product, store
from .gemm import column_strips, tile_position
from .launch import Launcher

FIELDS = tl.constexpr(len(OuterProduct._fields) + 2)  # of a term, in `term_table`
_ROWS_PER_SHARE = 512  # split-K: the fewest rows that are worth a program of their own
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _side(field, DTYPE: tl.constexpr, UNIT: tl.constexpr):
    """The rows that a field of a `term_table` points to, their stride and their gather."""
    stride = in_units(tl.load(field + 5), UNIT)
    return address_at(field, DTYPE), stride, address_at(field + 3, tl.int64)


@triton.jit
def _load_rows(side, ids, is_live, columns, width, GATHERS: tl.constexpr, AXIS: tl.constexpr):
    """Loads a tile with its rows along AXIS. A later transpose would stop sm_80's pipelining."""
    source, stride, gather = side
    if GATHERS:
        ids = tl.load(gather + ids, is_live, 0)
    ids, is_live = tl.expand_dims(ids, 1 - AXIS), tl.expand_dims(is_live, 1 - AXIS)
    columns = tl.expand_dims(columns, AXIS)
    return tl.load(source + ids * stride + columns, is_live & (columns < width), 0.0)


@triton.jit
def store_tile(
    sums, matrix, row_stride, column_stride, down, across, height, width, accumulates, summed,
    STRIPS: tl.constexpr,
):  # fmt: skip
    """Stores a tile of the gradient, or adds to it. When it accumulates and no rows were `summed`,
    the gradient is neither read nor written."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    rows = down * ROWS + tl.arange(0, ROWS)
    starts = matrix + rows.to(tl.int64)[:, None] * row_stride
    strips = column_strips(sums, STRIPS)
    for i in tl.static_range(STRIPS):
        strip = across * COLUMNS + i * (COLUMNS // STRIPS) + tl.arange(0, COLUMNS // STRIPS)
        places = starts + strip.to(tl.int64)[None, :] * column_stride
        mask = (rows < height)[:, None] & (strip < width)[None, :]
        if accumulates == 0:
            store(places, strips[i], mask)
        elif summed > 0:
            store(places, strips[i] + tl.load(places, mask, 0.0).to(tl.float32), mask)


@triton.jit(do_not_specialize=["term_count", "shares", "accumulates"])
def sum_outer_products(
    terms, term_count, shares, out, table, expert_stride, row_stride, column_stride,
    height, width, accumulates,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, LEFT_UNIT: tl.constexpr, RIGHT_UNIT: tl.constexpr,
    GATHERS_LEFT: tl.constexpr, GATHERS_RIGHT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The floating wgrad GEMM. `terms` is a `term_table`. For split-K, an expert's rows are cut
    into `shares`, and `out` has a matrix for each."""
    row_tiles, column_tiles = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    matrix = tl.program_id(0) // (row_tiles * column_tiles)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    down, across = tile_position(tile, row_tiles, column_tiles)
    rows, columns = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)

    sums, summed = tl.full((ROWS, COLUMNS), 0, tl.float32), 0
    for term in range(term_count):
        fields = terms + term * FIELDS
        lefts, rights = _side(fields, LEFT, LEFT_UNIT), _side(fields + 1, RIGHT, RIGHT_UNIT)
        offsets = address_at(fields + 2, tl.int64) + matrix // shares
        first, last = tl.load(offsets), tl.load(offsets + 1)
        length = (last - first + shares - 1) // shares
        first += matrix % shares * length
        count = tl.maximum(tl.minimum(length, last - first), 0).to(tl.int32)
        for done in range(0, count, STEP):
            steps = done + tl.arange(0, STEP)
            ids, is_live = first + steps, steps < count
            sums = add_product(
                _load_rows(lefts, ids, is_live, rows, height, GATHERS_LEFT, 1),
                _load_rows(rights, ids, is_live, columns, width, GATHERS_RIGHT, 0),
                sums,
            )
        summed += count

    store_tile(
        sums, matrix_of(out, table, expert_stride, matrix), row_stride, column_stride,
        down, across, height, width, accumulates, summed, 2,
    )  # fmt: skip


def uniform_terms(terms: Sequence[OuterProduct]) -> list[OuterProduct]:
    """The terms as one kernel can read them: row-major, with one dtype on each side, and with a
    gather on a side in all terms or in none."""

    def side(rows: Sequence[Tensor], gathers: Sequence[Tensor | None]) -> tuple[Any, Any]:
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in rows))
        if any(gather is not None for gather in gathers):
            gathers = [
                torch.arange(len(tensor), device=tensor.device) if g is None else dense(g)
                for tensor, g in zip(rows, gathers, strict=True)
            ]
        return [row_major(tensor.to(dtype)) for tensor in rows], list(gathers)

    lefts, rights, offsets, left_gathers, right_gathers = zip(*terms, strict=True)
    (lefts, left_gathers), (rights, right_gathers) = (
        side(lefts, left_gathers),
        side(rights, right_gathers),
    )
    return list(map(OuterProduct, lefts, rights, map(dense, offsets), left_gathers, right_gathers))


def term_table(launch: Launcher, terms: Sequence[OuterProduct]) -> Tensor:
    """For each term, the addresses of its fields, and then the row strides of its two sides."""
    entries = [entry for t in terms for entry in (*t, t.left.stride(0), t.right.stride(0))]
    return address_table(launch, entries)


def most_rows(terms: Sequence[OuterProduct]) -> int:
    """An upper bound on the terms' rows, known without reading offsets: spare rows count too."""
    return sum(len(t.left if t.left_gather is None else t.left_gather) for t in terms)


def launch_sums(
    launch: Launcher,
    kernel: Any,
    operands: Sequence[Any],
    tile: tiles.Tile,
    most_shares: int,
    out_LND: Stack,
    accumulate: bool,
    **options: Any,
) -> None:
    """Launches a wgrad kernel, with a split-K of up to `most_shares` that is reduced afterwards.
    The kernel's arguments after `operands` are those of `sum_outer_products`."""
    experts, height, width = out_LND.shape
    programs = experts * -(-height // tile.rows) * -(-width // tile.columns)
    # A small result, such as a router's, would leave most of the GPU idle.
    shares = max(1, min(4 * launch.multiprocessors // programs, most_shares))

    is_direct = shares == 1 and is_addressable(out_LND)
    shape = experts * shares, height, width
    sums = out_LND if is_direct else shape_proxy(out_LND).new_empty(shape, dtype=torch.float32)
    launch(
        kernel, (programs * shares,), *operands, shares, *locate(launch, sums), height, width,
        int(accumulate and is_direct), **options,
    )  # fmt: skip
    if not is_direct:
        assert isinstance(sums, Tensor)
        store_sums(sums.unflatten(0, (experts, shares)).sum(1), out_LND, accumulate)


def weight_gradient(
    launch: Launcher, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
) -> None:
    terms, (experts, height, width) = uniform_terms(terms), out_LND.shape
    left, right, _, left_gather, right_gather = terms[0]
    itemsize = max(left.itemsize, right.itemsize)
    is_regular = (
        itemsize == 2 and left.dtype == right.dtype and not (height | width) % tiles.ALIGNMENT
    )
    depth = most_rows(terms) // experts
    gathers = left_gather is not None or right_gather is not None
    tile = tiles.for_weight_gradient(launch.architecture, height, width, depth, is_regular, gathers)
    operands = term_table(launch, terms), len(terms)
    launch_sums(
        launch, sum_outer_products, operands, tile, depth // _ROWS_PER_SHARE, out_LND, accumulate,
        LEFT_UNIT=stride_unit(left), RIGHT_UNIT=stride_unit(right),
        LEFT=TYPES[left.dtype], RIGHT=TYPES[right.dtype], GATHERS_LEFT=left_gather is not None,
        GATHERS_RIGHT=right_gather is not None, **tile.options(itemsize),
    )  # fmt: skip
