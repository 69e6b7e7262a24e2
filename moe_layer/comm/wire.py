"""The wire format: a token's fields side by side in one row of bytes, so a leg is one transfer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 8


class Field(NamedTuple):
    dtype: torch.dtype
    width: int

    @property
    def padded_bytes(self) -> int:
        return -(-self.width * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def fields_of(columns: Sequence[Tensor]) -> list[Field]:
    return [Field(column.dtype, column.shape[1]) for column in columns]


def row_bytes(fields: Sequence[Field]) -> int:
    return sum(field.padded_bytes for field in fields)


def pack(columns: Sequence[Tensor], fields: Sequence[Field]) -> Tensor:
    """[rows, bytes] from matrices of equal height, each converted to its field's dtype."""
    rows = columns[0].new_empty(len(columns[0]), row_bytes(fields), dtype=torch.uint8)
    for place, column in zip(unpack(rows, fields), columns, strict=True):
        place.copy_(column)
    return rows


def unpack(rows: Tensor, fields: Sequence[Field]) -> list[Tensor]:
    """A view of each field."""
    columns, start = [], 0
    for field in fields:
        columns.append(rows.view(field.dtype).narrow(1, start // field.dtype.itemsize, field.width))
        start += field.padded_bytes
    return columns
