"""Moving rows between the ranks of a group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from . import pairwise
from .handle import Handle
from .tracing import span


class Transport(Protocol):
    name: str  # of the caller, for error messages
    rank: int
    size: int

    @property
    def header_device(self) -> torch.device:
        """Where the few numbers that the host reads are best exchanged."""

    def all_to_all(
        self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], phase: str
    ) -> Handle[Tensor]:
        """Starts sending consecutive runs of rows, one to each rank. `rows` is given away."""


def _start_collective(
    received: Tensor,
    rows: Tensor,
    receive_counts: Sequence[int],
    send_counts: Sequence[int],
    group: "dist.ProcessGroup",
) -> Callable[[], object]:
    """On an accelerator the transfer runs on the library's own stream, after what the current one
    has queued. Waiting makes the current stream wait, and not the host."""
    counts = list(receive_counts), list(send_counts)
    work = dist.all_to_all_single(received, rows, *counts, group, async_op=True)
    # The allocator knows only the stream that made a buffer. Freed before the wait, it could be
    # handed to a kernel that runs beside the transfer.
    in_flight = [received, rows]

    def wait() -> None:
        work.wait()
        in_flight.clear()

    return wait


class GroupTransport:
    """torch.distributed over a process group, or this process alone if there is none."""

    def __init__(self, group: "dist.ProcessGroup | None", name: str) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a ProcessGroup that this rank belongs to, or None; got {group!r}"
            )
        self.group = group
        self.name = name
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def __deepcopy__(self, memo: object) -> "GroupTransport":
        """A copy of a module talks to the same ranks."""
        return GroupTransport(self.group, self.name)

    @property
    def header_device(self) -> torch.device:
        if self.size == 1:
            return torch.device("cpu")
        libraries = self._libraries()
        return torch.device("cpu" if "cpu" in libraries else next(iter(libraries)))

    def _libraries(self) -> dict[str, str]:
        """The group's collective library for each type of device."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
        return {device_type: library for device_type, _, library in pairs}

    def all_to_all(
        self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], phase: str
    ) -> Handle[Tensor]:
        if self.group is None or self.size == 1:
            return Handle(lambda: rows)
        received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        over_gloo = rows.is_cpu and self._libraries().get("cpu") == "gloo"
        start = pairwise.start if over_gloo else _start_collective
        with self._during(phase, "start"):
            wait = start(received, rows, receive_counts, send_counts, self.group)

        def finish() -> Tensor:
            with self._during(phase, "wait"):
                wait()
            return received

        return Handle(finish)

    def sum_(self, tensor: Tensor, phase: str) -> Tensor:
        """Replaces a contiguous tensor with its sum over the ranks."""
        if self.size > 1:
            with self._during(phase, "wait"):
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast_(self, tensor: Tensor, phase: str) -> Tensor:
        """Replaces a contiguous tensor with the first rank's."""
        if self.size > 1:
            with self._during(phase, "wait"):
                dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    @contextmanager
    def _during(self, phase: str, action: str) -> Iterator[None]:
        try:
            with span(f"{phase}: {action}"):
                yield
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.name}: {phase} failed on rank {self.rank} of {self.size}; "
                f"another rank may have died or stalled: {error}"
            ) from error
