"""Zero, copy and constant experts. They have no matmul, so a token's own rank evaluates them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..autograd.invariant import straight_through
from ..kernels.invariant import add_up

Constants = tuple[Tensor, Tensor, Tensor]  # alpha_1, alpha_2 and v, each [constant experts, H]


class ExpertCounts(NamedTuple):
    """Ids run through the four kinds in this order."""

    routed: int
    zero: int
    copy: int
    constant: int

    def routed_ids(self, expert_ids: Tensor) -> Tensor:
        """With the special experts' slots marked unused."""
        return expert_ids.where(expert_ids < self.routed, -1) if any(self[1:]) else expert_ids

    def special_output(
        self,
        x: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        constants: Constants | None,
        batch_invariant: bool = False,
    ) -> Tensor:
        """[T, H] in probs' dtype. Copy experts give x; constant ones alpha_1 * x + alpha_2 * v."""
        first_copy = self.routed + self.zero
        first_constant = first_copy + self.copy
        takes_part = (expert_ids >= first_copy).any(1, keepdim=True)
        wide = x.where(takes_part, 0).to(probs.dtype)
        copies = (expert_ids >= first_copy) & (expert_ids < first_constant)
        y = probs.where(copies, 0).sum(1, keepdim=True) * wide
        if constants is not None:
            alpha_1, alpha_2, v = (tensor.to(probs.dtype) for tensor in constants)
            ids = torch.arange(first_constant, sum(self), device=x.device)
            weights_TN = probs[..., None].where(expert_ids[..., None] == ids, 0).sum(1)
            with torch.autocast(x.device.type, enabled=False):
                y = y + (weights_TN @ alpha_1) * wide + weights_TN @ (alpha_2 * v)
            y = y.where(takes_part, 0)  # or a NaN gradient at padding would reach the constants
        if batch_invariant:
            tables = constants or (None, None, None)
            return special_output(y, wide, expert_ids, probs, first_copy, first_constant, *tables)
        return y


@straight_through
def special_output(
    usual: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    first_copy: int,
    first_constant: int,
    alpha_1: Tensor | None,
    alpha_2: Tensor | None,
    v: Tensor | None,
) -> Tensor:
    y = add_up(probs.where((expert_ids >= first_copy) & (expert_ids < first_constant), 0)) * x
    if alpha_1 is not None and alpha_2 is not None and v is not None:
        for index, (factor, term) in enumerate(zip(alpha_1, alpha_2.to(x.dtype) * v, strict=True)):
            y += add_up(probs.where(expert_ids == first_constant + index, 0)) * (factor * x + term)
    return y
