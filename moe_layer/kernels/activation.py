"""The experts' activations: their description for kernels, and their definition in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

ActivationName = Literal["swiglu", "geglu", "gelu", "relu", "relu2"]

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda z: F.relu(z).square(),
}
_GATED_CURVES = {"swiglu": "silu", "geglu": "gelu"}


@dataclass(frozen=True)
class Activation:
    """curve(gate) * up, or curve(z) if ungated.

    A clamp limits the curve's input from above, and `up` from both sides.
    """

    name: ActivationName = "swiglu"
    clamp: float | None = None

    @property
    def gated(self) -> bool:
        return self.name in _GATED_CURVES

    @property
    def curve(self) -> str:
        return _GATED_CURVES.get(self.name, self.name)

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
        return value * up[0] if self.gated else value
