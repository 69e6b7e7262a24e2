"""The operators of one device. Sums are exact, and are rounded once."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from .rules import (
    FLOATS,
    HALVES,
    as_nz,
    is_nz,
    per_token_int8,
    require,
    state,
    unwritten,
    values_of,
)

_DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # as the schema passes them
_ND, _NZ = 2, 29
_ATOMICS = torch.Generator()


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


def _bias_dtype(x):
    return {torch.int8: torch.bfloat16, torch.bfloat16: torch.float32}.get(x.dtype, x.dtype)


def _separate_products(xs, weights, biases):
    """Several x and several weights, without groups."""
    require(1 < len(xs) == len(weights) <= 128, "an x for each of at most 128 weights")
    layouts = {weight.is_contiguous() for weight in weights if 1 not in weight.shape}
    require(len(layouts) <= 1, "all weights transposed, or none")
    products = []
    for x, weight, bias in zip(xs, weights, biases or [None] * len(xs), strict=True):
        require(x.dtype == weight.dtype and x.dtype in HALVES, "16 bits, of one dtype")
        require(x.is_contiguous() and x.dim() == weight.dim() == 2, "matrices, x not transposed")
        _check_layout(x)
        _check_layout(weight)
        product = x.double() @ weight.double()
        if bias is not None:
            require(bias.dtype == _bias_dtype(x) and bias.shape == weight.shape[1:], "the bias")
            product += bias
        products.append(product.to(x.dtype))
    return products


def npu_grouped_matmul(
    x, weight, *, group_type, group_list=None, split_item=0, scale=None, per_token_scale=None,
    output_dtype=None, bias=None,
):  # fmt: skip
    if len(x) > 1:
        require(group_list is None and scale is None and output_dtype is None, "plain products")
        products = _separate_products(x, weight, bias)
        if group_type == -1:
            require(split_item in (0, 1), "a result for each weight")
            return products
        require(group_type == 0 and split_item in (2, 3), "one result")
        require(len({matrix.shape[1] for matrix in weight}) == 1, "weights of one width")
        return [torch.cat(products)]
    require(split_item in (2, 3) and len(x) == 1 and x[0].dim() == 2, "one matrix in, one out")
    (x,) = x
    if group_type == 2:
        require(len(weight) == 1 and scale is None and output_dtype is None, "a plain product")
        require(bias is None and not is_nz(weight[0]), "no bias, and no NZ")
        return [_outer(x, weight[0], group_list).to(x.dtype)]

    require(x.is_contiguous() and group_type == 0, "x is not transposed")
    weight = [values_of(matrix) for matrix in weight]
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

    if bias is not None:
        require(len(bias) == len(weight) and dtype != torch.int32, "a bias for each weight")
        require(all(b.dtype == _bias_dtype(x) and b.is_contiguous() for b in bias), "bias's dtype")
        bias = torch.stack(bias) if listed else bias[0]
        require(bias.shape == (len(spans), matrices[0].shape[1]), "a bias per channel")

    y = unwritten([len(x), matrices[0].shape[1]], dtype)
    for group, span in enumerate(spans):
        sums = x[span].double() @ matrices[group].double()
        sums = sums if scale is None else sums * scale[0][group] * tokens[span, None]
        y[span] = sums if bias is None else sums + bias[group]
    return [y]


def _scaled_nz_product(x, weight, group_list, weight_scale, x_scale):
    """The first step of both fused operators: the rows that belong to a group."""
    require(state["chip"] != "950" and is_nz(weight), "A2 or A3, and NZ weights")
    weight, spans = values_of(weight), _spans(group_list, len(x))
    require(x.dtype == weight.dtype == torch.int8 and x.is_contiguous(), "contiguous int8")
    _check_layout(x)
    require(weight.shape[:2] == (len(spans), x.shape[1]), "a weight for each group")
    require(weight.shape[1] % 16 == weight.shape[2] % 32 == 0, "whole NZ tiles")
    require(weight_scale.shape == weight.shape[::2], "a scale per channel")
    require(x_scale.dtype == torch.float32 and x_scale.shape == (len(x),), "fp32 token scales")
    require(x_scale.is_contiguous() and weight_scale.is_contiguous(), "contiguous scales")
    parts = zip(spans, weight, weight_scale, strict=True)
    return torch.cat([x[s].double() @ w.double() * ws * x_scale[s, None] for s, w, ws in parts])


def npu_grouped_matmul_swiglu_quant(x, weight, group_list, weight_scale, x_scale):
    require(weight.shape[2] <= 10240 and weight_scale.dtype in FLOATS, "at most 10240 outputs")
    gate, up = _scaled_nz_product(x, weight, group_list, weight_scale, x_scale).chunk(2, dim=1)
    values = unwritten([len(x), gate.shape[1]], torch.int8)
    scales = unwritten([len(x)], torch.float32)
    values[: len(up)], scales[: len(up)] = per_token_int8(F.silu(gate) * up, keeps_odd_scales=True)
    return values, scales, unwritten([], torch.float32)


def npu_grouped_matmul_finalize_routing(
    x, weight, group_list, *, scale, pertoken_scale, logit, row_index, output_bs, group_list_type
):
    """It adds by atomics. Unless determinism is switched on, their order changes with each call."""
    require(len(x) <= 131072 and 0 < output_bs <= min(16384, len(x)), "rows and tokens")
    require(len(weight) <= 256 and weight.shape[2] >= 256, "experts and outputs")
    require(scale.dtype == logit.dtype == torch.float32, "fp32 scales and logits")
    require(row_index.dtype == torch.int64 and group_list_type == 0, "int64 rows, prefix sums")
    require(logit.shape == row_index.shape == (len(x),), "a logit and a token for each row")
    rows = _scaled_nz_product(x, weight, group_list, scale, pertoken_scale).float()
    order = torch.arange(len(rows))
    if not torch.are_deterministic_algorithms_enabled():
        order = torch.randperm(len(rows), generator=_ATOMICS)
    sums = rows.new_zeros(output_bs, rows.shape[1])
    return sums.index_add_(0, row_index[order], rows[order] * logit[order, None])


def npu_grouped_matmul_add_(sums, x, weight, group_list):
    require(x.dtype in HALVES, "16-bit operands")
    require(sums.dtype == torch.float32 and sums.is_contiguous(), "contiguous fp32 sums")
    require(sums.shape == (len(group_list), x.shape[1], weight.shape[1]), "a sum for each group")
    return sums.copy_(sums + _outer(x.T, weight, group_list))


def npu_dynamic_quant(rows):
    require(rows.dtype in HALVES and rows.dim() >= 2 and rows.numel(), "16-bit rows, not empty")
    return per_token_int8(rows)


def npu_rotate_quant(rows, rotation):
    """The rotated rows are rounded to the input's dtype before they are quantised."""
    require(state["chip"] != "950", "int8 on A2 and A3 only")
    require(rows.dtype in HALVES and rotation.dtype == rows.dtype, "16 bits, of one dtype")
    block = len(rotation)
    require(rotation.shape == (block, block) and 16 <= block <= 1024, "a block of 16 to 1024")
    require(rows.dim() == 2 and len(rows) and 128 <= rows.shape[1] <= 16000, "128 to 16000 columns")
    require(rows.shape[1] % block == rows.shape[1] % 8 == 0, "whole blocks")
    rotated = (rows.reshape(-1, block).float() @ rotation.float()).to(rows.dtype)
    return per_token_int8(rotated.view(rows.shape), keeps_odd_scales=True)


def npu_format_cast(tensor, layout):
    require(layout in (_ND, _NZ) and tensor.is_contiguous(), "a contiguous tensor, to ND or NZ")
    if layout == _ND or not state["internal_formats"]:
        return values_of(tensor).clone()
    require(tensor.nbytes == tensor.untyped_storage().nbytes(), "a whole tensor")
    return as_nz(values_of(tensor))


def get_npu_format(tensor):
    return _NZ if is_nz(tensor) else _ND


def _halves(z, dim):
    require(z.dtype in FLOATS and z.numel() and z.shape[dim] % 2 == 0, "two halves, not empty")
    require(z.is_contiguous(), "a contiguous input")
    return z.double().chunk(2, dim)


def npu_swiglu(z, dim=-1):
    gate, up = _halves(z, dim)
    return (F.silu(gate) * up).to(z.dtype)


def npu_swiglu_backward(gradient, z, dim=-1):
    gate, up = _halves(z, dim)
    require(gradient.dtype == z.dtype and gradient.shape == gate.shape, "the output's gradient")
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([gradient * up * slope, gradient * F.silu(gate)], dim).to(z.dtype)


def _check_slots(table):
    require(table.dim() == 2 and table.shape[1] <= 512, "top_k of at most 512")
    require(0 < table.numel() < 16_777_215, "between 1 and 16777214 slots")


def npu_moe_init_routing_v2(
    x, ids, *, expert_num, active_expert_range, expert_tokens_num_flag, scale=None
):
    """Gives the sorted rows, each slot's row, the experts' prefix sums, and the sorted scales."""
    require(x.dim() == 2 and x.numel() and x.dtype in (*FLOATS, torch.int8), "a matrix of tokens")
    require(ids.dtype == torch.int32 and ids.dim() == 2 and len(ids) == len(x), "int32 ids")
    require(0 <= ids.min() <= ids.max() < expert_num <= 10240, "ids of at most 10240 experts")
    require(active_expert_range == [0, expert_num] and expert_tokens_num_flag, "all, and counted")
    order = ids.flatten().argsort(stable=True)
    tokens, scales = order // ids.shape[1], unwritten([len(order)], torch.float32)
    if scale is not None:
        require(scale.dtype == torch.float32 and scale.shape == (len(x),), "a scale per token")
        scales = scale[tokens]
    ends = ids.flatten().bincount(minlength=expert_num).cumsum(0)
    return x[tokens], order.argsort().int(), ends, scales


def _picked(rows, sorted_indices, probs):
    """[T, K, D], and which slots have a row. Before the 950, an index past the rows has none."""
    require(rows.dtype in FLOATS and probs.dtype in FLOATS, "floating rows and probs")
    require(sorted_indices.dtype == torch.int32 and len(rows), "int32 indices, and some rows")
    _check_slots(probs)
    require(sorted_indices.shape == (probs.numel(),), "an index for each slot")
    used = sorted_indices < len(rows)
    require(sorted_indices.min() >= 0 and (state["chip"] != "950" or used.all()), "rows that exist")
    picked = rows[sorted_indices.where(used, 0)].double().where(used[:, None], 0)
    return picked.view(*probs.shape, -1), used


def npu_moe_token_unpermute(rows, sorted_indices, probs):
    terms = _picked(rows, sorted_indices, probs)[0] * probs[..., None]
    if state["chip"] != "950":  # whose kernel is another
        terms = terms.where(probs[..., None] != 0, 0)
    return terms.sum(1).to(rows.dtype)


def npu_moe_token_unpermute_grad(rows, gradient, sorted_indices, probs):
    """A row that no slot names gets no gradient, not even zeros."""
    picked, used = _picked(rows, sorted_indices, probs)
    require(gradient.dtype == rows.dtype and gradient.shape == picked.shape[::2], "the gradient")
    wide, drows = gradient[:, None].double(), unwritten(rows.shape, rows.dtype)
    drows[sorted_indices[used]] = (wide * probs[..., None]).flatten(0, 1)[used].to(rows.dtype)
    return drows, (picked * wide).sum(2).to(probs.dtype)


OPERATORS = [
    npu_grouped_matmul,
    npu_grouped_matmul_add_,
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_finalize_routing,
    npu_dynamic_quant,
    npu_rotate_quant,
    npu_format_cast,
    npu_swiglu,
    npu_swiglu_backward,
    npu_moe_init_routing_v2,
    npu_moe_token_unpermute,
    npu_moe_token_unpermute_grad,
]
