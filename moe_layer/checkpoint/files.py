"""A checkpoint's files: replacing them in one step, and telling when they are damaged.

Each save writes a folder of its own. The manifest names the current one and lists its files, so
renaming a new manifest over the old one is the only moment at which a checkpoint changes.

Saves that run at once rely only on that rename being atomic. A folder's first file is its ticket,
which later takes the manifest's text and is renamed. It is never made twice, so whoever removes it
knows that the folder cannot become the checkpoint any more. A lock on the ticket only asks others
to leave it alone: where locks do not work, the later save makes the earlier one fail.
"""

import errno
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypedDict

from . import signals
from .errors import CheckpointError

if sys.platform != "win32":
    import fcntl

VERSION = 2  # the newest
INT8_VERSION = 2  # the first that can hold released weights
MANIFEST = "moe_checkpoint.json"
INDEX = "index.json"
VALUES = "values.pt"
TORCH_METADATA = ".metadata"

_FORMAT = "moe_layer.checkpoint"
_TICKET = "manifest.tmp"
# Nothing else is ever read or deleted.
_FOLDER = re.compile(r"moe-[0-9a-f]{32}")
_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|index\.json|values\.pt|manifest\.tmp")
_CANNOT_SYNC = (
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EPERM,
    errno.EROFS,
)


class Seal(TypedDict):
    bytes: int
    sha256: str


class Manifest(NamedTuple):
    folder: Path
    files: dict[str, Seal]

    def is_current(self) -> bool:
        """True unless the manifest is known to name another folder by now."""
        with suppress(CheckpointError, OSError):
            return read_manifest(self.folder.parent).folder == self.folder
        return True


def seal(stream: BinaryIO) -> Seal:
    digest = hashlib.sha256()
    stream.seek(0)
    while block := stream.read(1 << 18):
        digest.update(block)
        signals.deliver()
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


def finish_file(file: Path) -> Seal:
    """Puts a closed file on disk, whoever wrote it, and seals it."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
        return seal(stream)


class Draft:
    """The folder of a save that is under way. The first rank owns it."""

    def __init__(self, path: Path) -> None:
        made = [folder for folder in path.absolute().parents if not folder.exists()]
        self._parents = [folder.parent for folder in (path.absolute(), *made)]
        path.mkdir(parents=True, exist_ok=True)
        # Listed before ours exists, so that two saves cannot each make the other fail.
        earlier = _folders(path)
        if os.path.lexists(path / MANIFEST) and not earlier:
            try:
                read_manifest(path)
            except CheckpointError:
                raise CheckpointError(f"{path / MANIFEST} exists, and is no checkpoint's") from None
        while not self._claim(path / f"moe-{uuid.uuid4().hex}"):
            pass
        _clear(earlier)

    def _claim(self, folder: Path) -> bool:
        """False if another save cleared the folder away before its ticket was locked."""
        self.folder = folder
        folder.mkdir()
        try:
            self._ticket = (folder / _TICKET).open("xb")
        except FileNotFoundError:
            return False
        if _lock(self._ticket) and (folder / _TICKET).exists():
            return True
        self.close()
        return False

    def commit(self, files: dict[str, Seal], version: int) -> None:
        """Makes the folder the checkpoint once it is on disk, and then removes the previous one."""
        folder, path = self.folder, self.folder.parent
        fields = {"format": _FORMAT, "version": version, "folder": folder.name, "files": files}
        with writing_to(folder):
            for name in files:
                if not (folder / name).is_file():
                    raise CheckpointError(
                        f"{folder / name} is missing; all ranks must see the same folder"
                    )
            self._ticket.write(json.dumps(fields, indent=1).encode())
            self._ticket.flush()
            os.fsync(self._ticket.fileno())
            _sync(folder, path, *self._parents)
            if sys.platform == "win32":
                self._ticket.close()  # an open file cannot be renamed there
            os.replace(folder / _TICKET, path / MANIFEST)
        self._ticket.close()
        _sync(path)
        _clear(_folders(path) - {folder})

    def close(self) -> None:
        """Removes the folder, unless it is the checkpoint."""
        with suppress(OSError):
            self._ticket.close()
        _clear([self.folder])


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Gives the true cause of an error that comes from the folder having been cleared away."""
    try:
        yield
    except Exception as error:
        if (folder / _TICKET).exists():
            raise
        raise CheckpointError(
            f"{folder.name} is gone. Either another save to this folder began, on a file system "
            "whose locks do not keep saves apart, so let one job save at a time; or this rank does "
            "not see it, and all ranks must see the same folder"
        ) from error


def _folders(path: Path) -> set[Path]:
    return {p for p in path.iterdir() if _FOLDER.fullmatch(p.name) and not p.is_symlink()}


def _lock(ticket: BinaryIO) -> bool:
    """False only if someone else is known to hold the lock, which ends with that process."""
    try:
        if sys.platform != "win32":
            fcntl.flock(ticket, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _clear(folders: Iterable[Path]) -> None:
    """Removes those that are neither the checkpoint nor locked by a save. A folder stays if it
    holds files that are not ours. What fails now is tried next time."""
    for folder in folders:
        with suppress(OSError):
            # The order matters: no file listed here is older than the ticket, and the manifest is
            # read only once the ticket is gone.
            files = [file for file in folder.iterdir() if _FILE.fullmatch(file.name)]
            unfinished = not files
            with suppress(FileNotFoundError), (folder / _TICKET).open("r+b") as ticket:
                if not _lock(ticket):
                    continue
                (folder / _TICKET).unlink()
                unfinished = True
            try:
                if read_manifest(folder.parent).folder == folder:
                    continue
            except CheckpointError:
                if not unfinished:
                    continue  # it may be a checkpoint that has only lost its manifest
            if not unfinished:
                _sync(folder.parent)  # the save that replaced it may not have come to this yet
            for file in files:
                file.unlink(missing_ok=True)
            folder.rmdir()


def _sync(*folders: Path) -> None:
    """Puts folders' entries on disk, on file systems that offer this."""
    for folder in folders:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise
