"""Making an overflow in one rank's experts visible on all ranks.

A gradient scaler skips a step if a gradient of its own rank is not finite. Averaging spreads such a
value in a replicated parameter, but nothing would spread it from one shard of experts to another.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..comm.transport import GroupTransport
from ..sharding.guards import ExpertParallelModule
from ..torch_support import local


@torch.no_grad()
def share_overflow(modules: Sequence[ExpertParallelModule]) -> None:
    """Where an expert parameter's gradient is not finite on one rank of its group, puts a NaN into
    it on all of them."""
    by_group: dict[object, list[ExpertParallelModule]] = {}
    for module in modules:
        by_group.setdefault(module.transport.group, []).append(module)
    for alike in by_group.values():
        parameters = [parameter for module in alike for parameter in module.parameters()]
        gradients = [None if p.grad is None else local(p.grad) for p in parameters]
        flags = non_finite_flags(gradients, [alike[0].transport])
        for gradient, flag in zip(gradients, flags, strict=True):
            if gradient is not None and gradient.numel():
                gradient[(0,) * gradient.dim()] += flag.to(gradient.device)


def non_finite_flags(
    tensors: Sequence[Tensor | None], transports: Sequence[GroupTransport]
) -> Tensor:
    """For each tensor: NaN if it is not finite on some rank, and else 0. This reads each tensor
    once, and does not wait for the device."""
    held = {i: t for i, t in enumerate(tensors) if t is not None and t.numel()}
    device = next((t.device for t in held.values()), transports[0].header_device)
    flags = torch.zeros(len(tensors), dtype=torch.float32, device=device)
    for index, tensor in held.items():
        lowest, highest = torch.aminmax(tensor)
        flags[index] = lowest * 0 + highest * 0  # NaN unless both are finite
    for transport in transports if tensors else ():
        transport.sum_(flags, "overflow check")
    return flags
