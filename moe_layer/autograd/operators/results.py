"""An operator's results are tensors of fixed shapes. An unwanted gradient has no elements."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def padded(rows: Tensor, height: int) -> Tensor:
    return (F.pad(rows, (0, 0, 0, height - len(rows))) if len(rows) < height else rows).contiguous()


def gradients_like(inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    pairs = zip(inputs, wanted, strict=True)
    return [t.new_empty(t.shape) if wants else inputs[0].new_empty(0) for t, wants in pairs]


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if wants else None for gradient, wants in zip(gradients, wanted, strict=True)]
