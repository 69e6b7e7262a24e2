"""The experts' activations: their description for kernels, and their definition in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ActivationName = Literal["swiglu", "geglu", "gelu", "relu", "relu2"]

_QUICK = 1.702
_aten = torch.ops.aten


class _Curve(NamedTuple):
    value: Callable[[Tensor], Tensor]
    # (dy, z) -> dz. Spelt out, since autograd is not available inside a custom operator.
    backward: Callable[[Tensor, Tensor], Tensor]


_CURVES = {
    "silu": _Curve(F.silu, _aten.silu_backward),
    "gelu": _Curve(F.gelu, _aten.gelu_backward),
    "quick_gelu": _Curve(
        lambda z: z * torch.sigmoid(_QUICK * z), lambda d, z: _aten.silu_backward(d, _QUICK * z)
    ),
    "tanh_gelu": _Curve(
        partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
    ),
    "relu": _Curve(F.relu, lambda d, z: _aten.threshold_backward(d, z, 0)),
    "relu2": _Curve(
        lambda z: F.relu(z).square(), lambda d, z: _aten.threshold_backward(2 * z * d, z, 0)
    ),
}
_GATED_CURVES = {"swiglu": "silu", "geglu": "gelu"}


@dataclass(frozen=True)
class Activation:
    """An activation: curve(gate) * (up + offset) for z = [gate, up], or curve(z) if ungated.

    `curve` names the elementwise function, such as "silu". A clamp limits its input from above, and
    `up` from both sides.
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

    def _clamped(self, z: Tensor) -> list[Tensor]:
        gate, *up = z.chunk(self.projections, dim=-1)
        if self.clamp is None:
            return [gate, *up]
        return [gate.clamp(max=self.clamp), *(part.clamp(-self.clamp, self.clamp) for part in up)]

    def curve_of(self, gate: Tensor) -> Tensor:
        return _CURVES[self.curve].value(gate)

    def __call__(self, z: Tensor) -> Tensor:
        gate, *up = self._clamped(z)
        value = self.curve_of(gate)
        return value * (up[0] + self.offset) if self.gated else value

    def backward(self, z: Tensor, gradient: Tensor) -> Tensor:
        """dz, given z and the gradient of the activation's output."""
        curve, parts = _CURVES[self.curve], self._clamped(z)
        if self.gated:
            dgate = curve.backward(gradient * (parts[1] + self.offset), parts[0])
            dz = torch.cat([dgate, gradient * curve.value(parts[0])], dim=-1)
        else:
            dz = curve.backward(gradient, parts[0])
        if self.clamp is None:
            return dz
        return dz.where((torch.cat(parts, dim=-1) == z) | z.isnan(), 0)
