"""What `batch_invariant` computes outside the experts' kernels.

Each function takes the `usual` result first. It returns the same quantity, in bits that depend on
no other token, and passes its gradient on to `usual`. Compiled code sees an operator, which it can
neither fuse nor reorder.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..engine.options import is_unrounded
from ..kernels import invariant, select
from ..torch_support import is_tracing

Function = TypeVar("Function", bound=Callable[..., Tensor])


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, usual: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(function: Function) -> Function:
    """A decorator. The result has the values that `function` computes, and hands its gradient
    straight to the first argument, the usual form of the same quantity."""

    @wraps(function)
    def values(usual: Tensor, *inputs: Any) -> Tensor:
        return usual.new_empty(usual.shape).copy_(function(usual, *inputs))

    name = f"moe_layer::invariant_{function.__name__}"
    operator = torch.library.custom_op(name, values, mutates_args=())
    operator.register_fake(lambda usual, *_: usual.new_empty(usual.shape))

    def call(*inputs: Any) -> Tensor:
        usual, compute = inputs[0], operator if is_tracing() else values
        if is_unrounded(usual.dtype):
            return usual
        result = compute(*(i.detach() if isinstance(i, Tensor) else i for i in inputs))
        return _StraightThrough.apply(usual, result) if usual.requires_grad else result

    return call  # type: ignore[return-value]


@straight_through
def logits(usual: Tensor, x_TH: Tensor, weight_EH: Tensor, backend: str) -> Tensor:
    """A router's logits. Those of a back end that sums in a fixed order stay as they are."""
    name: Any = backend
    if select(name, x_TH.device, x_TH.dtype).has_fixed_order:
        return usual
    return invariant.linear(x_TH, weight_EH)


@straight_through
def linear(usual: Tensor, x_TH: Tensor, weight_EH: Tensor, bias_E: Tensor | None) -> Tensor:
    product = invariant.linear(x_TH, weight_EH)
    return product if bias_E is None else product + bias_E


@straight_through
def scores(usual: Tensor, logits_TE: Tensor, score: str, as_shares: bool) -> Tensor:
    """A router's softmax or sigmoid scores. `as_shares` divides them by their row's sum."""
    if score == "softmax":
        return invariant.softmax(logits_TE)
    return invariant.sigmoid_shares(logits_TE) if as_shares else invariant.sigmoid(logits_TE)


@straight_through
def cast(usual: Tensor, wide: Tensor) -> Tensor:
    """`wide`, rounded to `usual`'s dtype. Inductor would skip that, if it fused a plain cast."""
    return wide
