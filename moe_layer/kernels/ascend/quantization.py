"""The int8 recipe: `npu_rotate_quant` within its limits, and otherwise a small matmul and rounding.

16-bit rows are rotated in bf16, whose range cannot overflow where fp16's could. fp32 rows stay in
fp32, which the vendor's operators do not take.
"""

from functools import lru_cache

import torch
from torch import Tensor

from .. import int8
from ..int8 import BLOCK, Int8Rows
from ..matrices import Stack, WeightList
from .runtime import chip, torch_npu

# Weights are quantised this many at a time, which bounds their fp32 copy.
_WEIGHTS_AT_ONCE = 1 << 26
_FUSED_DEPTHS = range(128, 16_001)
_SMALLEST_BLOCK = 16


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype.itemsize == 2 else torch.float32


@lru_cache(maxsize=64)
def _inverse_rotation(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The inverse Hadamard rotation of a block, or of a tail. Its transpose is the rotation."""
    with torch.inference_mode(False):
        identity = torch.eye(size, dtype=torch.int8, device="cpu")
        units = Int8Rows(identity, identity.diagonal().float(), rotated=True)
        return int8.dequantize(units).to(device, dtype)


@lru_cache(maxsize=16)
def _block_rotation(rotate: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        if rotate:
            return _inverse_rotation(BLOCK, dtype, device).T.contiguous()
        return torch.eye(_SMALLEST_BLOCK, dtype=dtype, device=device)


def _is_one_pass(rows: Tensor, rotate: bool) -> bool:
    depth, block = rows.shape[-1], BLOCK if rotate else _SMALLEST_BLOCK
    fits = depth in _FUSED_DEPTHS and not depth % block and rows.numel() > 0
    return fits and rows.itemsize == 2 and chip() != "950"


def _in_one_pass(rows: Tensor, rotate: bool) -> Int8Rows:
    """A scale is the row's peak / 127 even if that is 0 or not finite, which makes the values of
    such a row irrelevant. Without `rotate`, the rotation is the identity."""
    rotation = _block_rotation(rotate, rows.dtype, rows.device)
    values, scales = torch_npu().npu_rotate_quant(rows.contiguous().flatten(0, -2), rotation)
    return Int8Rows(values.view(rows.shape), scales.view(rows.shape[:-1]), rotate)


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
    if _is_one_pass(x_TD, rotate):
        return _in_one_pass(x_TD.bfloat16() if rotate else x_TD, rotate)
    rows = _prepared(x_TD, rotate)
    if rows.dtype == torch.float32 or not len(rows):
        return _rounded(rows, rotate, bf16_scales=False)
    values, scales = torch_npu().npu_dynamic_quant(rows)
    # The operator promises nothing for a row that is all zeros or not finite. A scale of 0 or NaN
    # makes its values irrelevant.
    sizes = torch.linalg.vector_norm(rows, 1, dim=1)
    return Int8Rows(values, scales.where(sizes != 0, 0).where(sizes.isfinite(), torch.nan), rotate)


def quantize_weights(weights_LND: Stack, rotate: bool) -> Int8Rows:
    """The grouped matmul takes scales in bf16. `npu_rotate_quant` has divided by a scale before
    that is rounded, which adds an error of at most 2**-8. It rotates fp16 weights in fp16, which
    holds any below 5,000."""
    if _is_one_pass(weights_LND[0], rotate):
        if isinstance(weights_LND, Tensor):
            rows = _in_one_pass(weights_LND, rotate)
        else:  # which are stacked only once they are in int8
            each = [_in_one_pass(matrix, rotate) for matrix in weights_LND]
            stacks = torch.stack([m.values for m in each]), torch.stack([m.scales for m in each])
            rows = Int8Rows(*stacks, rotate)
        return Int8Rows(rows.values, rows.scales.bfloat16(), rotate)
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
