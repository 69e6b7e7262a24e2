"""Operators that are started and finished separately, with transfers in flight in between.

Each is two nodes of the graph, joined by an empty tensor. Backward meets them in the opposite
order, so whatever ran between the two in forward has its backward overlapped in the same way.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from ..comm.transport import Handle
from ..torch_support import eager_only
from .first_order import Saved, first_order

Tensors = Sequence[Tensor | None]


class SplitOperator(Protocol):
    name: str
    # Of each rank's routing. If a checkpoint's second pass routes otherwise, the first pass's plan
    # no longer fits the kept tensors.
    fingerprints: tuple[int, ...]

    def start(self, inputs: Tensors) -> Tensors:
        """Returns what backward needs. The operator itself must hold none of it afterwards."""

    def finish(self) -> Sequence[Tensor]: ...

    def start_backward(self, gradients: Sequence[Tensor]) -> None: ...

    def finish_backward(self, kept: Tensors) -> Tensors:
        """The gradient of each input."""


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: SplitOperator, after: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.operator = operator
        link = after.new_empty(0)
        with without_autocast(after):
            ctx.save_for_backward(link, *operator.start(inputs))
        return link

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, link: Tensor) -> tuple[Tensor | None, ...]:
        with without_autocast(link):
            return None, link, *ctx.operator.finish_backward(saved[1:])


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: SplitOperator, link: Tensor) -> tuple[Tensor, ...]:
        ctx.operator = operator
        ctx.save_for_backward(torch.tensor(operator.fingerprints, device="cpu"))
        with without_autocast(link):
            return link.new_empty(0), *operator.finish()

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, link: Tensor, *gradients: Tensor) -> tuple[None, Tensor]:
        operator = ctx.operator
        (recomputed,) = saved
        for rank, fingerprint in enumerate(recomputed.tolist()):
            if fingerprint != operator.fingerprints[rank]:
                raise RuntimeError(
                    f"{operator.name}: rank {rank} chose other experts when its forward pass was "
                    "recomputed; moe_layer.RoutingReplay makes a checkpoint reuse the first choice"
                )
        with without_autocast(link):
            operator.start_backward(gradients)
        return None, link


def anchor(device: torch.device, needed: bool) -> Tensor:
    """Brings a rank into backward when only other ranks need gradients."""
    return torch.empty(0, dtype=torch.float32, device=device, requires_grad=needed)


def start(operator: SplitOperator, after: Tensor, inputs: Tensors) -> Handle[tuple[Tensor, ...]]:
    """Waiting gives a link, then the outputs. `after` is an anchor, or an earlier operator's link:
    that operator's backward then runs whenever this one's does, even if no data joins the two."""
    link = _Start.apply(operator, after, *inputs)
    return Handle(lambda: _Finish.apply(operator, link))
