"""An activation that only its owner's torch code can compute, between any back end's GEMMs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from .activation import Activation
from .int8 import Int8Rows
from .matrices import Weights
from .protocol import Kernels, Rows
from .reference import activate, activation_backward, saved_z
from .routes import Routes


@dataclass(frozen=True, kw_only=True)
class CustomActivation(Activation):
    """`function` maps each row of z to a row that is `z_factor` times narrower, and must have no
    parameters. It is never `gated`, since the kernels need not know how z is laid out."""

    function: Callable[[Tensor], Tensor]
    z_factor: int

    @property
    def projections(self) -> int:
        return self.z_factor

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z.clone())  # which it may overwrite

    def backward(self, z: Tensor, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            return torch.autograd.grad(self(z), z, gradient)[0]


def for_activation(kernels: Kernels, activation: Activation) -> Kernels:
    """The kernels, with plain GEMMs in place of the fused ones if the activation needs that."""
    is_custom = isinstance(activation, CustomActivation)
    return cast(Kernels, _Unfused(kernels)) if is_custom else kernels


class _Unfused:
    """A proxy for kernels. Its routes must have no spare rows."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def beside_transfers(self) -> "_Unfused":
        return _Unfused(self._kernels.beside_transfers())

    def gate_up(
        self,
        x_TH: Rows,
        weights_LZH: Weights,
        bias_LZ: Tensor | None,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_dtype: torch.dtype | None,
        term_RZ: Tensor | None = None,
        z_out: Tensor | None = None,
    ) -> tuple[Rows, Tensor | None]:
        z = self._kernels.matmul(x_TH, weights_LZH, routes.offsets, probs_R.dtype, routes.tokens)
        hidden = activate(z, bias_LZ, term_RZ, routes, probs_R, activation)
        if isinstance(x_TH, Int8Rows):
            return self._kernels.quantize(hidden, x_TH.rotated), saved_z(z, z_dtype, z_out)
        return hidden.to(x_TH.dtype), saved_z(z, z_dtype, z_out)

    def down_backward(
        self,
        dy_TH: Rows,
        weights_LIH: Weights,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_RZ: Tensor,
        term_RI: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide, offsets = probs_R.dtype, routes.offsets
        incoming = self._kernels.matmul(dy_TH, weights_LIH, offsets, wide, routes.tokens)
        dz, hidden, dprobs = activation_backward(incoming, term_RI, z_RZ, probs_R, activation)
        dtype = torch.bfloat16 if isinstance(dy_TH, Int8Rows) else dy_TH.dtype
        return dz.to(dtype), hidden.to(dtype), dprobs
