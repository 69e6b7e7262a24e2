"""Refusals, and their wording."""

from collections.abc import Collection

from .signals import Interrupt

_NAMES_SHOWN = 5


class CheckpointError(RuntimeError):
    """A state cannot be saved, or is damaged, incomplete, or not this model's."""


class Replaced(CheckpointError):
    """A save removed the checkpoint that was being read, so it is worth reading again."""


def listed(names: Collection[str]) -> str:
    shown, more = sorted(names)[:_NAMES_SHOWN], len(names) - _NAMES_SHOWN
    return ", ".join(shown) + (f" and {more} more" if more > 0 else "")


def check_names(found: Collection[str], wanted: Collection[str]) -> None:
    missing, spare = set(wanted) - set(found), set(found) - set(wanted)
    faults = [f"it lacks {listed(missing)}"] if missing else []
    faults += [f"the model has no place for {listed(spare)}"] if spare else []
    if faults:
        raise CheckpointError("; ".join(faults))


def check_shape(name: str, found: Collection[int], wanted: Collection[int]) -> None:
    if list(found) != list(wanted):
        raise CheckpointError(f"{name} has shape {list(found)}, but the model needs {list(wanted)}")


def reason(error: BaseException) -> str:
    """One line. torch reports a failed write as something else, with the true cause behind it."""
    if not isinstance(error, Exception):
        stop = error.error if isinstance(error, Interrupt) else error
        return f"interrupted by {stop!r}"
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, CheckpointError | OSError):
        cause = cause.__context__
    return str(cause) if cause is not None else f"{type(error).__name__}: {error}"
