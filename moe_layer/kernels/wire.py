"""A row on the wire: a token's fields side by side, as bytes, with the widest field first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FIELD_ALIGNMENT = 8
# A GPU reads the first field where it lies, with wide loads, if rows start at multiples of both.
_ROW_ALIGNMENT_BYTES = 32
_ROW_ALIGNMENT_VALUES = 16


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Field(NamedTuple):
    """Some columns of a row."""

    dtype: torch.dtype
    width: int

    @property
    def padded_bytes(self) -> int:
        return _round_up(self.width * self.dtype.itemsize, _FIELD_ALIGNMENT)


def row_fields(dtype: torch.dtype, width: int, int8: bool) -> list[Field]:
    """Of a token or a gradient: its values, and their scale if they are int8."""
    return [Field(torch.int8, width), Field(torch.float32, 1)] if int8 else [Field(dtype, width)]


def row_bytes(fields: Sequence[Field], for_gpu: bool) -> int:
    size = sum(field.padded_bytes for field in fields)
    alignment = max(_ROW_ALIGNMENT_BYTES, _ROW_ALIGNMENT_VALUES * fields[0].dtype.itemsize)
    return _round_up(size, alignment) if for_gpu and size > alignment else size


def empty_rows(height: int, fields: Sequence[Field], device: torch.device) -> Tensor:
    """The meta device stands for a GPU, in a trace that counts bytes."""
    width = row_bytes(fields, device.type in ("cuda", "meta"))
    return torch.empty(height, width, dtype=torch.uint8, device=device)


def unpack_rows(rows: Tensor, fields: Sequence[Field]) -> list[Tensor]:
    """A view of each field."""
    columns, start = [], 0
    for field in fields:
        columns.append(rows.view(field.dtype).narrow(1, start // field.dtype.itemsize, field.width))
        start += field.padded_bytes
    return columns


def pack_rows(columns: Sequence[Tensor], fields: Sequence[Field], gather_R: Tensor) -> Tensor:
    """`Kernels.pack_rows`, in plain torch."""
    rows = empty_rows(len(columns[0]), fields, gather_R.device)
    for place, column in zip(unpack_rows(rows, fields), columns, strict=True):
        place.copy_(column)
    return rows.index_select(0, gather_R)
