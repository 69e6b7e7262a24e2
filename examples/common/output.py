"""A run's files. The first rank writes them, and if it cannot, all ranks stop with one line."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch.distributed as dist

from .command_line import stop_if_any_failed


def write(path: Path, writer: Callable[[Path], object]) -> None:
    """All ranks call this together."""
    fault = None
    if dist.get_rank() == 0:
        try:
            writer(path)
        except OSError as error:
            fault = f"cannot write {path}: {error.strerror or error}"
    stop_if_any_failed(fault)


def check_log(path: Path) -> None:
    """Stops unless `log` can write there. Earlier lines stay. All ranks call this together."""

    def probe(path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()

    write(path, probe)


def log(path: Path, rows: Iterable[Mapping[str, float]], *, afresh: bool = False) -> None:
    """Adds a line of JSON for each row. All ranks call this together."""

    def add(path: Path) -> None:
        if afresh:
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if afresh else "a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    write(path, add)
