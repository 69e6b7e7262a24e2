"""Released weights in a checkpoint: int8 values and scales that belong to no back end.

Whatever passes through floats, on its way into or out of that form, does so one expert at a time.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..kernels import Int8Rows, repacking, select
from ..kernels.backends import has_kernels
from ..sharding.local_shard import LocalShard
from ..transforms.released_weight import ReleasedWeight
from .errors import CheckpointError
from .model import MODEL, ModelState
from .reading import Reader

_HOST = torch.device("cpu")


class Int8Record(TypedDict):
    """How a weight's int8 rows are to be read."""

    shape: list[int]  # of the parameter, with all its experts
    transposed: bool  # whether the parameter has its inputs before its outputs
    rotated: bool


def to_store(model: ModelState) -> tuple[dict[str, Int8Record], dict[str, LocalShard]]:
    """A record for each released weight, and the shards of its values and scales."""
    records: dict[str, Int8Record] = {}
    shards: dict[str, LocalShard] = {}
    for name, weight in model.released.items():
        if repacking.is_blank(weight.pack):
            raise CheckpointError(f"{name} was released on the meta device, and never loaded")
        place = model.shard(name, model.tensors[name])
        records[name] = Int8Record(
            shape=list(place.shape),
            transposed=weight.accessor.transposed,
            rotated=weight.pack.rotated,
        )
        shards |= _shards(name, weight.rows(), place, _experts_of(place).start)
    return records, shards


def _experts_of(place: LocalShard) -> range:
    """Those that a shard of a weight has a part of. A lone matrix is a stack of one."""
    return range(place.slices[0].start, place.slices[0].stop) if len(place.shape) > 2 else range(1)


def _shards(name: str, rows: Int8Rows, place: LocalShard, first: int) -> dict[str, LocalShard]:
    experts = place.shape[0] if len(place.shape) > 2 else 1
    return {
        f"int8/{name}/{part}": LocalShard(t, (experts, *t.shape[1:]), (first, 0, 0)[: t.dim()])
        for part, t in (("values", rows.values), ("scales", rows.scales))
    }


class WeightReader:
    """Reads the weights that are in int8 in the checkpoint, in the model, or in both. `place` is
    this rank's shard of the weight, whose shape has been checked."""

    def __init__(
        self, reader: Reader, index: Mapping[str, Any], records: Mapping[str, Int8Record]
    ) -> None:
        self._reader, self._index, self._records = reader, index, records

    def released(self, name: str, place: LocalShard, weight: ReleasedWeight) -> ReleasedWeight:
        """`weight`, with the checkpoint's values."""
        if (record := self._records.get(name)) is not None:
            wanted = weight.accessor.options.rotate, weight.accessor.transposed
            if (record["rotated"], record["transposed"]) == wanted:
                return weight.with_rows(self._rows(name, place, _experts_of(place)))
            warnings.warn(
                f"the checkpoint's int8 experts have rotate={record['rotated']} and are rounded "
                "again to fit the model's; build the model as the saved one was to avoid that",
                stacklevel=1,
            )
        return weight.with_floats(self._matrices(name, place))

    def fill(self, name: str, place: LocalShard) -> None:
        """Fills the shard of a float weight."""
        stack = place.local if len(place.shape) > 2 else place.local[None]
        for own, matrix in zip(stack, self._matrices(name, place), strict=True):
            own.copy_(matrix[place.slices[-2:]])

    def _rows(self, name: str, place: LocalShard, experts: range) -> Int8Rows:
        record = self._records[name]
        matrix = place.shape[:-3:-1] if record["transposed"] else place.shape[-2:]
        rows = repacking.empty_rows((len(experts), *matrix), record["rotated"], _HOST)
        self._reader.fill(_shards(name, rows, place, experts.start), self._index)
        return rows

    def _matrices(self, name: str, place: LocalShard) -> Iterator[Tensor]:
        """Each expert's whole matrix in floats, the way round that the parameter has it."""
        kernels = select("auto" if has_kernels(_HOST) else "reference", _HOST, torch.float32)
        for expert in _experts_of(place):
            if name in self._records:
                rows = self._rows(name, place, range(expert, expert + 1))
                own = Int8Rows(rows.values[0], rows.scales[0], rows.rotated)
                matrix = kernels.dequantize(own, torch.float32)
                yield matrix.T if self._records[name]["transposed"] else matrix
            else:
                matrix = torch.empty(place.shape[-2:], dtype=place.local.dtype, device=_HOST)
                part = LocalShard(matrix[None], place.shape, (expert, 0, 0))
                if len(place.shape) == 2:
                    part = LocalShard(matrix, place.shape, (0, 0))
                self._reader.fill({MODEL + name: part}, self._index)
                yield matrix
