"""Refusing second derivatives.

torch's `once_differentiable` does not do here. Its error node has no edge to the inputs, so
`autograd.grad` never visits it, and it adds none where the incoming gradient is a constant. Either
way the second derivative silently lacks our term.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..torch_support import is_tracing

Gradients = tuple[Tensor | None, ...]
Saved = Sequence[Any]  # `ctx.saved_tensors`, which a checkpoint lets backward read only once


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *sources: Tensor | None) -> Gradients:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "moe_layer has no second derivatives, so you cannot differentiate twice through it, as "
            "Hessian-vector products, gradient penalties and torch.autograd.functional.jvp do; "
            "take finite differences of its gradients"
        )


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Makes a Function's backward of `backward(ctx, saved_tensors, *gradients)`.

    Under `create_graph`, differentiating its results raises. For that, every input on which they
    depend must be reachable from the saved tensors: save it, an output, or its `graph_edge`.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Tensor | None) -> Gradients:
        saved, dense = ctx.saved_tensors, [_checked(gradient) for gradient in gradients]
        checks.saved_for_backward(saved)
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *dense)
        with torch.no_grad():
            results = backward(ctx, saved, *dense)
        return refusing_second_derivatives(results, [*saved, *gradients])

    return checked


def refusing_second_derivatives(results: Gradients, sources: Saved) -> Gradients:
    """A backward's results. Under `create_graph`, their way back to `sources` raises."""
    return _NoSecondDerivative.apply(results, *sources) if torch.is_grad_enabled() else results


def _checked(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or is_tracing():
        return gradient
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    checks.has_values("the gradient of moe_layer's output", gradient)
    return gradient


def graph_edge(rows: Tensor) -> Tensor | None:
    """An empty tensor that depends on `rows`, for a forward that keeps only their int8 form."""
    with torch.enable_grad():
        return rows[:0].clone() if rows.requires_grad else None
