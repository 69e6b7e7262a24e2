"""Moving rows between the ranks of a group."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_support import eager_only, job_store, span
from . import pairwise

T = TypeVar("T")
U = TypeVar("U")


class Handle(Generic[T]):
    """`wait()` blocks until the result is there. Waiting again gives the same result, and a
    handle that is dropped lets its transfer run out."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @eager_only
    def wait(self) -> T:
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result


def then(handle: Handle[T], transform: Callable[[T], U]) -> Handle[U]:
    return Handle(lambda: transform(handle.wait()))


class Transport(Protocol):
    name: str  # of the caller, for error messages
    rank: int
    size: int
    group: "dist.ProcessGroup | None"

    @property
    def header_device(self) -> torch.device:
        """Where the few numbers that the host reads are best exchanged."""

    def all_to_all(
        self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], phase: str
    ) -> Handle[Tensor]:
        """Starts sending consecutive runs of rows, one to each rank. `rows` is given away."""


_layers_built: WeakKeyDictionary[object, Iterator[int]] = WeakKeyDictionary()
_EXPERT_GROUP_KEY = "moe_layer/expert_group"


def publish_expert_group(group: "dist.ProcessGroup | None") -> None:
    """Tells the whole job that it shards experts, and over which ranks. A pipeline stage without
    experts has no other way to know."""
    job_store().set(_EXPERT_GROUP_KEY, " ".join(map(str, dist.get_process_group_ranks(group))))


def published_expert_group() -> list[int]:
    """The global ranks of one of the job's expert groups, or none."""
    if not dist.is_initialized() or not job_store().check([_EXPERT_GROUP_KEY]):
        return []
    return list(map(int, job_store().get(_EXPERT_GROUP_KEY).split()))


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

    _accelerator: torch.device | None = None  # where the caller's tensors were last seen

    def __init__(self, group: "dist.ProcessGroup | None", name: str) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a ProcessGroup that this rank belongs to, or None; got {group!r}"
            )
        self.group = group
        self.name = name
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @staticmethod
    def for_layer(
        group: "dist.ProcessGroup | None", kind: str, name: str | None = None
    ) -> "GroupTransport":
        """For a layer that all ranks of the group build together. Layers are numbered within their
        group, since a rank may also build some of its own."""
        transport = GroupTransport(group, "")
        number = next(_layers_built.setdefault(group or GroupTransport, itertools.count()))
        transport.name = name or f"{kind} {number}"
        return transport

    def __deepcopy__(self, memo: object) -> "GroupTransport":
        """A copy of a module talks to the same ranks."""
        return GroupTransport(self.group, self.name)

    def following(self, *tensors: object) -> "GroupTransport":
        """Notes the first accelerator among the tensors' devices, for `header_device`. The current
        device would do only if the caller has set it."""
        for tensor in tensors if self.size > 1 else ():
            if isinstance(tensor, Tensor) and tensor.device.type not in ("cpu", "meta"):
                self._accelerator = tensor.device
                break
        return self

    @property
    def header_device(self) -> torch.device:
        if self.group is None or self.size == 1 or "cpu" in (libraries := self._libraries()):
            return torch.device("cpu")
        known = self._accelerator, self.group.bound_device_id, torch.device(next(iter(libraries)))
        return next(device for device in known if device is not None and device.type in libraries)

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
            with self._during(phase, "wait"), self._staged(tensor) as staged:
                dist.all_reduce(staged, group=self.group)
        return tensor

    def broadcast_(self, tensor: Tensor, phase: str) -> Tensor:
        """Replaces a contiguous tensor with the first rank's."""
        if self.size > 1:
            with self._during(phase, "wait"), self._staged(tensor) as staged:
                dist.broadcast(staged, group=self.group, group_src=0)
        return tensor

    @contextmanager
    def _staged(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor, or a copy that the group can reach: NCCL takes none that FSDP offloads."""
        if tensor.device.type in self._libraries():
            yield tensor
        else:
            yield (staged := tensor.to(self.header_device))
            tensor.copy_(staged)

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
