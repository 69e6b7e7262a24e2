"""grouped_matmul and merged_matmul."""

from collections.abc import Sequence
from typing import overload

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..autograd import operators
from ..autograd.grouped_matmul import GroupedMatmul, Product
from ..autograd.permute import Permute, Unpermute
from ..engine.options import check_int8_depths
from ..kernels import Backend, Precision, select
from ..kernels.routes import one_group
from ..torch_support import always_recomputed, eager_only, is_tracing


def grouped_matmul(
    rows: Tensor,
    weights: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    *,
    precision: Precision = "int8",
    backend: Backend = "auto",
    rotate: bool = True,
) -> Tensor:
    """[R, N]: each of the rows [R, D], sorted by expert, times its expert's weights [L, N, D].

    `tokens_per_expert` has L counts. Rows beyond their sum are never read, and give zeros.
    """
    checks.matmul_options(precision, backend, rotate)
    check = checks.Tensors()
    check("weights", weights, "experts outputs inputs")
    check("rows", rows, "rows inputs")
    if isinstance(tokens_per_expert, list | tuple):
        for count in tokens_per_expert:
            checks.integer("each of tokens_per_expert", count, lowest=0)
        tokens_per_expert = torch.tensor(tokens_per_expert, dtype=torch.int64, device="cpu")
    checks.Tensors(**check.sizes)(
        "tokens_per_expert", tokens_per_expert, "experts", checks.INTEGERS
    )
    assert isinstance(tokens_per_expert, Tensor)
    _, outputs, inputs = weights.shape
    check_int8_depths(precision, {"the rows' width": inputs}, {"the result's width": outputs})
    dtype = checks.compute_dtype("rows", rows, weights=weights)
    offsets = F.pad(tokens_per_expert.to(rows.device).cumsum(0), (1, 0))
    if is_tracing():
        return operators.run_grouped_matmul(
            rows.to(dtype), weights, offsets, backend, dtype, precision, rotate
        )

    counts = tokens_per_expert.tolist()
    checks.row_counts(counts, len(rows))
    spare = len(rows) - sum(counts)
    live = (rows[: sum(counts)] if spare else rows).to(dtype)
    product = Product(select(backend, rows.device, dtype), dtype, precision, rotate)
    with always_recomputed():
        (result,) = GroupedMatmul.apply(product, live, offsets, weights)
    return F.pad(result, (0, 0, 0, spare)) if spare else result


@overload
def merged_matmul(
    x: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    *,
    precision: Precision = "float",
    backend: Backend = "auto",
    rotate: bool = True,
) -> Tensor: ...


@overload
def merged_matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    expert_ids: None = None,
    *,
    precision: Precision = "float",
    backend: Backend = "auto",
    rotate: bool = True,
) -> list[Tensor]: ...


@eager_only
def merged_matmul(
    x: Tensor,
    weights: Tensor | Sequence[Tensor],
    expert_ids: Tensor | None = None,
    *,
    precision: Precision = "float",
    backend: Backend = "auto",
    rotate: bool = True,
) -> Tensor | list[Tensor]:
    """Several matmuls of x [..., D] as one GEMM.

    With `expert_ids` [...], `weights` is [E, D, N], and each token is multiplied by its own
    expert's, to give [..., N]. With ids [..., K], it is multiplied by each of its K experts', to
    give [..., K, N]. An id of -1 gives zeros.

    Without them, `weights` is a list of [D, N_i], and the result a list of [..., N_i]. x is
    quantised and kept for backward once, and its gradient is summed in fp32 or wider. The weights
    are copied only if the back end cannot read them where they lie.
    """
    checks.matmul_options(precision, backend, rotate)
    check = checks.Tensors()
    batch = check.batch_axes(x)
    check("x", x, f"{batch} inputs")
    if expert_ids is not None:
        check("weights", weights, "experts inputs outputs")
        assert isinstance(weights, Tensor)
        has_top_k = isinstance(expert_ids, Tensor) and expert_ids.dim() == x.dim()
        check("expert_ids", expert_ids, f"{batch} top_k" if has_top_k else batch, checks.INTEGERS)
        checks.ids_in_range("expert_ids", expert_ids, len(weights))
        named = {"weights": weights}
    elif isinstance(weights, list | tuple) and weights:
        named = {f"weights[{index}]": weight for index, weight in enumerate(weights)}
        for index, (name, weight) in enumerate(named.items()):
            check(name, weight, f"inputs outputs{index}")
    else:
        raise TypeError(
            "without expert_ids, weights must be a list of one or more [inputs, outputs] tensors; "
            f"got {weights if isinstance(weights, list | tuple) else type(weights).__name__}"
        )
    outputs = {f"the width of {name}": weight.shape[-1] for name, weight in named.items()}
    check_int8_depths(precision, {"x's width": x.shape[-1]}, outputs)

    dtype = checks.compute_dtype("x", x, **named)
    product = Product(select(backend, x.device, dtype), dtype, precision, rotate)
    x_TD = x.reshape(-1, x.shape[-1]).to(dtype)
    if expert_ids is None:
        offsets = one_group(x_TD)
        matrices = (weight.T[None] for weight in weights)
        results = GroupedMatmul.apply(product._replace(merges=True), x_TD, offsets, *matrices)
        return [y.view(*x.shape[:-1], y.shape[1]) for y in results]
    ids_TK = expert_ids.reshape(len(x_TD), expert_ids.shape[-1] if has_top_k else 1)
    routes = product.kernels.sort_routes(ids_TK, len(weights))
    slots = routes.slots
    rows = Permute.apply(product.kernels, x_TD, routes.tokens, slots)
    (rows,) = GroupedMatmul.apply(product, rows, routes.offsets, named["weights"].mT)
    by_slot = Unpermute.apply(product.kernels, rows, slots.reshape(-1, 1), None)
    return by_slot.view(*expert_ids.shape, rows.shape[1])
