"""Counting how often experts' weights are quantised."""

import weakref
from unittest import mock

import torch

from moe_layer.kernels import Int8Rows, PackedWeights, select


class Packings:
    """While active, `count`s the calls of `pack`, and the products that quantise on the way."""

    def __init__(self, backend="auto"):
        self._kind = type(select(backend, torch.get_default_device(), torch.float32))
        self.count, self._packs, self._depth = 0, [], 0

    @property
    def alive(self):
        return sum(pack() is not None for pack in self._packs)

    def _counted(self, name):
        real = getattr(self._kind, name)

        def call(kernels, first, second, *rest):
            on_the_way = isinstance(first, Int8Rows) and not isinstance(second, PackedWeights)
            self.count += not self._depth and (name == "pack" or on_the_way)
            self._depth += 1
            try:
                result = real(kernels, first, second, *rest)
            finally:
                self._depth -= 1
            if name == "pack":
                self._packs.append(weakref.ref(result.values))
            return result

        return call

    def __enter__(self):
        names = "pack", "matmul", "matmul_sum", "gate_up", "down_backward"
        self._patch = mock.patch.multiple(self._kind, **{n: self._counted(n) for n in names})
        self._patch.start()
        return self

    def __exit__(self, *exception):
        self._patch.stop()
