"""How experts are to be run, as one value that modules and integrations share."""

from typing import NamedTuple

import torch

from .. import checks
from ..comm.schedules import Strategy
from ..kernels import Activation, ActivationName, Backend, Kernels, Precision, select

DEFAULT_WORKSPACE_BYTES = 4 << 30


class Options(NamedTuple):
    """Those of `moe`. Whoever takes them from a user calls `check`."""

    precision: Precision
    strategy: Strategy
    backend: Backend
    activation: Activation
    rotate: bool = True
    recompute: bool = False
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    batch_invariant: bool = False

    def check(self) -> None:
        checks.matmul_options(self.precision, self.backend, self.rotate)
        checks.choice("strategy", self.strategy, Strategy)
        checks.flag("recompute", self.recompute)
        checks.integer("workspace_bytes", self.workspace_bytes)
        checks.batch_invariant(self.batch_invariant, self.precision)

    def kernels(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        kernels = select(self.backend, device, dtype)
        return kernels.invariant_form() if self.batch_invariant else kernels


def checked_activation(name: ActivationName, clamp: float | None) -> Activation:
    checks.choice("activation", name, ActivationName)
    if clamp is not None:
        checks.number("clamp", clamp)
    return Activation.named(name, clamp)
