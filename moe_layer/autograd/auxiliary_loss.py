"""A loss that reaches the gradient without being added to the caller's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class WithLoss(torch.autograd.Function):
    """Passes `carrier` through. Backward gives `loss` the gradient `scale()`, read at that time."""

    @staticmethod
    def forward(
        ctx: Any, carrier: Tensor, loss: Tensor, scale: Callable[[], float | Tensor]
    ) -> Tensor:
        ctx.scale, ctx.loss_dtype = scale, loss.dtype
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        scale = torch.as_tensor(ctx.scale(), dtype=ctx.loss_dtype, device=gradient.device)
        return gradient, scale.reshape(()), None
