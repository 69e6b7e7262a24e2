"""The grouped matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...kernels import Kernels, select
from ...kernels.flops import report_product
from ...torch_support import is_counting_flops
from ..first_order import Saved, first_order
from ..grouped_matmul import Product
from ..split import without_autocast
from .results import gradients_like, only_wanted, padded

_MATMUL = (
    "Tensor rows, Tensor weights, Tensor offsets, str backend, ScalarType dtype, "
    "str precision, bool rotate"
)


def _rows_to_pass(kernels: Kernels, rows: Tensor, offsets: Tensor) -> int:
    """Checks the counts. The host reads them only for kernels that take no spare rows."""
    if kernels.supports_padded_rows:
        checks.row_counts_on_device(offsets, len(rows))
        return len(rows)
    checks.row_counts(offsets.diff().tolist(), len(rows))
    return int(offsets[-1])


def _with_spare_zeros(kernels: Kernels, result: Tensor, offsets: Tensor, height: int) -> Tensor:
    if kernels.supports_padded_rows:
        is_spare = torch.arange(len(result), device=result.device) >= offsets[-1]
        result.masked_fill_(is_spare[:, None], 0)
    return padded(result, height)


def run_grouped_matmul(rows: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """The operator, counted as if no row were spare."""
    if is_counting_flops():
        report_product(len(rows), weights.shape)
    return grouped_matmul(rows, weights, *rest)


@torch.library.custom_op(
    "moe_layer::grouped_matmul", mutates_args=(), schema=f"({_MATMUL}) -> Tensor"
)
def grouped_matmul(
    rows: Tensor, weights: Tensor, offsets: Tensor, backend: Any, *how: Any
) -> Tensor:
    """Rows from offsets[-1] on are never read, and give zeros."""
    product = Product(select(backend, rows.device, rows.dtype), *how)
    with without_autocast(rows):
        operand = product.operand(rows[: _rows_to_pass(product.kernels, rows, offsets)])
        result = product.kernels.matmul(operand, weights, offsets, product.dtype)
    return _with_spare_zeros(product.kernels, result, offsets, len(rows))


@grouped_matmul.register_fake
def _(
    rows: Tensor, weights: Tensor, offsets: Tensor, backend: str, dtype: torch.dtype, *_: Any
) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1], dtype=dtype)


@torch.library.custom_op(
    "moe_layer::grouped_matmul_backward",
    mutates_args=(),
    schema=f"(Tensor dy, bool[] wanted, {_MATMUL}) -> (Tensor, Tensor)",
)
def grouped_matmul_backward(
    dy: Tensor,
    wanted: Sequence[bool],
    rows: Tensor,
    weights: Tensor,
    offsets: Tensor,
    backend: Any,
    *how: Any,
) -> tuple[Tensor, Tensor]:
    product = Product(select(backend, rows.device, rows.dtype), *how)
    live = _rows_to_pass(product.kernels, rows, offsets)
    dy = dy[:live].to(product.backward_dtype(rows.dtype))
    drows, dweights = gradients_like([rows, weights], [False, False])
    with without_autocast(rows):
        if wanted[0]:
            drows = product.input_gradient(dy, weights, offsets, rows.dtype)
            drows = _with_spare_zeros(product.kernels, drows, offsets, len(rows))
        if wanted[1]:
            dweights = product.weight_gradient(dy, product.operand(rows[:live]), offsets, weights)
    return drows, dweights.contiguous()


@grouped_matmul_backward.register_fake
def _(
    dy: Tensor, wanted: Sequence[bool], rows: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(gradients_like([rows, weights], wanted))


def _keep_matmul(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


@first_order
def _differentiate_matmul(ctx: Any, saved: Saved, dy: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:2]
    if is_counting_flops():
        report_product(sum(wanted) * len(dy), saved[1].shape)
    gradients = grouped_matmul_backward(dy, wanted, *saved, *ctx.settings)
    return *only_wanted(gradients, wanted), None, *[None] * len(ctx.settings)


grouped_matmul.register_autograd(_differentiate_matmul, setup_context=_keep_matmul)
