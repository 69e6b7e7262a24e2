"""Experts' weights that are not stacked, such as a framework's own parameters."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Matrices:
    """Reads like an [L, N, D] tensor, without a copy. The tensors agree in shape and dtype."""

    tensors: tuple[Tensor, ...]
    transposed: bool = False

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, expert: int) -> Tensor:
        return self.tensors[expert].T if self.transposed else self.tensors[expert]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[expert] for expert in range(len(self)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self[0].shape])

    @property
    def mT(self) -> "Matrices":
        return Matrices(self.tensors, not self.transposed)

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)


Stack = Tensor | Matrices


def stand_in(stack: Stack) -> Tensor:
    """A tensor of the stack's shape, dtype and device."""
    return stack[0].expand(stack.shape) if isinstance(stack, Matrices) else stack
