"""A loss that reaches the gradient without being added to the caller's."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("moe_layer::read_in_backward", mutates_args=())
def _read_in_backward(scale: Tensor, gradient: Tensor) -> Tensor:
    """A copy of `scale` that the compiler cannot move into forward, as it hangs on a gradient."""
    return scale.clone()


@_read_in_backward.register_fake
def _(scale: Tensor, gradient: Tensor) -> Tensor:
    return torch.empty_like(scale)


class WithLoss(torch.autograd.Function):
    """Passes `carrier` through. Backward gives `loss` the gradient that `scale` holds by then."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale, ctx.loss_dtype = scale, loss.dtype
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, _read_in_backward(ctx.scale, gradient).to(ctx.loss_dtype), None
