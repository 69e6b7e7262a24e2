"""The three strategies. Each serves forward and backward alike.

A schedule is entered with wave 0 sent, and may leave its last reply uncollected: the caller has
work of its own for both gaps. All ranks run the same schedule on the same number of waves, so they
issue the same collectives in the same order, whatever their token counts.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from torch import Tensor

Strategy = Literal["auto", "alltoall", "mc2", "fused"]


class Legs(Protocol):
    waves: int

    def send(self, wave: int) -> None:
        """Starts a wave's way out, if there is such a wave."""

    def receive(self, wave: int) -> list[Tensor]:
        """Waits for the other ranks' rows of a wave."""

    def reply(self, wave: int, answers: Sequence[Tensor]) -> None:
        """Starts a wave's way back."""

    def collect(self, leave: int = 0) -> None:
        """Waits for all replies but the newest `leave`, and adds them up."""


class Work(Protocol):
    def before(self) -> None:
        """Work that needs no row from another rank."""

    def answer(self, wave: int, columns: list[Tensor]) -> Sequence[Tensor]:
        """One answer for each row of a wave."""

    def after(self) -> None:
        """Work that no other rank waits for."""


def alltoall(legs: Legs, work: Work) -> None:
    legs.reply(0, work.answer(0, legs.receive(0)))
    legs.collect()
    work.after()


def mc2(legs: Legs, work: Work) -> None:
    work.before()
    legs.reply(0, work.answer(0, legs.receive(0)))
    work.after()


def fused(legs: Legs, work: Work) -> None:
    """While a wave is answered, the one before it returns and the one after it arrives."""
    work.before()
    for wave in range(legs.waves):
        columns = legs.receive(wave)
        legs.send(wave + 1)
        legs.reply(wave, work.answer(wave, columns))
        legs.collect(leave=1)
    work.after()


def in_turn(legs: Legs, work: Work) -> None:
    """`mc2` in several waves, for legs on which one wave must return before the next sets out."""
    work.before()
    for wave in range(legs.waves):
        legs.reply(wave, work.answer(wave, legs.receive(wave)))
        legs.send(wave + 1)
        legs.collect(leave=1)
    work.after()


def alone(legs: Legs, work: Work) -> None:
    """What every strategy comes to on one rank."""
    work.before()
    work.after()


SCHEDULES: dict[str, Callable[[Legs, Work], None]] = {
    "alltoall": alltoall,
    "mc2": mc2,
    "fused": fused,
}
