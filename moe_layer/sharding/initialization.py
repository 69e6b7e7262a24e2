"""Initial weights that do not depend on how the experts are sharded."""

import torch
from torch import Tensor

from ..comm.transport import GroupTransport


def draw_seed(transport: GroupTransport) -> int:
    """One draw from torch's default generator. The group's first rank decides for all."""
    seed = torch.randint(2**31, (1,), device="cpu").to(transport.header_device)
    return int(transport.broadcast_(seed, "initialisation"))


@torch.no_grad()
def fill_like_linear_(seed: int, *layers: tuple[Tensor, Tensor | None]) -> None:
    """Fills (weight, bias) pairs as nn.Linear does, from a generator of their own."""
    generator = torch.Generator(layers[0][0].device).manual_seed(seed)
    for weight, bias in layers:
        bound = weight.shape[-1] ** -0.5
        weight.uniform_(-bound, bound, generator=generator)
        if bias is not None:
            bias.uniform_(-bound, bound, generator=generator)
