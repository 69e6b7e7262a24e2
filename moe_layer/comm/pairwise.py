"""An all-to-all for gloo that uses both directions of a link at once.

Gloo sends only to a rank that has said that it is ready. In gloo's own all-to-all, the later of
two ranks says so behind its rows, so the two directions take turns and a slow link needs twice
the time. Here every receive is posted before any send.
"""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch.distributed as dist
from torch import Tensor

# Apart from the tags of the caller's own messages. Messages under one tag keep their order.
_HEADER_TAG, _CALL_TAGS = 0x4D6F45, 1 << 20
# Gloo abandons a message that nobody holds, so a thread holds each exchange to its end.
_waiters = ThreadPoolExecutor(max_workers=64, thread_name_prefix="moe_layer")


def start(
    received: Tensor,
    rows: Tensor,
    receive_counts: Sequence[int],
    send_counts: Sequence[int],
    group: "dist.ProcessGroup",
    call: int,
) -> Callable[[], object]:
    """Returns the function that waits. Rows meet only those of the same `call`."""
    tag = _HEADER_TAG + (1 + call % _CALL_TAGS if call else 0)
    rank, size = group.rank(), group.size()
    incoming = received.split(list(receive_counts))
    outgoing = rows.detach().contiguous().split(list(send_counts))
    peers = [(rank + step) % size for step in range(1, size)]
    messages = [group.recv([incoming[p]], p, tag) for p in peers if incoming[p].numel()]
    messages += [group.send([outgoing[p]], p, tag) for p in peers if outgoing[p].numel()]
    incoming[rank].copy_(outgoing[rank])
    if call:
        return _waiters.submit(_wait_for_all, messages).result
    # A header takes less time than waking a thread, so one steps in only if it is never waited for.
    wait = partial(_wait_for_all, messages)
    weakref.finalize(wait, _hand_over, messages).atexit = False
    return wait


def _hand_over(messages: list["dist.Work"]) -> None:
    if messages:
        _waiters.submit(_wait_for_all, messages)


def _wait_for_all(messages: list["dist.Work"]) -> None:
    while messages:
        messages.pop().wait()
