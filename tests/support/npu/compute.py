"""The operators of one device. Sums are exact, and are rounded once."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from .rules import FLOATS, HALVES, per_token_int8, require, unwritten

_DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # as the schema passes them


def _spans(group_list, rows):
    require(group_list.dtype == torch.int64 and group_list.dim() == 1, "group_list is 1-D int64")
    require(1 <= len(group_list) <= 1024, "at most 1024 groups")
    ends = [0, *group_list.tolist()]
    require(ends == sorted(ends) and ends[-1] <= rows, "prefix sums within the rows")
    return [slice(*pair) for pair in pairwise(ends)]


def _check_layout(matrix):
    require(matrix.numel() > 0, "no empty tensor")
    require(matrix.is_contiguous() or matrix.mT.is_contiguous(), "contiguous, or transposed")
    require(matrix.shape[-1 if matrix.is_contiguous() else -2] < 65536, "inner axis below 65536")


def _outer(left_NR, right_RD, group_list):
    require(left_NR.dtype == right_RD.dtype and left_NR.dtype in FLOATS, "floats of one dtype")
    require(left_NR.shape[1] == len(right_RD), "equal inner sizes")
    require(left_NR.T.is_contiguous() and right_RD.is_contiguous(), "only x is transposed")
    _check_layout(left_NR.T)
    _check_layout(right_RD)
    spans = _spans(group_list, len(right_RD))
    return torch.stack([left_NR[:, s].double() @ right_RD[s].double() for s in spans])


def npu_grouped_matmul(
    x, weight, *, group_list, group_type, split_item, scale=None, per_token_scale=None,
    output_dtype=None,
):  # fmt: skip
    require(split_item in (2, 3) and len(x) == 1 and x[0].dim() == 2, "one matrix in, one out")
    (x,) = x
    if group_type == 2:
        require(len(weight) == 1 and scale is None and output_dtype is None, "a plain product")
        return [_outer(x, weight[0], group_list).to(x.dtype)]

    require(x.is_contiguous(), "x is not transposed")
    for matrix in (x, *weight):
        _check_layout(matrix)
        require(matrix.dtype == x.dtype, "x and weight have one dtype")
    listed = len(weight) > 1
    require(all(w.dim() == 3 - listed for w in weight), "one 3-D weight, or 2-D ones")
    require(not listed or (len(weight) <= 128 and x.dtype != torch.float32), "128 weights, no fp32")
    matrices, spans = weight if listed else weight[0], _spans(group_list, len(x))
    require(len(matrices) == len(spans), "a weight for each group")
    require(len(matrices[0]) == x.shape[1], "equal inner sizes")

    dtype = x.dtype if output_dtype is None else _DTYPES.get(output_dtype)
    if x.dtype != torch.int8:
        require(dtype == x.dtype and dtype in FLOATS and scale is None, "floats are not scaled")
    elif scale is None:
        require(dtype == torch.int32 and per_token_scale is None, "unscaled int8 gives int32")
    else:
        pair = dtype, scale[0].dtype
        require(pair in [(torch.bfloat16,) * 2, (torch.float16, torch.float32)], "scale's dtype")
        require(scale[0].shape == (len(spans), matrices[0].shape[1]), "a scale per channel")
        tokens = per_token_scale[0]
        require(tokens.dtype == torch.float32 and tokens.shape == (len(x),), "fp32 token scales")

    y = unwritten([len(x), matrices[0].shape[1]], dtype)
    for group, span in enumerate(spans):
        sums = x[span].double() @ matrices[group].double()
        y[span] = sums if scale is None else sums * scale[0][group] * tokens[span, None]
    return [y]


def npu_grouped_matmul_add_(sums, x, weight, group_list):
    require(x.dtype in HALVES, "16-bit operands")
    require(sums.dtype == torch.float32 and sums.is_contiguous(), "contiguous fp32 sums")
    require(sums.shape == (len(group_list), x.shape[1], weight.shape[1]), "a sum for each group")
    return sums.copy_(sums + _outer(x.T, weight, group_list))


def npu_dynamic_quant(rows):
    require(rows.dtype in HALVES and rows.dim() >= 2 and rows.numel(), "16-bit rows, not empty")
    return per_token_int8(rows)


def _halves(z):
    require(z.dtype in FLOATS and z.numel() and z.shape[-1] % 2 == 0, "two halves, not empty")
    return z.double().chunk(2, dim=-1)


def npu_swiglu(z):
    gate, up = _halves(z)
    return (F.silu(gate) * up).to(z.dtype)


def npu_swiglu_backward(gradient, z):
    gate, up = _halves(z)
    require(gradient.dtype == z.dtype and gradient.shape == gate.shape, "the output's gradient")
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([gradient * up * slope, gradient * F.silu(gate)], dim=-1).to(z.dtype)


def _check_slots(table):
    require(table.dim() == 2 and table.shape[1] <= 512, "top_k of at most 512")
    require(0 < table.numel() < 16_777_215, "between 1 and 16777214 slots")


def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    require(tokens.dtype in FLOATS and len(tokens) == len(indices), "floating tokens")
    require(indices.dtype in (torch.int32, torch.int64) and indices.min() >= 0, "integer ids")
    _check_slots(indices)
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // indices.shape[1]], order.argsort().int()


def npu_moe_token_unpermute(rows, sorted_indices, probs):
    require(rows.dtype in FLOATS and probs.dtype in FLOATS, "floating rows and probs")
    require(sorted_indices.dtype == torch.int32, "int32 indices")
    _check_slots(probs)
    require(sorted_indices.shape == (probs.numel(),), "an index for each slot")
    require(0 <= sorted_indices.min() <= sorted_indices.max() < len(rows), "rows that exist")
    picked = rows[sorted_indices].view(*probs.shape, -1).double()
    return (picked * probs[..., None]).sum(1).to(rows.dtype)


OPERATORS = [
    npu_grouped_matmul,
    npu_grouped_matmul_add_,
    npu_dynamic_quant,
    npu_swiglu,
    npu_swiglu_backward,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
]
