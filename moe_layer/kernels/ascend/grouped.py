"""Grouped GEMMs by `npu_grouped_matmul`, in the forms that it takes.

Groups are given as prefix sums on the device, so the host reads nothing. Rows past the last group
are not read, and their results are not written.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..int8 import Int8Rows
from ..matrices import Stack, WeightList
from .runtime import torch_npu

MAX_GROUPS = 1024
MAX_WIDTH = 65535
_MAX_LISTED_WEIGHTS = 128
_GROUPS_OF_ROWS, _GROUPS_OF_DEPTH = 0, 2


def fits(shape_LND: Sequence[int]) -> bool:
    experts, *widths = shape_LND
    return experts <= MAX_GROUPS and max(widths) <= MAX_WIDTH


def dense(weights: Stack, dtype: torch.dtype) -> Tensor:
    """One tensor that is contiguous, or whose transpose is: the operators take no other strides."""
    if isinstance(weights, WeightList):
        stacked = torch.stack(weights.tensors).to(dtype)
        return stacked.mT if weights.transposed else stacked
    weights = weights.to(dtype)
    return weights if weights.mT.is_contiguous() else weights.contiguous()


def _listed(weights_LDN: Stack, dtype: torch.dtype) -> list[Tensor]:
    """Separate matrices go in as they are, if the operator allows it."""
    if (
        isinstance(weights_LDN, WeightList)
        and 1 < len(weights_LDN) <= _MAX_LISTED_WEIGHTS
        and dtype.itemsize == 2
        and all(t.dtype == dtype and t.is_contiguous() for t in weights_LDN.tensors)
    ):
        return list(weights_LDN)
    return [dense(weights_LDN, dtype)]


def _by_rows(rows: Tensor, weights: list[Tensor], offsets: Tensor, **scaling: object) -> Tensor:
    return torch_npu().npu_grouped_matmul(
        [rows.contiguous()],
        weights,
        group_list=offsets[1:],
        group_type=_GROUPS_OF_ROWS,
        split_item=2,
        **scaling,
    )[0]


def float_matmul(rows_RD: Tensor, weights_LND: Stack, offsets: Tensor) -> Tensor:
    """The floating grouped GEMM: [R, N], in the dtype of the rows."""
    return _by_rows(rows_RD, _listed(weights_LND.mT, rows_RD.dtype), offsets)


def int8_matmul(rows: Int8Rows, weights: Int8Rows, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """[R, N], in bf16 or fp32. The operator has no fp32 output, so there we scale its sums."""
    matrices = [weights.values.mT]
    if dtype == torch.bfloat16:
        scales = {
            "scale": [weights.scales.to(dtype)],
            "per_token_scale": [rows.scales.contiguous()],
        }
        return _by_rows(rows.values, matrices, offsets, output_dtype=dtype, **scales)
    sums = _by_rows(rows.values, matrices, offsets, output_dtype=torch.int32)
    return sums.float().mul_(rows.scales[:, None]).mul_(per_row(weights.scales, offsets, len(sums)))


def per_row(table_LN: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """[R, N]: the entry of each row's expert. Spare rows get the last expert's."""
    if len(table_LN) == 1:
        return table_LN.expand(rows, -1)
    places = torch.arange(rows, device=offsets.device)
    return table_LN.index_select(0, torch.searchsorted(offsets[1:-1], places, right=True))


def outer_product(left_RN: Tensor, right_RD: Tensor, offsets: Tensor) -> Tensor:
    """Wgrad, [L, N, D] in the operands' dtype: left^T right over each group, or 0 if empty."""
    return torch_npu().npu_grouped_matmul(
        [left_RN.t()], [right_RD], group_list=offsets[1:], group_type=_GROUPS_OF_DEPTH, split_item=3
    )[0]


def add_outer_product(sums_LND: Tensor, left_RN: Tensor, right_RD: Tensor, offsets: Tensor) -> None:
    """Adds wgrad to contiguous fp32 sums, without rounding it to 16 bits on the way."""
    if left_RN.dtype == torch.float32:
        sums_LND += outer_product(left_RN, right_RD, offsets)
    else:
        torch_npu().npu_grouped_matmul_add_(sums_LND, left_RN, right_RD, offsets[1:])
