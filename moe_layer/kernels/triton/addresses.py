"""How kernels reach tensors: laid out for wide loads, and through tables if there are many."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...torch_support import readable
from ..matrices import Stack, WeightList
from .launch import Launcher
from .tiles import ALIGNMENT

_PER_LAUNCH = 32
# Added to an address, this makes it a 64-bit argument whatever its value.
_MARK = tl.constexpr(1 << 62)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. A copy costs far less than a matmul that loads byte by byte."""
    tensor = readable(tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def row_major(matrix: Tensor) -> Tensor:
    """A row operand. A view with aligned rows, as of the wire's buffer, is read where it lies."""
    matrix = readable(matrix)
    row_bytes = matrix.stride(0) * matrix.itemsize
    if matrix.stride(1) == 1 and not (matrix.data_ptr() | row_bytes) % ALIGNMENT:
        return matrix
    # A single row or column is contiguous whatever its strides, but they choose tiles.
    return dense(matrix).flatten().view(matrix.shape)


def stride_unit(matrix: Tensor) -> int:
    """The `UNIT` of `in_units` for a `row_major` matrix: the elements in a wide load, or 1. It
    follows from the width alone, so that a view and its copy take the same kernel."""
    return 1 if matrix.shape[1] % ALIGNMENT else ALIGNMENT // matrix.itemsize


@triton.jit
def in_units(stride, UNIT: tl.constexpr):
    """The same stride, in a form that shows the compiler that it is a multiple of UNIT. By itself
    Triton sees only multiples of 16 elements, and 16 bytes may be fewer."""
    return stride // UNIT * UNIT


@triton.jit
def _write_addresses(table, marked):
    for index in tl.static_range(len(marked)):
        tl.store(table + index, marked[index] - _MARK)


def address_table(launch: Launcher, entries: Sequence[Tensor | int | None]) -> Tensor:
    """The addresses of aligned tensors, which must be held until their reader is launched, and any
    integers that go with them.

    They travel as kernel arguments. A copy from the host would make it wait, and a cached table
    could be freed while a CUDA graph still reads it.
    """
    padded = [*(0 if e is None else e for e in entries), *[0] * (-len(entries) % _PER_LAUNCH)]
    marked = tuple(_MARK.value + (e.data_ptr() if isinstance(e, Tensor) else e) for e in padded)
    table = torch.empty(len(marked), dtype=torch.int64, device=launch.device)
    for first in range(0, len(marked), _PER_LAUNCH):
        batch = marked[first : first + _PER_LAUNCH]
        launch(_write_addresses, (1,), table[first:], batch, num_warps=1)
    return table


@triton.jit
def address_at(entry, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(dtype)), 16)


class Located(NamedTuple):
    """[L, N, D] matrices as kernel arguments. With a `table`, `first` only gives their dtype."""

    first: Tensor
    table: Tensor | None
    expert_stride: int
    row_stride: int
    column_stride: int

    @property
    def is_aligned(self) -> bool:
        near, far = sorted((self.row_stride, self.column_stride))
        return near == 1 and not (far | self.expert_stride | self.first.data_ptr()) % ALIGNMENT


def is_addressable(stack: Stack) -> bool:
    """Whether one pointer or address table and one set of strides describe it without a copy."""
    if not isinstance(stack, WeightList):
        return True
    strides = stack.tensors[0].stride()
    return all(
        readable(t) is t and t.stride() == strides and t.data_ptr() % ALIGNMENT == 0
        for t in stack.tensors
    )


def addressable(stack: Stack) -> Stack:
    """Separate matrices are copied only if they differ in layout, or are not aligned."""
    tensors = stack.tensors if isinstance(stack, WeightList) else ()
    if len({(t.shape, t.dtype, t.device) for t in tensors}) > 1:
        raise ValueError("weights must have one shape, dtype and device for all experts")
    return stack if is_addressable(stack) else torch.stack(list(stack))


def locate(launch: Launcher, stack: Stack) -> Located:
    if isinstance(stack, WeightList):
        return Located(stack[0], address_table(launch, stack.tensors), 0, *stack[0].stride())
    return Located(stack, None, *stack.stride())


@triton.jit
def matrix_of(first, table, expert_stride, expert):
    if table is None:
        return first + tl.cast(expert, tl.int64) * expert_stride
    else:
        return address_at(table + expert, first.dtype.element_ty)
