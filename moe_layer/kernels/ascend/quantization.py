"""The int8 recipe, with the rotation as a small matmul.

16-bit rows are rotated in bf16, whose range cannot overflow where fp16's could. fp32 rows stay in
fp32, which `npu_dynamic_quant` does not take.
"""

from functools import lru_cache

import torch
from torch import Tensor

from .. import int8
from ..int8 import BLOCK, Int8Rows
from ..matrices import Stack, WeightList
from .runtime import torch_npu

# Weights are quantised this many at a time, which bounds their fp32 copy.
_WEIGHTS_AT_ONCE = 1 << 26


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype.itemsize == 2 else torch.float32


@lru_cache(maxsize=64)
def _inverse_rotation(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The inverse Hadamard rotation of a block, or of a tail. Its transpose is the rotation."""
    with torch.inference_mode(False):
        identity = torch.eye(size, dtype=torch.int8, device="cpu")
        units = Int8Rows(identity, identity.diagonal().float(), rotated=True)
        return int8.dequantize(units).to(device, dtype)


def _rotated(rows: Tensor, back: bool = False) -> Tensor:
    def rotate_blocks(columns: Tensor, size: int) -> Tensor:
        matrix = _inverse_rotation(size, rows.dtype, rows.device)
        return (columns.reshape(-1, size) @ (matrix if back else matrix.T)).view(columns.shape)

    depth = rows.shape[-1]
    tail = depth % BLOCK
    if tail in (0, depth):
        return rotate_blocks(rows, tail or BLOCK)
    return torch.cat(
        [rotate_blocks(rows[..., :-tail], BLOCK), rotate_blocks(rows[..., -tail:], tail)], dim=-1
    )


def _prepared(rows: Tensor, rotate: bool) -> Tensor:
    rows = rows.to(working_dtype(rows.dtype))
    return (_rotated(rows) if rotate else rows).contiguous()


def _rounded(rows: Tensor, rotated: bool, bf16_scales: bool) -> Int8Rows:
    peaks = rows.abs().amax(-1, keepdim=True)
    scales = int8.quantize(peaks, rotate=False, bf16_scales=bf16_scales).scales
    values = (rows * scales.reciprocal()[..., None]).round_()
    return Int8Rows(values.to(torch.int8), scales, rotated)


def quantize(x_TD: Tensor, rotate: bool) -> Int8Rows:
    rows = _prepared(x_TD, rotate)
    if rows.dtype == torch.float32 or not len(rows):
        return _rounded(rows, rotate, bf16_scales=False)
    values, scales = torch_npu().npu_dynamic_quant(rows)
    # The operator promises nothing for a row that is all zeros or not finite. A scale of 0 or NaN
    # makes its values irrelevant.
    sizes = torch.linalg.vector_norm(rows, 1, dim=1)
    return Int8Rows(values, scales.where(sizes != 0, 0).where(sizes.isfinite(), torch.nan), rotate)


def quantize_weights(weights_LND: Stack, rotate: bool) -> Int8Rows:
    """Not by `npu_dynamic_quant`, which cannot round a scale to bf16 before it divides by it."""
    step = max(1, _WEIGHTS_AT_ONCE // weights_LND[0].numel())
    parts = []
    for first in range(0, len(weights_LND), step):
        if isinstance(weights_LND, WeightList):
            some = torch.stack(list(weights_LND)[first : first + step])
        else:
            some = weights_LND[first : first + step]
        parts.append(_rounded(_prepared(some, rotate), rotate, bf16_scales=True))
    if len(parts) == 1:
        return parts[0]
    values, scales = [part.values for part in parts], [part.scales for part in parts]
    return Int8Rows(torch.cat(values), torch.cat(scales), rotate)


def dequantize(rows: Int8Rows, dtype: torch.dtype) -> Tensor:
    values = rows.values.to(working_dtype(dtype) if dtype != torch.float16 else torch.float32)
    values = _rotated(values, back=True) if rows.rotated else values
    return values.mul_(rows.scales[..., None]).to(dtype)
