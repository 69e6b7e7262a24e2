"""Memory for the large operands of one call, kept for the next.

malloc gives large blocks back to the system at once, and fresh pages cost about 1 ms per MiB.
"""

import math
import mmap
import threading
import weakref

import torch
from torch import Tensor

from ...torch_support import is_intercepted

_MIN_BYTES = 4 << 20


class BufferPool:
    """Lends blocks, each of which returns when the last tensor on it is gone. Such a tensor's
    storage cannot be resized, so it must never reach a user.

    No block is kept that would take the pool beyond its limit, the lent ones included.
    """

    def __init__(self) -> None:
        self._max_bytes = 0
        self._blocks: dict[mmap.mmap, weakref.ref[memoryview]] = {}  # each with its last loan
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(map(len, list(self._blocks)))

    def limit(self, max_bytes: int) -> None:
        with self._lock:
            self._max_bytes = max_bytes
            if self.nbytes > max_bytes:
                self._blocks.clear()  # the lent ones are freed with their tensors

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        # Sizes vary from call to call. The pages beyond a tensor's end are never touched.
        size = 1 << (count * dtype.itemsize - 1).bit_length()
        # A dispatch mode that follows memory would not see a loan.
        if size >= _MIN_BYTES and not is_intercepted() and (loan := self._lend(size)) is not None:
            return torch.frombuffer(loan, dtype=dtype, count=count).view(shape)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _lend(self, size: int) -> memoryview | None:
        with self._lock:
            idle = [block for block, loan in self._blocks.items() if loan() is None]
            block = next((each for each in idle if len(each) == size), None)
            if block is None:
                while idle and self.nbytes + size > self._max_bytes:
                    del self._blocks[idle.pop()]
                if self.nbytes + size > self._max_bytes:
                    return None
                block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            self._blocks[block] = weakref.ref(loan := memoryview(block))
            return loan
