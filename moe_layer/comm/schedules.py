"""The schedules: in what order a rank sends, computes and waits. Each serves both directions.

A schedule is entered with wave 0's dispatch started, and may leave its last combine in flight: the
caller has work of its own for both gaps. All ranks run the same schedule on the same number of
waves, so they issue the same collectives in the same order, whatever their token counts.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

Strategy = Literal["auto", "alltoall", "mc2", "fused"]


class Transfers(Protocol):
    """The part of an `Exchange` that a schedule drives. The cost model simulates it."""

    waves: int

    def start_dispatch(self, wave: int) -> None: ...

    def wait_dispatch(self, wave: int) -> Any: ...

    def start_combine(self, wave: int, results: Sequence[Any]) -> None: ...

    def wait_combine(self, leave: int = 0) -> None: ...


class ExpertWork(Protocol):
    def overlap_dispatch(self) -> None:
        """Work that needs no row from another rank."""

    def compute(self, wave: int, arrival: Any) -> Sequence[Any]:
        """The experts' results for the rows of a wave."""

    def overlap_combine(self) -> None:
        """Work that no other rank waits for."""


def alltoall(exchange: Transfers, work: ExpertWork) -> None:
    """One wave, and nothing runs while it travels."""
    exchange.start_combine(0, work.compute(0, exchange.wait_dispatch(0)))
    exchange.wait_combine()
    work.overlap_combine()


def mc2(exchange: Transfers, work: ExpertWork) -> None:
    """One wave. Local work covers its dispatch and its combine."""
    work.overlap_dispatch()
    exchange.start_combine(0, work.compute(0, exchange.wait_dispatch(0)))
    work.overlap_combine()


def fused(exchange: Transfers, work: ExpertWork) -> None:
    """While a wave is computed, the one before it returns and the one after it arrives."""
    work.overlap_dispatch()
    for wave in range(exchange.waves):
        arrival = exchange.wait_dispatch(wave)
        exchange.start_dispatch(wave + 1)
        exchange.start_combine(wave, work.compute(wave, arrival))
        exchange.wait_combine(leave=1)
    work.overlap_combine()


def in_turn(exchange: Transfers, work: ExpertWork) -> None:
    """`mc2` in several waves, for an exchange that must combine each before the next."""
    work.overlap_dispatch()
    for wave in range(exchange.waves):
        exchange.start_combine(wave, work.compute(wave, exchange.wait_dispatch(wave)))
        exchange.start_dispatch(wave + 1)
        exchange.wait_combine(leave=1)
    work.overlap_combine()


SCHEDULES: dict[str, Callable[[Transfers, ExpertWork], None]] = {
    "alltoall": alltoall,
    "mc2": mc2,
    "fused": fused,
    "in_turn": in_turn,
}
