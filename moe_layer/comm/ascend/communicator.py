"""The communicator and stream of dispatch_v2 and combine_v2, which nothing else may use.

The vendor allows a model one such communicator, and one batch size on it. So a process opens one,
and the first layer to use it settles the size of a chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...kernels.ascend.runtime import torch_npu
from ..transport import Handle

T = TypeVar("T")


def _library(group: "dist.ProcessGroup", device: torch.device) -> Any:
    return group._get_backend(torch.device(device.type))


def name_of(group: "dist.ProcessGroup", device: torch.device) -> str:
    """How the operators know a group. The first call connects its ranks."""
    return _library(group, device).get_hccl_comm_name(group.rank())


@dataclass
class Communicator:
    world: "dist.ProcessGroup | None"  # that it was made from, and ends with
    ranks: list[int]
    name: str
    stream: Any
    chunk: int  # tokens per rank and call
    buffer_bytes: int
    in_use: bool = False  # by a pass whose combines are not all waited for
    awaits_combine: bool = False

    def launch(self, operator: Callable[[], T]) -> Handle[T]:
        """Queues an operator behind all work so far. Waiting holds up the caller's stream, not
        the host.

        The handle keeps `operator`, and so its inputs, until then. A result's memory returns to
        this stream, whose next operator again waits for whatever has read it.
        """
        npu = torch_npu().npu
        self.stream.wait_stream(npu.current_stream())
        with npu.stream(self.stream):
            result = operator()
        done = self.stream.record_event()

        def finish(held: object = operator) -> T:
            npu.current_stream().wait_event(done)
            return result

        return Handle(finish)


_opened: list[Communicator] = []


def existing() -> Communicator | None:
    return next((each for each in _opened if each.world is dist.group.WORLD), None)


def can_serve(group: "dist.ProcessGroup") -> bool:
    """Not a layer that runs inside another's `shared`: their backward passes would interleave."""
    ranks, communicator = dist.get_process_group_ranks(group), existing()
    if communicator is None:
        return ranks == sorted(ranks)
    return ranks == communicator.ranks and not communicator.in_use


def open_for(
    group: "dist.ProcessGroup", device: torch.device, chunk: int, buffer_bytes: int
) -> Communicator:
    """The ranks of `group` call this together; the rest of the world need not."""
    if communicator := existing():
        return communicator
    ranks = dist.get_process_group_ranks(group)
    timeout = getattr(getattr(_library(group, device), "options", None), "_timeout", None)
    own = dist.new_group(ranks, timeout, dist.get_backend(group), use_local_synchronization=True)
    name, stream = name_of(own, device), torch_npu().npu.Stream(device)
    _opened[:] = [Communicator(dist.group.WORLD, ranks, name, stream, chunk, buffer_bytes)]
    return _opened[0]
