"""The router's weights for its chosen experts, where a back end has one kernel for them."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.routing import Weighting, WeightsKernel
from ..torch_support import eager_only
from .first_order import Gradients, Saved, first_order


class RoutingWeights(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: WeightsKernel, weighting: Weighting, logits_TE: Tensor, ids_TK: Tensor
    ) -> Tensor:
        ctx.kernel, ctx.weighting = kernel, weighting
        ctx.save_for_backward(logits_TE, ids_TK)
        return kernel(logits_TE, ids_TK, weighting, None)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, dprobs_TK: Tensor) -> Gradients:
        return None, None, ctx.kernel(*saved, ctx.weighting, dprobs_TK), None
