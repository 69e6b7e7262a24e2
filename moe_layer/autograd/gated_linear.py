"""act(x Wg^T + bg) * (x Wu^T + bu) of a dense layer, in one kernel.

The graph is built afterwards, with a node for each projection and one for the gating. Backward can
then free each tensor as early as it does without the merge.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.arithmetic import without_autocast
from ..kernels import Activation, Backend, Kernels, select
from ..kernels.backends import has_kernels
from ..kernels.routes import one_group
from ..torch_support import eager_only
from .first_order import Saved, first_order
from .grouped_matmul import Product

# From here on, torch's fp32 matmuls on a CPU are a few percent faster than ours, which is more than
# merging gains. Only the gating is fused then.
_MANY_ROWS = 512


def _dtype_of(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def has_several_rows(x: object) -> bool:
    """One row is bound by reading the weights, so merging could only add its own overhead."""
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_plain and isinstance(x, Tensor) and x.dim() > 1 and x.numel() > x.shape[-1]


def merging_kernels(x: Tensor, gate: Any, up: Any, backend: Backend) -> Kernels | None:
    """Those for `gated_linear`, if it suits these operands and would not lose to torch's own
    matmuls."""
    weight = gate.weight
    if not x.device == weight.device == up.weight.device or x.shape[-1:] != weight.shape[1:]:
        return None
    if torch.float64 in (x.dtype, weight.dtype) or (
        backend == "auto" and not has_kernels(x.device)
    ):
        return None
    autocasts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
    if x.dtype != weight.dtype and not autocasts:
        return None
    dtype = _dtype_of(x)
    kernels = select(backend, x.device, dtype)
    if kernels.name == "cpu":
        return kernels if dtype == torch.float32 or not torch.cpu._is_amx_tile_supported() else None
    # Joining the weights moves 8 bytes for each pair of them, and fusing saves 8 for each output.
    repays_a_copy = x.numel() >= weight.shape[1] ** 2
    return kernels if repays_a_copy or kernels.reads_in_place(dtype, weight, up.weight) else None


def gated_linear(kernels: Kernels, x: Tensor, gate: Any, up: Any, activation: Activation) -> Tensor:
    """`gate` and `up` are nn.Linear."""
    rows = x.reshape(-1, x.shape[-1]).to(_dtype_of(x))
    operands = rows, gate.weight, up.weight, gate.bias, up.bias
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    if kernels.name == "cpu" and _is_fp32(rows, gate.weight) and len(rows) >= _MANY_ROWS:
        halves = [F.linear(rows, linear.weight, linear.bias) for linear in (gate, up)]
        with torch.no_grad():
            hidden = activation.curve_of(halves[0]).mul_(halves[1])
    else:
        with torch.no_grad(), without_autocast(rows):
            weights = gate.weight, up.weight, _merged_bias(gate.bias, up.bias)
            hidden, z = kernels.gated_linear(rows, *weights, activation, tracked)
        known = () if z is None else z.view(len(rows), 2, -1).unbind(1)
        halves = [
            _Projection.apply(
                Product(kernels, rows.dtype), [half], rows, linear.weight, linear.bias
            )
            for half, linear in zip(known, (gate, up), strict=False)
        ]
    if tracked:
        hidden = _Gating.apply(kernels, activation, [hidden], *halves)
    return hidden.view(*x.shape[:-1], -1)


def _is_fp32(rows: Tensor, weight: Tensor) -> bool:
    return rows.dtype == weight.dtype == torch.float32


def _merged_bias(gate: Tensor | None, up: Tensor | None) -> Tensor | None:
    if (given := up if gate is None else gate) is None:
        return None
    return torch.cat([torch.zeros_like(given) if bias is None else bias for bias in (gate, up)])


class _Projection(torch.autograd.Function):
    """`known` holds rows @ weight^T + bias."""

    @staticmethod
    def forward(
        ctx: Any,
        product: Product,
        known: list[Tensor],
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(rows if ctx.needs_input_grad[3] else None, weight)
        return known[0].detach()

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), product = saved, ctx.product
        *_, wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        dweight = drows = None
        if _is_fp32(dy, weight) or product.kernels.name != "cpu":  # torch's is as fast as any
            with without_autocast(dy):
                dweight = dy.T @ rows if wants_weight else None
                drows = dy @ weight.to(dy.dtype) if wants_rows else None
        else:
            offsets, weights = one_group(dy), weight[None]
            if wants_weight:
                dweight = product.weight_gradient(dy, rows, offsets, weights)[0]
            if wants_rows:
                drows = product.multiply(dy, weights.mT, offsets, dy.dtype)
        return None, None, drows, dweight, dy.sum(0) if wants_bias else None


class _Gating(torch.autograd.Function):
    """`known` holds act(gate) * up. Backward computes act(gate) again, so it need not be kept."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        activation: Activation,
        known: list[Tensor],
        gate: Tensor,
        up: Tensor,
    ) -> Tensor:
        ctx.kernels, ctx.activation = kernels, activation
        ctx.save_for_backward(gate, up)
        return known[0].detach()

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dgate, dup = ctx.kernels.gating_backward(*saved, gradient, ctx.activation)
        return None, None, None, dgate, dup
