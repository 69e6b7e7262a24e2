"""The shapes, and the tensors that every candidate is given."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    tokens: int  # on each rank
    hidden_size: int
    expert_size: int
    num_experts: int
    top_k: int


SHAPES = {
    "fine": Shape(1024, 1024, 512, 32, 8),
    "coarse": Shape(512, 1024, 3584, 8, 2),
    "sparse": Shape(1024, 1024, 256, 128, 8),
    "decode": Shape(16, 1024, 512, 32, 8),
}
TRAINING_SHAPES = "fine", "coarse", "sparse"


@dataclass(frozen=True)
class Workload:
    """One rank's tensors: fp32, with values that bf16 holds exactly."""

    shape: Shape
    x: Tensor
    dy: Tensor
    router: Tensor
    gate_up: Tensor
    down: Tensor


def make_workload(
    shape: Shape, rank: int = 0, ranks: int = 1, remote: bool = False, favour: float = 0.0
) -> Workload:
    """With `remote`, each of two ranks sends every route to the other. `favour` is added to the
    logits of the first rank's experts."""
    tokens, hidden, width, experts, _ = shape

    def gaussian(seed: int, *size: int, fan_in: int = 1) -> Tensor:
        values = torch.randn(size, generator=torch.Generator().manual_seed(seed)) / fan_in**0.5
        return values.bfloat16().float()

    x, dy = gaussian(rank, 2, tokens, hidden)
    router = gaussian(100, experts, hidden, fan_in=hidden)
    if remote:
        x[:, 0] = 1 if rank else -1
        router[: experts // 2, 0], router[experts // 2 :, 0] = 8, -8
    if favour:
        x[:, 0], router[:, 0] = 1, 0
        router[: experts // ranks, 0] = favour
    own = range(rank * experts // ranks, (rank + 1) * experts // ranks)
    gate_up = torch.stack([gaussian(1000 + e, 2 * width, hidden, fan_in=hidden) for e in own])
    down = torch.stack([gaussian(2000 + e, hidden, width, fan_in=width) for e in own])
    return Workload(shape, x, dy, router, gate_up, down)
