"""How the experts are to be run: the options that every entry point takes, and the precisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import checks
from ..comm.schedules import Strategy
from ..kernels import Activation, ActivationName, Backend, Kernels, Precision, select
from ..kernels.int8 import MAX_DEPTH

DEFAULT_WORKSPACE_BYTES = 4 << 30


class Int8Use(NamedTuple):
    """Which products a precision runs in int8. All others run in floating point.

    A dispatch carries its rows in the form that the next product takes: tokens as `forward` says,
    and dy as `dgrad` says. Both combines are always in the tokens' dtype.
    """

    forward: bool
    dgrad: bool
    wgrad: bool


PRECISIONS: dict[Precision, Int8Use] = {
    "float": Int8Use(forward=False, dgrad=False, wgrad=False),
    "int8": Int8Use(forward=True, dgrad=False, wgrad=False),
    "int8_full": Int8Use(forward=True, dgrad=True, wgrad=True),
}


@dataclass
class Unrounded:
    would_have_rounded: bool = False


_unrounded: list[Unrounded] = []  # the open scopes; backward may run on another thread


@contextmanager
def unrounded() -> Iterator[Unrounded]:
    """Inside, float64 is never rounded to int8, whatever the options say. Finite differences need
    that, and a model may choose its precision where no one can change it."""
    _unrounded.append(scope := Unrounded())
    try:
        yield scope
    finally:
        _unrounded.pop()


def is_unrounded(dtype: torch.dtype) -> bool:
    """To be asked where a tensor is about to be rounded. If so, it must stay as it is."""
    if dtype != torch.float64 or not _unrounded:
        return False
    _unrounded[-1].would_have_rounded = True
    return True


class Options(NamedTuple):
    """The keywords that `moe`, `MoEConfig`, `use_moe_layer` and `register_experts` share."""

    precision: Precision
    strategy: Strategy
    backend: Backend
    rotate: bool
    recompute: bool
    workspace_bytes: int
    batch_invariant: bool
    borrow_experts: int = 0
    ranks_per_node: int | None = None
    link_gbps: float | None = None

    def checked(self) -> "Options":
        checks.matmul_options(self.precision, self.backend, self.rotate)
        checks.choice("strategy", self.strategy, Strategy)
        checks.flag("recompute", self.recompute)
        checks.integer("workspace_bytes", self.workspace_bytes)
        checks.batch_invariant(self.batch_invariant, self.precision)
        checks.integer("borrow_experts", self.borrow_experts, lowest=0)
        if self.ranks_per_node is not None:
            checks.integer("ranks_per_node", self.ranks_per_node)
        if self.link_gbps is not None:
            checks.number("link_gbps", self.link_gbps)
        return self

    def node_size(self, ranks: int) -> int:
        """How many of a group's ranks share a node. The whole group may lie within one."""
        size = self.ranks_per_node or ranks
        if ranks % size and size % ranks:
            raise ValueError(
                f"ranks_per_node must divide the group's {ranks} ranks, or be a multiple of them; "
                f"got {size}"
            )
        return min(size, ranks)

    @property
    def int8(self) -> Int8Use:
        return PRECISIONS[self.precision]

    def in_float(self) -> "Options":
        return self._replace(precision="float", batch_invariant=False)

    def kernels(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        kernels = select(self.backend, device, dtype)
        return kernels.invariant_form() if self.batch_invariant else kernels


def checked_activation(name: ActivationName, clamp: float | None) -> Activation:
    checks.choice("activation", name, ActivationName)
    if clamp is not None:
        checks.number("clamp", clamp)
    return Activation.named(name, clamp)


def check_int8_depths(precision: Precision, forward: dict[str, int], dgrad: dict[str, int]) -> None:
    """Refuses an axis too long for an int32 sum. The dicts name the axes that each sums over."""
    int8 = PRECISIONS[precision]
    for name, depth in ((forward if int8.forward else {}) | (dgrad if int8.dgrad else {})).items():
        if depth > MAX_DEPTH:
            raise ValueError(
                f"{name} must be at most {MAX_DEPTH} to be summed in int8, got {depth}"
            )
