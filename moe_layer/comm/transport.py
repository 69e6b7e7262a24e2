"""Moving rows between the ranks of a group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_support import eager_only, job_store, span
from . import pairwise

T = TypeVar("T")
U = TypeVar("U")


class TransferError(RuntimeError):
    """The collective library gave up, as when another rank has died."""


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


@dataclass
class GroupState:
    """What all the layers of one process group share."""

    headers_sent: int = 0
    layers_built: int = 0
    copies_run: int = 0
    warned_of_copies: bool = False  # of ranks that hold the same experts
    broken: str = ""  # why the group's transfers can no longer be trusted to match


_states: WeakKeyDictionary[object, GroupState] = WeakKeyDictionary()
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


@cache
def _parse_libraries(config: str) -> dict[str, str]:
    pairs = (pair.partition(":") for pair in config.split(","))
    return {device_type: library for device_type, _, library in pairs}


def _start_collective(
    received: Tensor,
    rows: Tensor,
    receive_counts: Sequence[int],
    send_counts: Sequence[int],
    group: "dist.ProcessGroup",
    call: int,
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


class _Joint:
    """All-to-alls between different pairs of ranks, made as one collective. An accelerator's
    library would run two collectives one after the other, and so use one kind of link at a time."""

    def __init__(self) -> None:
        self._received: list[Sequence[Tensor]] = []  # of each all-to-all, a piece for each rank
        self._sent: list[Sequence[Tensor]] = []
        self._work: Any = None

    def add(
        self,
        received: Tensor,
        rows: Tensor,
        receive_counts: Sequence[int],
        send_counts: Sequence[int],
        group: "dist.ProcessGroup",
        call: int,
    ) -> Callable[[], object]:
        self._received.append(received.split(list(receive_counts)))
        self._sent.append(rows.split(list(send_counts)))
        return self._wait

    def start(self, group: "dist.ProcessGroup") -> None:
        if not self._sent:
            return
        rank = group.rank()
        for received, sent in zip(self._received, self._sent, strict=True):
            received[rank].copy_(sent[rank])

        def for_each_peer(all_to_alls: list[Sequence[Tensor]]) -> list[Tensor]:
            pieces = [max(each, key=len).flatten() for each in zip(*all_to_alls, strict=True)]
            pieces[rank] = pieces[rank][:0]
            return pieces

        outputs, inputs = for_each_peer(self._received), for_each_peer(self._sent)
        self._work = dist.all_to_all(outputs, inputs, group, async_op=True)

    def _wait(self) -> None:
        self._work.wait()
        self._received, self._sent = [], []  # held until now, as in `_start_collective`


class GroupTransport:
    """torch.distributed over a process group, or this process alone if there is none. `name` is
    the caller's, and begins the messages of errors."""

    _accelerator: torch.device | None = None  # where the caller's tensors were last seen
    _layer: str | None = None
    _is_new_copy = False
    _joint: _Joint | None = None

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
        transport._layer = f"{kind} {transport.state.layers_built}"
        transport.name = name or transport._layer
        transport.state.layers_built += 1
        return transport

    def __deepcopy__(self, memo: object) -> "GroupTransport":
        """A copy of a module talks to the same ranks."""
        twin = GroupTransport(self.group, self.name)
        twin._layer, twin._is_new_copy = self._layer, True
        return twin

    @property
    def state(self) -> GroupState:
        key = GroupTransport if self.group is None else self.group
        return _states.get(key) or _states.setdefault(key, GroupState())

    @property
    def identity(self) -> str:
        """By which headers tell one caller from another: a layer's number, or else the name.

        A copy is numbered when it first runs, since one rank may make copies of its own. A name
        that mentions a rank is taken to differ between ranks.
        """
        if self._is_new_copy and self._layer is not None:
            self._layer, self._is_new_copy = f"{self._layer}, copy {self.state.copies_run}", False
            self.state.copies_run += 1
        return self._layer or ("a call" if "rank" in self.name.lower() else self.name)

    def break_off(self, reason: str) -> None:
        """Notes that transfers may be left unmatched. Over gloo their tags keep them from any later
        call. An accelerator's library matches by order alone, so the group must then stop."""
        if self._accelerator is not None:
            self.state.broken = self.state.broken or reason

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
        """Where the few numbers that the host reads are best exchanged."""
        if self.group is None or self.size == 1 or "cpu" in (libraries := self._libraries()):
            return torch.device("cpu")
        known = self._accelerator, self.group.bound_device_id, torch.device(next(iter(libraries)))
        return next(device for device in known if device is not None and device.type in libraries)

    @property
    def has_headers_on_host(self) -> bool:
        return self.header_device.type == "cpu"

    def _libraries(self) -> dict[str, str]:
        """The group's collective library for each type of device."""
        return _parse_libraries(dist.get_backend_config(self.group))

    def all_to_all(
        self,
        rows: Tensor,
        send_counts: Sequence[int],
        receive_counts: Sequence[int],
        phase: str,
        call: int = 0,
    ) -> Handle[Tensor]:
        """Starts sending consecutive runs of rows, one to each rank. `rows` is given away. `call`
        is the number of the call that they belong to, or 0 for a header."""
        if self.group is None or self.size == 1:
            return Handle(lambda: rows)
        received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        over_gloo = rows.is_cpu and self._libraries().get("cpu") == "gloo"
        collective = _start_collective if self._joint is None else self._joint.add
        start = pairwise.start if over_gloo else collective
        with self._during(phase, "start"):
            wait = start(received, rows, receive_counts, send_counts, self.group, call)

        def finish() -> Tensor:
            with self._during(phase, "wait"):
                wait()
            return received

        return Handle(finish)

    @contextmanager
    def together(self) -> Iterator[None]:
        """The all-to-alls of the block run side by side, and none may be waited for inside it. They
        must have one dtype, and no two may have rows for the same other rank."""
        self._joint = joint = _Joint()
        try:
            yield
        finally:
            del self._joint
        if self.group is not None:
            with self._during("both hops", "start"):
                joint.start(self.group)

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
            raise TransferError(
                f"{self.name}: {phase} failed on rank {self.rank} of {self.size}; "
                f"another rank may have died or stalled: {error}"
            ) from error
