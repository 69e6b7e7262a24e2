"""The experts' activations: their description for kernels, and their definition in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

ActivationName = Literal["swiglu", "geglu", "gelu", "relu", "relu2"]

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": lambda z: z * torch.sigmoid(1.702 * z),
    "tanh_gelu": lambda z: F.gelu(z, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda z: F.relu(z).square(),
}
_GATED_CURVES = {"swiglu": "silu", "geglu": "gelu"}


@dataclass(frozen=True)
class Activation:
    """curve(gate) * (up + offset), or curve(z) if ungated.

    A clamp limits the curve's input from above, and `up` from both sides.
    """

    curve: str
    gated: bool
    clamp: float | None = None
    offset: float = 0.0

    @staticmethod
    def named(name: ActivationName, clamp: float | None = None) -> "Activation":
        return Activation(_GATED_CURVES.get(name, name), name in _GATED_CURVES, clamp)

    @property
    def name(self) -> str:
        names = {curve: name for name, curve in _GATED_CURVES.items()}
        name = names.get(self.curve, f"gated {self.curve}") if self.gated else self.curve
        return f"{name} with offset {self.offset:g}" if self.offset else name

    @property
    def projections(self) -> int:
        """How many times wider z is than the activation."""
        return 2 if self.gated else 1

    def __call__(self, z: Tensor) -> Tensor:
        gate, *up = z.chunk(self.projections, dim=-1)
        if self.clamp is not None:
            gate = gate.clamp(max=self.clamp)
            up = [part.clamp(-self.clamp, self.clamp) for part in up]
        value = _CURVES[self.curve](gate)
        return value * (up[0] + self.offset) if self.gated else value
