"""The Exchange protocol: how rows reach their experts' ranks, and how the results come back.

An `ExchangePlan` serves both directions of a call, since the gradient of a combine is a dispatch on
the same plan, and the reverse. It opens one `Exchange` for each direction, which a schedule drives.
Ours are in `all_to_all` and `two_level`. A back end may bring its own, in a package of its name.
"""

import importlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels import Kernels, Routes, Rows, TokenSums, Weights
from .counts import Counts
from .header import Settings
from .transport import GroupTransport

_BACK_ENDS_WITH_EXCHANGES = ("ascend",)


class Outgoing(NamedTuple):
    """What a rank dispatches, with a row for each of its tokens. Backward sends only `rows`."""

    rows: Rows
    expert_ids: Tensor | None = None
    probs: Tensor | None = None


class Arrival(NamedTuple):
    """One wave of rows, at their experts' rank. Backward brings only `rows`."""

    rows: Rows
    probs: Tensor | None = None  # a table with a line for each row
    routes: Routes | None = None  # the slots of that table that are for this rank's experts


# Rows that a combine sends, or adds to. `TokenSums` are rounded only once they are complete.
Total = TokenSums | Tensor


class Sums(NamedTuple):
    """What a combine adds to, with a line for each token. What is None does not travel."""

    rows: Total | None = None  # y or dx
    probs: Tensor | None = None  # dprobs


class Exchange(Protocol):
    """One direction of a call. All ranks make the same calls in the same order."""

    waves: int

    def start_dispatch(self, wave: int) -> None:
        """Starts sending a wave's rows to their experts, if there is such a wave."""

    def wait_dispatch(self, wave: int) -> Arrival: ...

    def start_combine(self, wave: int, results: Sequence[Total]) -> None:
        """Starts sending back one result for each of the `Sums` that is not None."""

    def wait_combine(self, leave: int = 0) -> None:
        """Waits for all combines but the newest `leave`, and adds them to the sums."""

    def result_shapes(self, wave: int) -> list[tuple[int, int]]:
        """Of what `start_combine` takes."""

    def kernels(self, usual: Kernels, first_weights: Weights) -> Kernels:
        """Those for the rows that arrive, which will meet `first_weights` [L, N, H] first."""


class ExchangePlan(Protocol):
    @property
    def schedule(self) -> str:
        """Its name in `schedules.SCHEDULES`."""

    @property
    def carries_own_routes(self) -> bool:
        """Whether the waves also hold the routes whose expert is on their token's rank."""

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> Exchange:
        """`direction` is "forward" or "backward". Without `outgoing`, it can only combine."""


class Shape(NamedTuple):
    """What all ranks of a call have in common."""

    ranks: int
    local_experts: int
    top_k: int
    hidden_size: int
    z_size: int
    dtype: torch.dtype
    int8: bool


class VendorOffer(Protocol):
    """A device's own exchange, taken if the count exchange shows that all ranks can use it."""

    @property
    def settings(self) -> Settings:
        """On which all ranks must agree."""

    def offer(self) -> bool:
        """Whether this rank's own inputs allow it."""

    def plan(self, counts: Counts, fits_workspace: bool) -> ExchangePlan | None:
        """None leaves the call to our all-to-all."""

    def prefers_overlap(self, counts: Counts) -> bool:
        """Whether "auto" should then avoid the blocking schedule."""


def vendor_offer(
    transport: GroupTransport,
    kernels: Kernels,
    strategy: str,
    shape: Shape,
    expert_ids: Tensor,
    has_plain_weights: bool,
) -> VendorOffer | None:
    """The weights are plain without a pack, an adapter or an output bias."""
    if kernels.name not in _BACK_ENDS_WITH_EXCHANGES:
        return None
    package = importlib.import_module(f"{__package__}.{kernels.name}")
    return package.offer_for(transport, strategy, shape, expert_ids, has_plain_weights)
