from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..autograd.grouped_matmul import GroupedMatmul
from ..checks import Precision
from ..kernels import Backend, select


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
    checks.choice("precision", precision, Precision)
    checks.choice("backend", backend, Backend)
    checks.flag("rotate", rotate)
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
    counts = tokens_per_expert.tolist()
    if min(counts) < 0 or sum(counts) > len(rows):
        raise ValueError(
            f"tokens_per_expert must be counts that sum to at most the {len(rows)} rows, "
            f"got {counts}"
        )
    int8 = precision == "int8"
    if int8:
        checks.int8_depth("the rows' width", rows.shape[1])

    dtype = checks.compute_dtype("rows", rows, weights=weights)
    kernels = select(backend, rows.device, dtype)
    offsets = F.pad(tokens_per_expert.to(rows.device).cumsum(0), (1, 0))
    spare = len(rows) - sum(counts)
    live = (rows[: sum(counts)] if spare else rows).to(dtype)
    product = GroupedMatmul.apply(live, weights, offsets, kernels, dtype, int8, rotate)
    return F.pad(product, (0, 0, 0, spare)) if spare else product
