"""The packs that `reuse_packed_weights` keeps.

They are found by the address of the weights that a kernel is about to read. That works alike in
forward, in backward and inside a compiled graph's operators, and leaves no reference to a pack in
a module or a graph. Weights that a parametrization computed have another address, and find none.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Kernels, PackedWeights, Stack, WeightList, Weights
from ..torch_support import span


def version_of(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def storage_of(parameter: Tensor) -> Tensor:
    """The tensor that holds the values. A DTensor's `to_local` would give only a view of it."""
    return getattr(parameter, "_local_tensor", parameter)


class WeightSnapshot(NamedTuple):
    source: Tensor  # held, so that its address cannot go to another tensor
    version: int
    # Writes through `.data` change no version. Where it is cheap to look, a few values show them.
    watched: Tensor | None
    seen: Tensor | None

    @staticmethod
    def of(weight: Tensor) -> "WeightSnapshot":
        version, source = version_of(weight), weight.detach()
        watched = source[..., -1, :8] if source.is_cpu and source.numel() else None
        return WeightSnapshot(
            source, version, watched, None if watched is None else watched.clone()
        )

    def fits(self, weight: Tensor) -> bool:
        return (
            weight.data_ptr() == self.source.data_ptr()
            and (weight.is_inference() or weight._version == self.version)
            and (self.watched is None or self.seen is None or self.watched.equal(self.seen))
        )


Parameters = Callable[[], Sequence[Tensor]]


class Projection:
    """One projection of a module's experts. `current` gives the parameters that it has now. Under
    FSDP those are gathered anew for each pass, and only their `shards` show a change."""

    def __init__(self, current: Parameters, shards: Parameters | None = None) -> None:
        self._current, self._shards = current, shards
        self._packs: dict[Hashable, PackedWeights] = {}
        self._stamps: list[tuple[WeightSnapshot, int]] = []
        self._given_up = False
        self.scopes = 0

    def addresses(self) -> list[int]:
        return [storage_of(parameter).data_ptr() for parameter in self._current()]

    def forget(self) -> None:
        # What FSDP has gathered may be older than the shards, and nothing tells when it is renewed.
        self._given_up |= self._shards is not None and bool(self._stamps)
        self._packs, self._stamps = {}, []

    def packed(self, kernels: Kernels, weights: Stack, rotate: bool, gated: bool) -> Weights:
        watched = (self._shards or self._current)()
        if self._stamps and not self._unchanged(watched):
            self.forget()
        if self._given_up:
            return weights
        # A write to a DTensor raises its own version, and not that of the tensor inside.
        self._stamps = self._stamps or [
            (WeightSnapshot.of(storage_of(p)), version_of(p)) for p in watched
        ]
        first = weights[0]
        key = kernels.description, weights.shape, first.stride(), first.dtype, rotate, gated
        if key not in self._packs:
            with span("weight packing for reuse"):
                self._packs[key] = kernels.pack(weights, rotate, gated)
        return self._packs[key]

    def _unchanged(self, watched: Sequence[Tensor]) -> bool:
        return len(watched) == len(self._stamps) and all(
            stamp.fits(storage_of(parameter)) and version == version_of(parameter)
            for parameter, (stamp, version) in zip(watched, self._stamps, strict=True)
        )


_open: dict[Hashable, Projection] = {}
_by_address: dict[int, Projection] = {}  # a hint, since parameters move


@contextmanager
def keeping(key: Hashable, projection: Projection) -> Iterator[Projection]:
    """Scopes that use one key share the first one's projection, until the last has ended."""
    projection = _open.setdefault(key, projection)
    projection.scopes += 1
    try:
        yield projection
    finally:
        projection.scopes -= 1
        if not projection.scopes:
            _open.pop(key).forget()
            _by_address.clear()


def reused(kernels: Kernels, weights: Weights, rotate: bool, gated: bool = False) -> Weights:
    """For a product with int8 rows: the weights' pack if a scope keeps one, or else the weights."""
    if not _open or isinstance(weights, PackedWeights):
        return weights
    tensors = weights.tensors if isinstance(weights, WeightList) else [weights]
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return weights  # a replay would outlive the pack
    addresses = [tensor.data_ptr() for tensor in tensors]
    projection = _by_address.get(addresses[0])
    if projection is None or projection.addresses() != addresses:
        _by_address.clear()
        _by_address.update({a: each for each in [*_open.values()] for a in each.addresses()[:1]})
        projection = _by_address.get(addresses[0])
        if projection is None or projection.addresses() != addresses:
            return weights
    return projection.packed(kernels, weights, rotate, gated)
