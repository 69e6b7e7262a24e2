"""Refusals, and making all ranks reach them together."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from ..comm.transport import GroupTransport

_T = TypeVar("_T")
_NAMES_SHOWN = 5


class CheckpointError(RuntimeError):
    """A state cannot be saved, or is damaged, incomplete, or not this model's."""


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
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, CheckpointError | OSError):
        cause = cause.__context__
    return str(cause) if cause is not None else f"{type(error).__name__}: {error}"


class Ranks:
    """The ranks that save or load together. `action` begins their error messages."""

    def __init__(self, group: "dist.ProcessGroup | None", action: str) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        transport = GroupTransport(group, action)
        self.group, self.rank, self.size = group, transport.rank, transport.size
        self.leads, self._action = self.rank == 0, action

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def first(self, value: _T) -> _T:
        """The first rank's value."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in the block, on any rank, is raised on all ranks at its end."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        reasons = self.gather(None if error is None else reason(error))
        for rank, text in enumerate(reasons):
            if text is not None:
                where = "" if len(set(reasons)) == 1 else f" (on rank {rank})"
                raise CheckpointError(f"{self._action}: {text}{where}") from error
