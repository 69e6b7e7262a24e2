"""Telling that a run has diverged, before it replaces a good model."""

import math

from .command_line import stop_if_any_failed

# A loss this many times the one that a run began with is more than the noise between batches.
TOLERATED_RISE = 1.1


def stop_unless_finite(when: str, remedy: str, **figures: float) -> None:
    """All ranks call this together."""
    faults = (
        f"the run diverged {when}: its {name.replace('_', ' ')} is {value}; {remedy}"
        for name, value in figures.items()
        if not math.isfinite(value)
    )
    stop_if_any_failed(next(faults, None))


def has_risen(first_loss: float, loss: float) -> bool:
    return loss > TOLERATED_RISE * first_loss
