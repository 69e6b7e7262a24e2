"""Gathering tokens straight into the rows that are sent."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..wire import Field, empty_rows, unpack_rows
from .launch import Launcher
from .tiles import INTERPRETER

_SMALL_FIELDS = 3  # a scale, the expert ids and their weights


@triton.jit
def _copy_field(source, width, out, out_stride, tokens, rows, is_live, COLUMNS: tl.constexpr):
    if source is not None:
        for done in range(0, width, COLUMNS):
            columns = done + tl.arange(0, COLUMNS)[None, :]
            mask = is_live[:, None] & (columns < width)
            values = tl.load(source + tokens[:, None] * width + columns, mask)
            tl.store(out + rows[:, None] * out_stride + columns, values, mask)


@triton.jit(
    do_not_specialize=["count"],
    do_not_specialize_on_alignment=["source_1", "source_2", "source_3"],
)
def gather_fields(
    source_0, width_0, out_0, stride_0,
    source_1, width_1, out_1, stride_1,
    source_2, width_2, out_2, stride_2,
    source_3, width_3, out_3, stride_3,
    gather, count, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_live = rows < count
    tokens = tl.load(gather + rows, is_live, 0)
    _copy_field(source_0, width_0, out_0, stride_0, tokens, rows, is_live, COLUMNS)
    _copy_field(source_1, width_1, out_1, stride_1, tokens, rows, is_live, 16)
    _copy_field(source_2, width_2, out_2, stride_2, tokens, rows, is_live, 16)
    _copy_field(source_3, width_3, out_3, stride_3, tokens, rows, is_live, 16)


def pack_rows(
    launch: Launcher, columns: Sequence[Tensor], fields: Sequence[Field], gather_R: Tensor
) -> Tensor:
    rows = empty_rows(len(gather_R), fields, launch.device)
    arguments: list[Any] = []
    for column, place in zip(columns, unpack_rows(rows, fields), strict=True):
        arguments += column.contiguous(), column.shape[1], place, place.stride(0)
    arguments += [None, 0, None, 0] * (1 + _SMALL_FIELDS - len(columns))
    height = 128 if launch.architecture == INTERPRETER else 8
    launch(
        gather_fields, (triton.cdiv(len(rows), height),), *arguments, gather_R.contiguous(),
        len(rows), ROWS=height, COLUMNS=512, num_warps=4,
    )  # fmt: skip
    return rows
