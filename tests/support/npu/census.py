"""What code would ask of an NPU: its launches, their bytes and cores, and the host's waits.

A launch is an operator that is no view and no bare allocation. Its bytes are those of its tensors,
each read or written once. What an operator does inside, such as a cast, is not seen.
"""

import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves

from . import streams
from .rules import FLOATS, state

_NO_KERNEL = "empty", "new_empty", "detach", "_unsafe_view", "unsafe_split", "lift_fresh", "set_"
_NO_KERNEL += "scalar_tensor", "is_pinned"
_SMALL = *FLOATS, torch.int32, torch.int8, torch.uint8
# On A2 and A3, CANN runs these operators on the AI cores only for these dtypes, and otherwise on
# the AI CPU. The lists are those of each operator's op_api in CANN's ops-math and ops-nn.
_ON_AI_CORES = {
    **dict.fromkeys(["sort", "argsort", "topk"], FLOATS),
    **dict.fromkeys(["searchsorted", "bincount", "__rshift__", "bitwise_right_shift"], ()),
    **dict.fromkeys(["scatter", "scatter_add", "floor_divide", "div_floor", "pow"], _SMALL),
    **dict.fromkeys(["index_add", "cumsum"], (*FLOATS, torch.int32)),
    "constant_pad_nd": (*FLOATS, torch.int32, torch.int8),
    "masked_fill": (*FLOATS, torch.int32, torch.int8, torch.bool),
}
# These need a value on the host: to return it, to size their result, or for lack of a kernel.
_WAITING = "_local_scalar_dense", "equal", "nonzero", "bincount", "masked_select", "_assert_async"
_WAITING += "repeat_interleave", "_unique2"


class Launch(NamedTuple):
    name: str
    bytes: int
    size: int  # the elements of its largest tensor
    core: str  # "AI core", "AI CPU" or "host"


def _is_on_host(tensor):
    return "on_host" in vars(tensor.untyped_storage())


def _put_on_host(tensor):
    vars(tensor.untyped_storage())["on_host"] = True
    return tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    """An expanded axis counts once."""
    sizes = (
        size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return torch.Size(sizes).numel() * tensor.itemsize


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.waits = [], []

    @property
    def launches(self):
        return [each for each in self.operators if each.core != "host"]

    def off_the_ai_cores(self, size):
        """The operators on the AI CPU or the host that have a tensor of so many elements."""
        return [
            each.name for each in self.operators if each.core != "AI core" and each.size >= size
        ]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name, read, written = (
            function.overloadpacket.__name__,
            _tensors((args, kwargs)),
            _tensors(result),
        )
        on_host = bool(read) and all(map(_is_on_host, read))
        for tensor in written if on_host else ():
            _put_on_host(tensor)
        if function.is_view or name.startswith(_NO_KERNEL) or function.namespace == "profiler":
            return result
        if name in _WAITING and not on_host:
            self.waits.append(name)
        kind = "div_floor" if (kwargs or {}).get("rounding_mode") else name
        kind = kind if kind in _ON_AI_CORES else kind.removesuffix("_")
        typed = (written if kind == "cumsum" else read)[:1]
        is_slow = kind in _ON_AI_CORES and typed[0].dtype not in _ON_AI_CORES[kind]
        is_slow |= kind == "sort" and read[0].shape[-1] == 1
        if name.startswith("new_") or name.endswith("_like") or name in ("copy_", "zero_", "fill_"):
            read = read[1:]
        if size := max((tensor.numel() for tensor in read + written), default=0):
            core = "host" if on_host else "AI CPU" if is_slow else "AI core"
            self.operators.append(Launch(name, sum(map(_bytes, read + written)), size, core))
        return result


@contextmanager
def taking_census():
    """While the device lags behind the host. Tensors are on the host if `cpu`, `frombuffer` or
    `pin_memory` gave them, or if they come from such alone. A transfer counts as one launch."""
    census, tolist, frombuffer = Census(), torch.Tensor.tolist, torch.frombuffer
    pairwise = sys.modules["moe_layer.comm.pairwise"]
    start = pairwise.start

    def to_host(tensor):
        if _is_on_host(tensor) or census not in _get_current_dispatch_mode_stack():
            return tensor  # or the emulation of an operator is reading it
        census.waits.append("cpu")
        with _disable_current_modes():
            return _put_on_host(tensor.clone())

    def on_host_if_pinnable(*size, empty=torch.empty, **options):
        return (_put_on_host if "pin_memory" in options else lambda t: t)(empty(*size, **options))

    def transfer(received, rows, *rest):
        if not _is_on_host(rows):
            census.operators.append(Launch("all_to_all", 2 * rows.nbytes, rows.numel(), "AI core"))
        with _disable_current_modes():
            wait = start(received, rows, *rest)
        return _disable_current_modes()(wait)

    with ExitStack() as stack:
        for owner, name, replacement in [
            (torch.Tensor, "cpu", to_host),
            (torch.Tensor, "tolist", lambda tensor: tolist(to_host(tensor))),
            (torch, "frombuffer", lambda *a, **k: _put_on_host(frombuffer(*a, **k))),
            (streams.Event, "synchronize", lambda _: census.waits.append("event")),
            (torch, "empty", on_host_if_pinnable),
            (streams.Stream, "wait_event", _disable_current_modes()(streams.Stream.wait_event)),
            (pairwise, "start", transfer),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(mock.patch.dict(state, lagging=True))
        yield stack.enter_context(census)
