from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from .. import checks
from ..autograd.grouped_matmul import GroupedMatmul, Product
from ..autograd.permute import Permute, Unpermute
from ..kernels import Backend, Precision, Routes, select
from ..torch_support import eager_only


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
    """Several matmuls of x [..., D] as one operator. No weight is copied.

    With `expert_ids` [...], `weights` is [E, D, N], and each token is multiplied by its own
    expert's, to give [..., N]. An id of -1 gives zeros.

    Without them, `weights` is a list of [D, N_i], and the result a list of [..., N_i]. x is
    quantised and kept for backward once, and its gradient is summed in fp32 or wider.
    """
    checks.matmul_options(precision, backend, rotate)
    check = checks.Tensors()
    batch = check.batch_axes(x)
    check("x", x, f"{batch} inputs")
    if expert_ids is not None:
        check("weights", weights, "experts inputs outputs")
        assert isinstance(weights, Tensor)
        check("expert_ids", expert_ids, batch, checks.INTEGERS)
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
    checks.int8_depths(precision, {"x's width": x.shape[-1]}, outputs)

    dtype = checks.compute_dtype("x", x, **named)
    product = Product(select(backend, x.device, dtype), dtype, precision, rotate)
    x_TD = x.reshape(-1, x.shape[-1]).to(dtype)
    if expert_ids is None:
        offsets = torch.arange(2, device=x.device) * len(x_TD)
        results = GroupedMatmul.apply(product, x_TD, offsets, *(w.T[None] for w in weights))
        return [y.view(*x.shape[:-1], y.shape[1]) for y in results]
    routes = Routes.sort(expert_ids.reshape(-1, 1), len(weights))
    slots = routes.slots
    rows = Permute.apply(product.kernels, x_TD, routes.tokens, slots)
    (rows,) = GroupedMatmul.apply(product, rows, routes.offsets, named["weights"].mT)
    return Unpermute.apply(product.kernels, rows, slots, None).view(*x.shape[:-1], rows.shape[1])
