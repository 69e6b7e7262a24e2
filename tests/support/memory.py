"""Counting the bytes that tensors and the process hold."""

import ctypes
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def heap_bytes():
    """What glibc's malloc has handed out and not got back. The resident size would also count
    free pages, which creep in by megabytes as the heap's holes get used."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


class Allocations(TorchDispatchMode):
    """Follows the tensors made while it is active: their `live` bytes, and the `peak`."""

    def __init__(self):
        super().__init__()
        self._sizes = {}
        self.peak = 0

    @property
    def live(self):
        return sum(self._sizes.copy().values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            return [t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]

        given = storages((args, kwargs))
        result = function(*args, **kwargs or {})
        for storage in storages(result):
            if id(storage) not in self._sizes and all(storage is not other for other in given):
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.peak = max(self.peak, self.live)
        return result
