from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..autograd import operators
from ..autograd.grouped_matmul import GroupedMatmul, Product
from ..kernels import Backend, Precision, select
from ..torch_support import always_recomputed, is_tracing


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
    checks.int8_depths(precision, {"the rows' width": inputs}, {"the result's width": outputs})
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
