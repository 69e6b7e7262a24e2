"""When a pack of weights is stale, and the packs that `reuse_packed_weights` keeps.

Those are found by the address of the weights that a kernel is about to read. That works alike in
forward, in backward and inside a compiled graph's operators, and leaves no reference to a pack in
a module or a graph. Weights that a parametrization computed have another address, and find none.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Kernels, PackedWeights, Stack, WeightList, Weights
from ..torch_support import span, storage_of, version_of


class WeightSnapshot(NamedTuple):
    """A parameter as it was when it was packed. The pack is fresh for as long as this `matches`.

    This is the one rule for frozen packs, in eager and in compiled code, and for reused ones.
    """

    source: Tensor  # held, so that its address cannot go to another tensor
    version: int
    # Writes through `.data` change no version. Where it is cheap to look, a few values show them.
    watched: Tensor | None
    seen: Tensor | None

    @staticmethod
    def of(parameter: Tensor) -> "WeightSnapshot":
        source, version = storage_of(parameter).detach(), version_of(parameter)
        if not (source.is_cpu and source.numel()):
            return WeightSnapshot(source, version, None, None)
        watched = source[..., -1, :8]
        return WeightSnapshot(source, version, watched, watched.clone())

    def matches(self, parameter: Tensor) -> bool:
        return (
            storage_of(parameter).data_ptr() == self.source.data_ptr()
            and version_of(parameter) == self.version
            and (self.watched is None or self.seen is None or self.watched.equal(self.seen))
        )


def all_match(snapshots: Sequence[WeightSnapshot], parameters: Sequence[Tensor]) -> bool:
    return len(snapshots) == len(parameters) and all(
        map(WeightSnapshot.matches, snapshots, parameters)
    )


Parameters = Callable[[], Sequence[Tensor]]


class Projection:
    """The kept packs of one projection, gate_up or down, of a module's experts.

    `current` gives the parameters that it has now. Under FSDP those are gathered anew for each
    pass, and only their `shards` show a change.
    """

    def __init__(self, current: Parameters, shards: Parameters | None = None) -> None:
        self._current, self._shards = current, shards
        self._packs: dict[Hashable, PackedWeights] = {}
        self._snapshots: list[WeightSnapshot] = []
        self._given_up = False
        self.scopes = 0

    def addresses(self) -> list[int]:
        return [storage_of(parameter).data_ptr() for parameter in self._current()]

    def forget(self) -> None:
        # What FSDP has gathered may be older than the shards, and nothing tells when it is renewed.
        if self._shards is not None and self._snapshots:
            self._given_up = True
        self._packs, self._snapshots = {}, []

    def packed(self, kernels: Kernels, weights: Stack, rotate: bool, gated: bool) -> Weights:
        watched = (self._shards or self._current)()
        if self._snapshots and not all_match(self._snapshots, watched):
            self.forget()
        if self._given_up:
            return weights
        if not self._snapshots:
            self._snapshots = [WeightSnapshot.of(parameter) for parameter in watched]
        first = weights[0]
        key = kernels.description, weights.shape, first.stride(), first.dtype, rotate, gated
        if key not in self._packs:
            with span("weight packing for reuse"):
                self._packs[key] = kernels.pack(weights, rotate, gated)
        return self._packs[key]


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


def is_keeping() -> bool:
    """Whether any scope is open."""
    return bool(_open)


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
