"""Writing shards of tensors, with the planner and the writer of torch.distributed.checkpoint.

We take them through their steps ourselves, since `dcp.save` turns an interrupt into an error of its
own. Its index is a pickle of its classes. We write that for torch's tools, but read only our own.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ..sharding.local_shard import LocalShard
from . import signals
from .errors import CheckpointError, reason
from .files import writing_to
from .ranks import Ranks

Index = dict[str, dict[str, Any]]  # each tensor's shape, dtype and chunks


class _Planner(dcp.DefaultSavePlanner):
    """Of a shard that several ranks hold, the base class lets one write it."""

    def __init__(self, shards: Mapping[str, LocalShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, shard in self._shards.items():
            if shard.local.numel() or not math.prod(shard.shape):
                properties = TensorProperties(shard.local.dtype)
                chunk = ChunkStorageMetadata(Size(shard.offsets), shard.local.shape)
                data = TensorWriteData(chunk, properties, Size(shard.shape))
                index = MetadataIndex(name, shard.offsets)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        signals.deliver()
        return self._shards[write_item.index.fqn].local


def write(folder: Path, shards: Mapping[str, LocalShard], ranks: Ranks) -> tuple[Index, set[str]]:
    """Returns the index of all ranks' shards, which only the first rank gets, and the names of the
    files that this rank wrote. They are not flushed yet."""
    planner, writer = _Planner(shards), dcp.FileSystemWriter(folder, sync_files=False)
    with ranks.together():
        plan = planner.create_local_plan()
    plans = ranks.collect(plan)
    with ranks.together():
        if ranks.leads:
            plans, metadata = planner.create_global_plan(plans)
            plans = writer.prepare_global_plan(plans)
    plan = ranks.scatter(plans)
    with ranks.together(), writing_to(folder):
        try:
            own = writer.write_data(plan, planner).wait()
        except Exception as error:
            raise CheckpointError(f"rank {ranks.rank} could not write: {reason(error)}") from error
    results, index = ranks.collect(own), {}
    with ranks.together(), writing_to(folder):
        if ranks.leads:
            places = {result.index: result.storage_data for some in results for result in some}
            index = _index(shards, metadata.state_dict_metadata, places)
            writer.finish(metadata, results)
    return index, {result.storage_data.relative_path for result in own}


def _index(
    shards: Mapping[str, LocalShard],
    tensors: Mapping[str, Any],
    storage: Mapping[MetadataIndex, Any],
) -> Index:
    index: Index = {}
    for name, shard in shards.items():
        stored = tensors.get(name)
        chunks = [] if stored is None else stored.chunks
        if sum(chunk.sizes.numel() for chunk in chunks) != math.prod(shard.shape):
            raise CheckpointError(f"the ranks of process_group hold only a part of {name}")
        places = [storage[MetadataIndex(name, chunk.offsets)] for chunk in chunks]
        index[name] = {
            "shape": shard.shape,
            "dtype": str(shard.local.dtype).removeprefix("torch."),
            "chunks": [
                {
                    "offsets": chunk.offsets,
                    "sizes": chunk.sizes,
                    "file": place.relative_path,
                    "start": place.offset,
                    "bytes": place.length,
                }
                for chunk, place in zip(chunks, places, strict=True)
            ],
        }
    return index
