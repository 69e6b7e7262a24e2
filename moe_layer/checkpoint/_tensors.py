"""Writing and reading pieces of tensors, with torch.distributed.checkpoint.

Its own index is a pickle of its classes. We write that for torch's tools, but read only our own.
"""

import io
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from ..pieces import Piece, slices
from ._errors import CheckpointError, Ranks, reason

Index = dict[str, dict[str, Any]]  # each tensor's shape, dtype and chunks


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(piece.offsets), piece.local.shape)


class _Planner(dcp.DefaultSavePlanner):
    """Of a piece that several ranks hold, the base class lets one write it."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, piece in self._pieces.items():
            if piece.local.numel() or not math.prod(piece.shape):
                properties = TensorProperties(piece.local.dtype)
                data = TensorWriteData(_chunk(piece), properties, Size(piece.shape))
                index = MetadataIndex(name, piece.offsets)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        self.plan = new_plan
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].local


class _Writer(dcp.FileSystemWriter):
    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Torch 2.11 notes where the chunks lie only in a copy of what `dcp.save` returns."""
        metadata.storage_data = {r.index: r.storage_data for some in results for r in some}
        super().finish(metadata, results)


def write(folder: Path, pieces: Mapping[str, Piece], ranks: Ranks) -> tuple[Index, set[str]]:
    """Returns the index of all ranks' pieces, and the names of the files that this rank wrote."""
    planner = _Planner(pieces)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            metadata: Any = dcp.save(
                {},
                storage_writer=_Writer(folder),
                planner=planner,
                process_group=ranks.group,
                no_dist=ranks.size == 1,
            )
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"rank {rank} could not write: {reason(cause)}") from error

    index: Index = {}
    for name, piece in pieces.items():
        stored = metadata.state_dict_metadata.get(name)
        chunks = [] if stored is None else stored.chunks
        if sum(chunk.sizes.numel() for chunk in chunks) != math.prod(piece.shape):
            raise CheckpointError(f"the ranks of process_group hold only a part of {name}")
        places = [metadata.storage_data[MetadataIndex(name, chunk.offsets)] for chunk in chunks]
        index[name] = {
            "shape": piece.shape,
            "dtype": str(piece.local.dtype).removeprefix("torch."),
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
    return index, {metadata.storage_data[item.index].relative_path for item in planner.plan.items}


def read(folder: Path, index: Index, pieces: Mapping[str, Piece]) -> None:
    """Fills each piece from the stored chunks that overlap it."""
    for name, piece in pieces.items():
        if not piece.local.numel():
            continue
        chunks = {Size(chunk["offsets"]): chunk for chunk in index[name]["chunks"]}
        stored = TensorStorageMetadata(
            TensorProperties(),
            Size(piece.shape),
            [ChunkStorageMetadata(at, Size(chunk["sizes"])) for at, chunk in chunks.items()],
        )
        items: list[Any] = create_read_items_for_chunk_list(name, stored, [_chunk(piece)])
        if sum(item.lengths.numel() for item in items) != piece.local.numel():
            raise CheckpointError(f"it lacks a part of {name}")
        for item in items:
            chunk = chunks[item.storage_index.offset]
            with (folder / chunk["file"]).open("rb") as stream:
                stream.seek(chunk["start"])
                content = io.BytesIO(stream.read(chunk["bytes"]))
            source = torch.load(content, map_location="cpu", weights_only=True)
            target = piece.local[slices(item.dest_offsets, item.lengths)]
            target.copy_(source[slices(item.storage_offsets, item.lengths)])
