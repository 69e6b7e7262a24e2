"""Logits of Megatron's router that do not depend on the batch."""

from types import MethodType
from typing import Any

from torch import Tensor

from ...autograd import invariant


def make_invariant(router: Any) -> None:
    router.gating = MethodType(_gating, router)


def _gating(router: Any, hidden_states: Tensor) -> Tensor:
    """Megatron's own product still decides the dtype, and gives the gradients."""
    usual = type(router).gating(router, hidden_states)
    x, bias = hidden_states.flatten(0, -2), getattr(router, "bias", None)
    return invariant.linear(usual.flatten(0, -2), x, router.weight, bias).view(usual.shape)
