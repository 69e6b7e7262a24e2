"""Combine: each token gathers its rows and sums them in k order, so no atomics are needed."""

import triton
import triton.language as tl
from torch import Tensor

from .addresses import dense, dense_or_none
from .launch import Launcher
from .tiles import INTERPRETER


@triton.jit(do_not_specialize=["tokens", "top_k"])
def add_rows(
    rows, row_stride, slots, probs, sums, token_stride, column_stride, tokens, top_k, width,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    ids = (tl.program_id(0) // column_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    has_column = (columns < width)[None, :]
    places = sums + ids[:, None] * token_stride + columns.to(tl.int64)[None, :] * column_stride
    mask = (ids < tokens)[:, None] & has_column
    total = tl.load(places, mask, 0.0)
    for k in range(top_k):
        slot = tl.load(slots + ids * top_k + k, ids < tokens, -1).to(tl.int64)
        sources = rows + slot[:, None] * row_stride + columns[None, :]
        term = tl.load(sources, (slot >= 0)[:, None] & has_column, 0.0).to(tl.float32)
        if probs is not None:
            term *= tl.load(probs + ids * top_k + k, slot >= 0, 0.0).to(tl.float32)[:, None]
        total += term
    tl.store(places, total, mask)


def sum_rows(
    launch: Launcher, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
) -> None:
    if not len(rows_RD):
        return
    rows = rows_RD if rows_RD.stride(1) == 1 else dense(rows_RD)
    (tokens, top_k), width = slots_TK.shape, rows.shape[1]
    height, columns = (128, 256) if launch.architecture == INTERPRETER else (4, 512)
    launch(
        add_rows, (-(-tokens // height) * -(-width // columns),),
        rows, rows.stride(0), dense(slots_TK), dense_or_none(probs_TK), sums_TD, *sums_TD.stride(),
        tokens, top_k, width, TOKENS=height, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
