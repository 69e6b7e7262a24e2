"""The int8 recipe that all back ends share: rotate a row, scale it to +-127, round to even.

The rotation is orthogonal and is applied to both operands along the summed axis, so it leaves
their product unchanged while it spreads a row's outliers over the row.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["float", "int8", "int8_full"]

BLOCK = 128
# Rows are rotated at 1 / GAIN of their size, which their scales make up for. Then no sum overflows,
# and the factors of a whole block are powers of two, by which a kernel can multiply in bf16.
GAIN = BLOCK**0.5
# The longest row whose sum of products of +-127 fits an int32.
MAX_DEPTH = (2**31 - 1) // 127**2
# Wgrad sums over rows. At most this many of them share one scale per column.
ROWS_PER_SCALE = 1024
# One random bit per position in a block. Without signs, a row's mean would become an outlier.
_SIGN_BITS = 0x9E3779B97F4A7C15F39CC0605CEDC834


@dataclass(frozen=True)
class Int8Rows:
    """Row r stands for values[r] * scales[r]. A row that was not finite has a NaN scale."""

    values: Tensor  # [..., D] int8
    scales: Tensor  # [...] float32
    rotated: bool


Rows = Tensor | Int8Rows


def block_runs(depth: int) -> list[tuple[int, int]]:
    """How a row is cut into Hadamard blocks, as (columns, block size): first all the whole blocks,
    then one for each power of two in what remains."""
    tail = [1 << bit for bit in reversed(range(BLOCK.bit_length() - 1)) if depth >> bit & 1]
    whole = depth // BLOCK * BLOCK
    runs = [(whole, BLOCK)] if whole else []
    return runs + [(size, size) for size in tail]


@lru_cache(maxsize=64)
def rotation_factors(depth: int, device: torch.device) -> Tensor:
    """What a row is multiplied by before the transform: +-1 / (GAIN * sqrt(block size))."""
    sizes = [size for columns, size in block_runs(depth) for _ in range(columns)]
    signs = [(-1) ** (_SIGN_BITS >> i % BLOCK & 1) for i in range(depth)]
    factors = [sign / (BLOCK * size) ** 0.5 for sign, size in zip(signs, sizes, strict=True)]
    with torch.inference_mode(False):
        return torch.tensor(factors, dtype=torch.float32, device=device)


def _hadamard(rows: Tensor) -> Tensor:
    """The block Hadamard transform, unnormalised, by butterflies of growing distance."""
    runs = block_runs(rows.shape[-1])
    parts = []
    for part, (_, size) in zip(rows.split([run[0] for run in runs], -1), runs, strict=True):
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            pairs = part.shape[-1] // (2 * distance)
            a, b = part.unflatten(-1, (pairs, 2, distance)).unbind(-2)
            part = torch.stack([a + b, a - b], dim=-2).flatten(-3)
        parts.append(part)
    return torch.cat(parts, dim=-1)


def quantize(rows: Tensor, rotate: bool, *, bf16_scales: bool = False) -> Int8Rows:
    """Symmetric int8 with a scale per row. Weights take `bf16_scales`, which are rounded up to
    bf16, since some accelerators accept no others."""
    rows, gain = rows.float(), GAIN if rotate else 1
    if rotate:
        rows = _hadamard(rows * rotation_factors(rows.shape[-1], rows.device))
    scales = (rows.abs().amax(-1) * (1 / 127)).clamp(min=torch.finfo(torch.float32).tiny) * gain
    finite = scales.isfinite()
    if bf16_scales:
        scales = ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    values = torch.where(finite[..., None], rows * (scales.reciprocal() * gain)[..., None], 0)
    return Int8Rows(values.round().to(torch.int8), scales.where(finite, torch.nan), rotate)


def dequantize(rows: Int8Rows) -> Tensor:
    """The rows in float32, rotated back."""
    values, scales = rows.values.float(), rows.scales[..., None]
    if rows.rotated:
        factors = rotation_factors(values.shape[-1], values.device)
        return _hadamard(values) * (factors * GAIN) * scales
    return values * scales
