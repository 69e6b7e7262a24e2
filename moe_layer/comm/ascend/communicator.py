"""The communicator and stream of dispatch_v2 and combine_v2, which nothing else may use.

The vendor allows a model one such communicator, and one batch size and algorithm on it. So a
process opens one, and the first call to use it settles those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...kernels.ascend.runtime import chip, torch_npu
from ..transport import Handle
from .limits import MB, Window

T = TypeVar("T")


def _library(group: "dist.ProcessGroup", device: torch.device) -> Any:
    return group._get_backend(torch.device(device.type))


def name_of(group: "dist.ProcessGroup", device: torch.device) -> str:
    """How the operators know a group. The first call connects its ranks."""
    return _library(group, device).get_hccl_comm_name(dist.get_rank())


@dataclass
class Communicator:
    world: "dist.ProcessGroup | None"  # that it was made in, and ends with
    ranks: list[int]
    library: Any  # which owns the connection
    name: str
    stream: Any
    window: Window
    in_use: bool = False  # by a pass whose combines are not all waited for
    awaits_combine: bool = False
    # Ends the round trip that the public `dispatch_v2` began, if it was the last to use this.
    make_way: Callable[[], None] | None = None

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


def open_for(group: "dist.ProcessGroup", device: torch.device, window: Window) -> Communicator:
    """The ranks of `group` call this together; the rest of the world need not.

    It is not made by `new_group`, which names a group by how many others its process has made.
    Ranks that differ in that would wait for each other under different names, now or later.
    """
    if communicator := existing():
        return communicator
    ranks, hccl = dist.get_process_group_ranks(group), torch_npu()._C._distributed_c10d
    options = hccl.ProcessGroupHCCL.Options()
    options.global_ranks_in_group, options.group_id = ranks, f"{group.group_name}_moe_layer"
    options._timeout = _library(group, device).options._timeout
    if chip() == "A3":
        options.hccl_config = {"hccl_buffer_size": window.bytes // MB}
    store = dist.PrefixStore("moe_layer/dispatch", group.get_group_store())
    library = hccl.ProcessGroupHCCL(store, group.rank(), len(ranks), options)
    name, stream = library.get_hccl_comm_name(dist.get_rank()), torch_npu().npu.Stream(device)
    _opened[:] = [Communicator(dist.group.WORLD, ranks, library, name, stream, window)]
    return _opened[0]
