"""The part of a tensor that one rank holds, and where it lies in the whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from ..comm.transport import GroupTransport
from ..torch_support import is_dtensor, shard_offsets


class LocalShard(NamedTuple):
    """This rank's block of a tensor that may be spread over ranks, be it a DTensor or plain."""

    local: Tensor  # shares memory with the tensor that it came from
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this shard in the whole."""
        return slices(self.offsets, self.local.shape)


def slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def local_shard(tensor: Tensor, across_experts: GroupTransport | None = None) -> LocalShard:
    """A DTensor knows its place. A plain tensor is whole, unless the ranks `across_experts` shard
    its first axis."""
    tensor = tensor.detach()
    shape, offsets = list(tensor.shape), [0] * tensor.dim()
    if is_dtensor(tensor):
        return LocalShard(tensor.to_local(), tuple(shape), shard_offsets(tensor))
    if across_experts is not None and shape:
        offsets[0] = shape[0] * across_experts.rank
        shape[0] *= across_experts.size
    return LocalShard(tensor, tuple(shape), tuple(offsets))


@contextmanager
def overwriting(shard: LocalShard, row: int | None = None) -> Iterator[Tensor]:
    """Yields the whole tensor, or one row of it, to be filled. The shard keeps its own part."""
    local, shape, index = shard.local, shard.shape, shard.slices
    if row is not None:
        held = range(index[0].start, index[0].stop)
        if row not in held:
            yield local.new_empty(shape[1:])
            return
        local, shape, index = local[held.index(row)], shape[1:], index[1:]
    whole = local if local.shape == shape else local.new_empty(shape)
    yield whole
    if whole is not local:
        local.copy_(whole[index])
