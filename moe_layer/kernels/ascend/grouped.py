"""Grouped GEMMs by `npu_grouped_matmul`, in the forms that it takes.

Groups are given as prefix sums on the device, so the host reads nothing. Rows past the last group
are not read, and their results are not written.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from ..protocol import Rows
from ..routes import Routes
from .quantization import working_dtype
from .routing import expert_of_rows, ones
from .runtime import chip, torch_npu

MAX_GROUPS = 1024
MAX_WIDTH = 65535
_MAX_LISTED_WEIGHTS = 128
_NO_GROUPS, _GROUPS_OF_ROWS, _GROUPS_OF_DEPTH = -1, 0, 2
_ND, _NZ = 2, 29  # the vendor's numbers for the ordinary layout and the tiled one
_TILE_DEPTH, _TILE_WIDTH = 16, 32


def fits(shape_LND: Sequence[int]) -> bool:
    experts, *widths = shape_LND
    return experts <= MAX_GROUPS and max(widths) <= MAX_WIDTH


def product_dtype(rows: Rows, weights: Weights) -> torch.dtype:
    """That of floating rows. A product of int8 rows is as wide as the weights."""
    return rows.dtype if isinstance(rows, Tensor) else working_dtype(shape_proxy(weights).dtype)


def widened(products: Tensor, weights: Weights) -> Tensor:
    """As they are to be summed: in fp32 if the weights are."""
    return products.float() if shape_proxy(weights).dtype == torch.float32 else products


def tiled(pack: PackedWeights) -> PackedWeights:
    """The pack in NZ, if it is made of whole tiles. The matrix cores read that layout as it lies.

    Its values keep their shape, as the transpose of an [L, D, N] tensor in NZ.
    """
    _, outputs, depth = pack.shape
    has_tiles = not (depth % _TILE_DEPTH or outputs % _TILE_WIDTH) and fits(pack.shape)
    if not has_tiles or pack.dtype.itemsize > 2 or chip() == "950":
        return pack
    values = torch_npu().npu_format_cast(pack.values.mT.contiguous(), _NZ)
    return replace(pack, values=values.mT) if _is_nz(values) else pack


def _is_nz(values_LDN: Tensor) -> bool:
    return values_LDN.is_contiguous() and torch_npu().get_npu_format(values_LDN) == _NZ


def _is_tiled(weights: Weights) -> bool:
    return (
        isinstance(weights, PackedWeights) and not weights.transposed and _is_nz(weights.values.mT)
    )


def rows_of(pack: PackedWeights) -> Int8Rows:
    """Its values in the ordinary layout."""
    values = pack.values.mT
    values = torch_npu().npu_format_cast(values, _ND) if _is_nz(values) else values
    return Int8Rows(values.mT, pack.scales, pack.rotated)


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


def bias_dtype(operands: torch.dtype) -> torch.dtype:
    """The one that the operator takes beside floating operands."""
    return torch.float32 if operands == torch.bfloat16 else operands


def float_matmul(
    rows_RD: Tensor, weights_LND: Stack, offsets: Tensor, bias_LN: Tensor | None = None
) -> Tensor:
    """The floating grouped GEMM: [R, N], in the dtype of the rows."""
    matrices = _listed(weights_LND.mT, rows_RD.dtype)
    if bias_LN is None:
        return _by_rows(rows_RD, matrices, offsets)
    bias = bias_LN.to(bias_dtype(rows_RD.dtype)).contiguous()
    return _by_rows(rows_RD, matrices, offsets, bias=list(bias) if len(matrices) > 1 else [bias])


def takes_separately(rows: Rows, weights: Sequence[Tensor]) -> bool:
    """Whether the operator can multiply these rows by each of these [N_i, D] where it lies."""
    return (
        isinstance(rows, Tensor)
        and rows.itemsize == 2
        and len(rows) > 0
        and 1 < len(weights) <= _MAX_LISTED_WEIGHTS
        and all(max(matrix.shape) <= MAX_WIDTH for matrix in weights)
        and (all(w.is_contiguous() for w in weights) or all(w.T.is_contiguous() for w in weights))
    )


def separate_matmuls(
    rows_RD: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None, stacked: bool = False
) -> list[Tensor]:
    """One launch, with a result for each weight, or with the results `stacked` in one [n * R, N].
    Only then may there be a bias, of [n * N]."""
    count, dtype = len(weights), rows_RD.dtype
    return torch_npu().npu_grouped_matmul(
        [rows_RD.contiguous()] * count,
        [matrix.to(dtype).T for matrix in weights],
        bias=None if bias is None else list(bias.to(bias_dtype(dtype)).chunk(count)),
        group_type=_GROUPS_OF_ROWS if stacked else _NO_GROUPS,
        split_item=2 if stacked else 0,
    )


def int8_matmul(
    rows: Int8Rows,
    weights: Int8Rows | PackedWeights,
    offsets: Tensor,
    dtype: torch.dtype,
    bias_LN: Tensor | None = None,
) -> Tensor:
    """[R, N], in bf16 or fp32. The operator has no fp32 output, so there we scale its sums."""
    matrices, scales_LN = [weights.values.mT], weights.scales
    if dtype == torch.bfloat16:
        options = {
            "scale": [scales_LN.to(dtype)],
            "per_token_scale": [rows.scales.contiguous()],
            "bias": None if bias_LN is None else [bias_LN.to(dtype).contiguous()],
        }
        return _by_rows(rows.values, matrices, offsets, output_dtype=dtype, **options)
    sums = _by_rows(rows.values, matrices, offsets, output_dtype=torch.int32).float()
    sums.mul_(rows.scales[:, None]).mul_(per_row(scales_LN, offsets, len(sums)))
    return sums if bias_LN is None else sums.add_(per_row(bias_LN, offsets, len(sums)))


def per_row(table_LN: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """[R, N]: the entry of each row's expert."""
    if len(table_LN) == 1:
        return table_LN.expand(rows, -1)
    return table_LN.index_select(0, expert_of_rows(offsets, rows))


def has_swiglu_quant(rows: Rows, weights: Weights) -> bool:
    """The operator rotates nothing."""
    is_plain = isinstance(rows, Int8Rows) and not rows.rotated and len(rows.values) > 0
    return is_plain and _is_tiled(weights) and weights.shape[1] <= 10_240


def swiglu_quant(rows: Int8Rows, pack: PackedWeights, offsets: Tensor) -> Int8Rows:
    """The GEMM, SwiGLU and quantisation in one operator, which does not give z."""
    values, scales, _ = torch_npu().npu_grouped_matmul_swiglu_quant(
        rows.values.contiguous(),
        pack.values.mT,
        offsets[1:],
        pack.scales,
        rows.scales.contiguous(),
    )
    return Int8Rows(values, scales, rotated=False)


def sums_its_rows(rows: Rows, weights: Weights, routes: Routes) -> bool:
    """Whether `matmul_and_sum` applies. It adds by atomics, whose order cannot matter with two
    terms for a token, and is fixed only if determinism is switched on."""
    experts, outputs, _ = weights.shape
    return (
        isinstance(rows, Int8Rows)
        and _is_tiled(weights)
        and (routes.top_k <= 2 or torch.are_deterministic_algorithms_enabled())
        and experts <= 256 <= outputs
        and 0 < routes.num_tokens <= min(16_384, len(routes))
        and len(routes) <= 131_072
    )


def matmul_and_sum(rows: Int8Rows, pack: PackedWeights, routes: Routes) -> Tensor:
    """[T, N] in fp32: the GEMM's rows, summed by token. They are never stored."""
    return torch_npu().npu_grouped_matmul_finalize_routing(
        rows.values.contiguous(),
        pack.values.mT,
        routes.offsets[1:],
        scale=pack.scales.float(),
        pertoken_scale=rows.scales.contiguous(),
        logit=ones(len(routes), rows.values.device),
        row_index=routes.tokens.long(),
        output_bs=routes.num_tokens,
        group_list_type=0,
    )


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
