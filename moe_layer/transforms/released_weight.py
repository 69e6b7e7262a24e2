"""A parameter that exists only as an int8 pack, and the forms in which it is read and loaded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import repeat

import torch
from torch import Tensor

from ..kernels import Int8Rows, Kernels, PackedWeights, repacking
from ..kernels.reference import ReferenceKernels
from ..sharding.discovery import ExpertsAccessor
from ..torch_support import is_dtensor

_without_floats = ContextVar("without_floats", default=False)


@contextmanager
def without_floats() -> Iterator[None]:
    """Inside, this thread's state dicts hold a `ReleasedWeight` for each released parameter."""
    token = _without_floats.set(True)
    try:
        yield
    finally:
        _without_floats.reset(token)


def has_whole_matrices(parameter: Tensor) -> bool:
    """Whether ranks share it out by expert, if at all. A piece of a matrix is quantised by itself,
    so its int8 values fit no other way of cutting the matrix, and cannot be stored."""
    placements = getattr(parameter, "placements", ())
    return all(place.is_shard(0) or place.is_replicate() for place in placements)


@dataclass(frozen=True, eq=False)
class ReleasedWeight:
    """One projection of a module's experts, on this rank. Nothing here changes the module:
    `load_state_dict` does, when it finds one of these under the parameter's key."""

    accessor: ExpertsAccessor
    parameter: Tensor  # without its memory. It says how the weight is placed among ranks
    pack: PackedWeights

    def state_dict_entry(self) -> "Tensor | ReleasedWeight":
        in_int8 = _without_floats.get() and has_whole_matrices(self.parameter)
        return self if in_int8 else self.floats()

    # Reading

    def on_meta(self) -> Tensor:
        """A tensor with the parameter's shape, dtype and placement."""
        return self._placed(self._empty(torch.device("meta")))

    @torch.inference_mode(False)
    @torch.no_grad()
    def floats(self) -> Tensor:
        """A new tensor like the parameter, with the pack's values."""
        values = self._empty(self.pack.values.device)
        if repacking.is_blank(self.pack):
            return self._placed(values.fill_(torch.nan))
        matrices = repacking.float_matrices(self.pack)
        for place, matrix in zip(self.accessor.upright(values), matrices, strict=True):
            place.copy_(matrix)
        return self._placed(values)

    def rows(self) -> Int8Rows:
        """A copy on the host that is the same from every back end: [L, outputs, inputs]."""
        return self._on_host(repacking.int8_matrices(self.pack), self.pack.rotated)

    # Loading. The results wait on the host, so that a device never holds two packs of a weight.

    @torch.inference_mode(False)
    def with_rows(self, rows: Int8Rows) -> "ReleasedWeight":
        """With other int8 values, which are on the host. It may keep their memory."""
        old = self.pack
        kernels: Kernels = ReferenceKernels()
        if old.values.is_cpu:
            kernels = self.accessor.options.kernels(old.values.device, old.dtype)
        return replace(self, pack=kernels.lay_out(rows, old.dtype, old.gated))

    @torch.inference_mode(False)
    @torch.no_grad()
    def with_floats(self, matrices: Iterable[Tensor]) -> "ReleasedWeight":
        """With each local expert's matrix of the parameter, quantised in turn as `freeze` would."""
        rows = self._on_host(self._quantized(matrices), self.accessor.options.rotate)
        return self.with_rows(rows)

    def _quantized(self, matrices: Iterable[Tensor]) -> Iterator[Int8Rows]:
        """Rounding twice would add to the error, so a matrix from the pack keeps its int8."""
        old, device, rotate = self.pack, self.pack.values.device, self.accessor.options.rotate
        kernels = self.accessor.options.kernels(device, old.dtype)
        held: Iterable[tuple[Tensor, Int8Rows] | None] = repeat(None, len(old))
        if not repacking.is_blank(old) and old.rotated == rotate:
            held = zip(repacking.float_matrices(old), repacking.int8_matrices(old), strict=True)
        for matrix, before in zip(matrices, held, strict=True):
            matrix = (matrix.T if self.accessor.transposed else matrix).to(device, old.dtype)
            if before is not None and torch.equal(before[0], matrix):
                yield before[1]
            else:
                yield kernels.unpack(kernels.pack(matrix[None], rotate, old.gated), 0)

    def _on_host(self, matrices: Iterable[Int8Rows], rotated: bool) -> Int8Rows:
        return repacking.fill_rows(repacking.empty_rows(self.pack.shape, rotated, "cpu"), matrices)

    def _empty(self, device: torch.device) -> Tensor:
        experts, *matrix = self.pack.shape
        if self.accessor.transposed:
            matrix.reverse()
        shape = [experts, *matrix] if self.accessor.stacked else matrix
        return torch.empty(shape, dtype=self.pack.dtype, device=device)

    def _placed(self, values: Tensor) -> Tensor:
        like = self.parameter
        if not is_dtensor(like) or values.device.type not in (like.device_mesh.device_type, "meta"):
            return values
        return type(like).from_local(
            values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
