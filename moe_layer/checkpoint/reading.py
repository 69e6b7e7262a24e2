"""Reading one checkpoint while saves may replace it, and no more of a tensor than a rank needs."""

import io
import json
import struct
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..sharding.local_shard import LocalShard
from . import files, plain_values, signals
from .errors import CheckpointError, Replaced
from .files import INDEX, MANIFEST, VALUES, Manifest

_BLOCK_BYTES = 1 << 20
_KEPT_OPEN = 64
_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of the two fields before an entry's data


class Reader(ExitStack):
    """Opens files at once, since a save cannot take an open file away on a local file system."""

    def __init__(self, manifest: Manifest, names: Iterable[str]) -> None:
        super().__init__()
        self._manifest = manifest
        self._streams: dict[str, BinaryIO] = {}
        for name in list(names)[:_KEPT_OPEN]:
            with suppress(OSError):  # it comes again when the file is needed
                self._streams[name] = self.enter_context((manifest.folder / name).open("rb"))

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            file, wanted = self._manifest.folder / name, self._manifest.files[name]
            with self._open(name) as stream:
                if (size := stream.seek(0, io.SEEK_END)) != wanted["bytes"]:
                    raise CheckpointError(
                        f"{file} has {size} bytes, but {MANIFEST} says {wanted['bytes']}"
                    )
                if files.seal(stream) != wanted:
                    raise CheckpointError(f"{file} is damaged: it fails its checksum in {MANIFEST}")

    def index(self) -> dict[str, Any]:
        with self._open(INDEX) as stream:
            return json.load(stream)

    def values(self) -> dict[str, Any]:
        with self._open(VALUES) as stream:
            return plain_values.read(stream)

    def fill(self, shards: Mapping[str, LocalShard], index: Mapping[str, Any]) -> None:
        """Fills each shard from the stored chunks that overlap it."""
        for name, shard in shards.items():
            filled = 0
            for chunk in index[name]["chunks"]:
                target = shard.local[_overlap(chunk["offsets"], chunk["sizes"], shard.offsets)]
                if target.numel():
                    part = _overlap(shard.offsets, shard.local.shape, chunk["offsets"])
                    with self._open(chunk["file"]) as stream:
                        window = _Window(stream, chunk["start"], chunk["bytes"])
                        _read_chunk(window, chunk["sizes"], part, target)
                    filled += target.numel()
                    signals.deliver()
            if filled != shard.local.numel():
                raise CheckpointError(f"it lacks a part of {name}")

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        file = self._manifest.folder / name
        try:
            with ExitStack() as stack:
                stream = self._streams.get(name) or stack.enter_context(file.open("rb"))
                stream.seek(0)
                yield stream
        except Exception as error:
            if not self._manifest.is_current():
                raise Replaced(
                    f"{MANIFEST} no longer names {file.parent.name}. Either saves replace the "
                    "checkpoint faster than it is read, so save less often, or the ranks do not "
                    "all see the same folder"
                ) from error
            if isinstance(error, FileNotFoundError):
                raise CheckpointError(f"{file} is missing") from error
            raise


def _overlap(
    offsets: Iterable[int], sizes: Iterable[int], origin: Iterable[int]
) -> tuple[slice, ...]:
    """The index of a block in a tensor that starts at `origin`. Indexing cuts off the far side."""
    return tuple(
        slice(max(0, start - zero), max(0, start + size - zero))
        for start, size, zero in zip(offsets, sizes, origin, strict=True)
    )


class _Window(io.RawIOBase):
    """A run of a file's bytes, as a file of its own."""

    def __init__(self, stream: BinaryIO, start: int, size: int) -> None:
        self._stream: Any = stream
        self._start, self._size, self._position = start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        count = self._stream.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


def _read_chunk(window: Any, sizes: list[int], part: tuple[slice, ...], target: Tensor) -> None:
    """A chunk is a zip that torch.save wrote. Its one storage lies in there uncompressed."""
    if list(target.shape) != sizes:
        with zipfile.ZipFile(window) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            native = archive.read(entries["byteorder"]).decode() == sys.byteorder
        window.seek(entries["data/0"].header_offset)
        lengths = _ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size))
        start = window.tell() + sum(lengths)
        window.seek(0)
        if native:
            source = torch.load(window, map_location="meta", weights_only=True)
            return _read_view(window, start, source[part], target)
    target.copy_(torch.load(window, map_location="cpu", weights_only=True)[part])


def _read_view(window: _Window, start: int, source: Tensor, target: Tensor) -> None:
    """`source` is a meta tensor, whose storage lies at `start`. It is halved until the bytes from
    its first element to its last fit into a block."""
    steps = [
        step if size > 1 else 0 for size, step in zip(source.shape, source.stride(), strict=True)
    ]
    span = 1 + sum((size - 1) * step for size, step in zip(source.shape, steps, strict=True))
    if span * source.itemsize > _BLOCK_BYTES:
        axis = steps.index(max(steps))
        for halves in zip(source.chunk(2, axis), target.chunk(2, axis), strict=True):
            _read_view(window, start, *halves)
        return
    block = bytearray(span * source.itemsize)
    window.seek(start + int(source.storage_offset()) * source.itemsize)
    if window.readinto(block) != len(block):
        raise CheckpointError("a file was cut short while it was being read")
    values = torch.frombuffer(block, dtype=source.dtype).as_strided(source.shape, steps)
    target.copy_(values.conj() if source.is_conj() else values)
