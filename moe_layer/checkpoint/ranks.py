"""The ranks that save or load together, and how one rank's failure reaches them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from ..comm.transport import GroupTransport
from . import signals
from .errors import CheckpointError, Replaced, reason

_T = TypeVar("_T")
_users: dict[object, "Ranks"] = {}  # of each process group


class Ranks:
    """The process group of one save or load, with collectives on Python objects. `action` begins
    the error messages."""

    def __init__(self, group: "dist.ProcessGroup | None", action: str) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        transport = GroupTransport(group, action)
        self.group, self.rank, self.size = group, transport.rank, transport.size
        self.leads, self._action = self.rank == 0, action

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keeps signal handlers and other calls from coming between this call's collectives."""
        with signals.held():
            if self.size > 1 and _users.setdefault(self.group, self) is not self:
                raise CheckpointError(
                    f"{self._action}: another save or load is using this process group. Let a "
                    "signal handler only set a flag, and give each thread a group of its own"
                )
            try:
                yield
            except BaseException:
                signals.deliver()  # a handler must not start a save that others will not join
                raise
            finally:
                _users.pop(self.group, None)

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def collect(self, value: _T) -> list[_T]:
        """All ranks' values on the first rank, and none on the others."""
        values = [value] * self.size if self.leads else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def scatter(self, values: list[_T]) -> _T:
        """This rank's entry in the first rank's list."""
        box: list[Any] = values[:1] or [None]
        if self.size > 1:
            dist.scatter_object_list(box, values or None, group=self.group, group_src=0)
        return box[0]

    def first(self, value: _T) -> _T:
        """The first rank's value."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    @contextmanager
    def together(self, *, last: bool = False) -> Iterator[None]:
        """An error in the block, on any rank, is raised on all ranks at its end. An interrupt stays
        itself on its own rank. Signals that arrive in a call's `last` block wait for its end."""
        error = None
        try:
            yield
            if not last:
                signals.deliver()
        except BaseException as caught:
            error = caught
        faults = self.gather(
            None if error is None else (isinstance(error, Replaced), reason(error))
        )
        if error is not None and not isinstance(error, Exception):
            raise error
        # Ranks may try again only if none of them has a lasting fault.
        if found := [(fault[0], rank, fault[1]) for rank, fault in enumerate(faults) if fault]:
            replaced, rank, text = min(found)
            where = "" if len(set(faults)) == 1 else f" (on rank {rank})"
            kind = Replaced if replaced else CheckpointError
            raise kind(f"{self._action}: {text}{where}") from error
