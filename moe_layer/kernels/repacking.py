"""Taking a pack's int8 values out of one back end's layout and into another's, with no rounding.

The form between the two is `Int8Rows` of [L, N, D] values in row-major order and float32 scales.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .backends import select, why_not
from .int8 import Int8Rows
from .matrices import PackedWeights
from .protocol import Kernels

_BLANK = "reference (blank)"


def blank_pack(
    shape_LND: torch.Size, dtype: torch.dtype, device: torch.device, rotated: bool, gated: bool
) -> PackedWeights:
    """A pack that takes no memory and is still to be loaded. Its weights read as NaN."""
    values = torch.zeros((), dtype=torch.int8, device=device).expand(shape_LND)
    scales = torch.full((), torch.nan, dtype=torch.float32, device=device).expand(shape_LND[:2])
    return PackedWeights(values, scales, shape_LND, dtype, _BLANK, rotated, gated)


def is_blank(pack: PackedWeights) -> bool:
    return pack.layout == _BLANK or pack.values.is_meta


def _maker(pack: PackedWeights) -> Kernels:
    """An accelerator's pack that `torch.load` has mapped elsewhere is in row-major order."""
    name: Any = pack.backend
    if name not in ("cpu", "reference") and why_not(name, pack.values.device):
        name = "reference"
    return select(name, pack.values.device, torch.float32)


def int8_matrices(pack: PackedWeights) -> Iterator[Int8Rows]:
    """Each expert's [N, D]."""
    kernels = _maker(pack)
    return (kernels.unpack(pack, expert) for expert in range(len(pack)))


def float_matrices(pack: PackedWeights) -> Iterator[Tensor]:
    """Each expert's [N, D], in the dtype of the weights that were packed."""
    kernels = _maker(pack)
    return (kernels.dequantize(m, torch.float32).to(pack.dtype) for m in int8_matrices(pack))


def empty_rows(shape_LND: Sequence[int], rotated: bool, device: torch.device | str) -> Int8Rows:
    values = torch.empty(*shape_LND, dtype=torch.int8, device=device)
    return Int8Rows(values, values.new_empty(shape_LND[:-1], dtype=torch.float32), rotated)


def fill_rows(out_LND: Int8Rows, matrices: Iterable[Int8Rows]) -> Int8Rows:
    """`torch.stack` into `out`, which holds only one of the matrices at a time."""
    for values, scales, matrix in zip(out_LND.values, out_LND.scales, matrices, strict=True):
        values.copy_(matrix.values)
        scales.copy_(matrix.scales)
    return out_LND


def repacked(
    pack: PackedWeights, kernels: Kernels, device: torch.device, dtype: torch.dtype, gated: bool
) -> PackedWeights:
    """The same int8 values and scales, for these kernels. They are copied only if they must be."""
    if (pack.layout, pack.values.device, pack.gated) == (kernels.description, device, gated):
        return pack if pack.dtype == dtype else replace(pack, dtype=dtype)
    rows = fill_rows(empty_rows(pack.shape, pack.rotated, device), int8_matrices(pack))
    return kernels.lay_out(rows, dtype, gated)
