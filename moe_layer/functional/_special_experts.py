"""Zero, copy and constant experts. They have no matmul, so a token's own rank evaluates them."""

from typing import NamedTuple

import torch
from torch import Tensor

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
        self, x: Tensor, expert_ids: Tensor, probs: Tensor, constants: Constants | None
    ) -> Tensor:
        """[T, H] in probs' dtype. Copy experts give x; constant ones alpha_1 * x + alpha_2 * v."""
        first_copy = self.routed + self.zero
        first_constant = first_copy + self.copy
        wide = x.where((expert_ids >= first_copy).any(1, keepdim=True), 0).to(probs.dtype)
        copies = (expert_ids >= first_copy) & (expert_ids < first_constant)
        y = probs.where(copies, 0).sum(1, keepdim=True) * wide
        if constants is not None:
            alpha_1, alpha_2, v = (tensor.to(probs.dtype) for tensor in constants)
            ids = torch.arange(first_constant, sum(self), device=x.device)
            weights_TN = probs[..., None].where(expert_ids[..., None] == ids, 0).sum(1)
            with torch.autocast(x.device.type, enabled=False):
                y = y + (weights_TN @ alpha_1) * wide + weights_TN @ (alpha_2 * v)
        return y
