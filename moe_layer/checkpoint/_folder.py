"""A checkpoint's files: replacing them in one step, and telling when they are damaged.

Each save writes a folder of its own. The manifest names the current one and lists its files, so
renaming a new manifest over the old one is the only moment at which a checkpoint changes.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from ._errors import CheckpointError

VERSION = 1
MANIFEST = "moe_checkpoint.json"
INDEX = "index.json"
VALUES = "values.pt"
TORCH_METADATA = ".metadata"

_FORMAT = "moe_layer.checkpoint"
# Nothing else is ever read or deleted.
_FOLDER = re.compile(r"moe-[0-9a-f]{32}")
_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|index\.json|values\.pt|manifest\.tmp")


class Seal(TypedDict):
    bytes: int
    sha256: str


class Manifest(NamedTuple):
    folder: Path
    files: dict[str, Seal]

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            file, wanted = self.folder / name, self.files[name]
            if not file.is_file():
                raise CheckpointError(f"{file} is missing")
            if (size := file.stat().st_size) != wanted["bytes"]:
                raise CheckpointError(
                    f"{file} has {size} bytes, but {MANIFEST} says {wanted['bytes']}"
                )
            if seal(file) != wanted:
                raise CheckpointError(f"{file} is damaged: it fails its checksum in {MANIFEST}")


def seal(file: Path) -> Seal:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
        return Seal(bytes=stream.tell(), sha256=digest.hexdigest())


def read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    if not file.is_file():
        raise CheckpointError(f"there is no finished checkpoint here: {file} is missing")
    try:
        fields = json.loads(file.read_bytes())
        if fields["format"] != _FORMAT or fields["version"] < 1:
            raise ValueError("unknown format")
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{file} has format version {fields['version']}, and this release of moe_layer "
                f"reads up to {VERSION}; upgrade it"
            )
        files = {
            name: Seal(bytes=entry["bytes"], sha256=entry["sha256"])
            for name, entry in fields["files"].items()
        }
        names_are_ours = _FOLDER.fullmatch(fields["folder"]) and all(map(_FILE.fullmatch, files))
        if not names_are_ours or not files.keys() >= {INDEX, VALUES}:
            raise ValueError("unexpected file names")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file} is damaged: {type(error).__name__}: {error}") from error
    return Manifest(path / fields["folder"], files)


def begin(path: Path) -> str:
    """Makes the folder for a new save, and returns its name."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        _remove(_folders(path) - {read_manifest(path).folder})  # left by saves that were killed
    except CheckpointError:
        if os.path.lexists(path / MANIFEST) and not _folders(path):
            raise CheckpointError(f"{path / MANIFEST} exists, and is no checkpoint's") from None
    folder = path / f"moe-{uuid.uuid4().hex}"
    folder.mkdir()
    return folder.name


def write(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def commit(manifest: Manifest) -> None:
    """Makes a folder the checkpoint, once it is on disk, and then removes the previous one."""
    folder, path = manifest.folder, manifest.folder.parent
    for name in manifest.files:
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder / name} is missing; all ranks must see the same folder")
    fields = {"format": _FORMAT, "version": VERSION, "folder": folder.name, "files": manifest.files}
    write(folder / "manifest.tmp", json.dumps(fields, indent=1).encode())
    _sync(folder, path)
    os.replace(folder / "manifest.tmp", path / MANIFEST)
    _sync(path, path.parent)
    _remove(_folders(path) - {folder})


def abandon(folder: Path) -> None:
    """Removes a failed save, unless it got as far as becoming the checkpoint."""
    with suppress(OSError):
        with suppress(CheckpointError):
            if read_manifest(folder.parent).folder == folder:
                return
        _remove([folder])


def _folders(path: Path) -> set[Path]:
    return {p for p in path.iterdir() if _FOLDER.fullmatch(p.name) and not p.is_symlink()}


def _remove(folders: Iterable[Path]) -> None:
    """A folder stays if it holds files that are not ours. What fails now is tried next time."""
    for folder in folders:
        with suppress(OSError):
            for file in list(folder.iterdir()):
                if _FILE.fullmatch(file.name):
                    file.unlink()
            folder.rmdir()


def _sync(*folders: Path) -> None:
    """Puts folders' entries on disk, on file systems that offer this."""
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
