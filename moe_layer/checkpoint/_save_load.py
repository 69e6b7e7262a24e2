"""Saving and loading, step by step."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..pieces import Piece
from . import _folder, _values
from ._counters import StoredCounters
from ._errors import CheckpointError, Ranks, check_names, check_shape, listed
from ._folder import INDEX, TORCH_METADATA, VALUES, Manifest
from ._model import ModelState, blank_like
from ._optimizer import OptimizerState, fingerprints

_MODEL = "model/"


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Any = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Stores the model, its balancing state, the optimizers and the first rank's `extra` in the
    folder `path`. A checkpoint that is there stays whole until the new one is.

    All ranks of `process_group` (default: all, if there are any) call this together, and all raise
    CheckpointError if one fails.
    """
    ranks = Ranks(process_group, _failure_to("save", path))
    with ranks.together():
        path, state = _checked(path), ModelState(model)
        pieces = {_MODEL + name: state.piece(name, t) for name, t in state.tensors.items()}
        pieces |= StoredCounters(state, ranks).to_store()
        records = []
        summary: dict[str, str] = {}
        for each in _optimizer_states(optimizer, state):
            record, its_pieces = each.to_store()
            records.append(record)
            pieces |= its_pieces
            summary |= fingerprints(record)
        summary |= {name: f"{p.shape} {p.local.dtype}" for name, p in pieces.items()}
        values = {"model": state.others, "optimizers": records, "extra": extra}
        encoded = _values.encode(values) if ranks.leads else b""
    _check_agreement(summary, ranks)

    with ranks.together():
        name = _folder.begin(path) if ranks.leads else ""
    folder = path / ranks.first(name)
    try:
        _write(folder, pieces, encoded, ranks)
    except CheckpointError:
        if ranks.leads:
            _folder.abandon(folder)
        raise


def _check_agreement(summary: Mapping[str, str], ranks: Ranks) -> None:
    first = ranks.first(summary)
    with ranks.together():
        if differing := {name for name, _ in summary.items() ^ first.items()}:
            raise CheckpointError(f"the ranks must agree on {listed(differing)}, but differ")


def _write(folder: Path, pieces: Mapping[str, Piece], values: bytes, ranks: Ranks) -> None:
    from . import _tensors  # slow to import

    with ranks.together():
        index, written = _tensors.write(folder, pieces, ranks)
        if ranks.leads:
            _folder.write(folder / INDEX, json.dumps(index).encode())
            _folder.write(folder / VALUES, values)
            written |= {INDEX, VALUES, TORCH_METADATA}
        own = {name: _folder.seal(folder / name) for name in sorted(written)}
    seals = {name: seal for some in ranks.gather(own) for name, seal in some.items()}
    with ranks.together():
        if ranks.leads:
            _folder.commit(Manifest(folder, seals))


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    process_group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Restores what `save` stored, at any group size and under any wrapper, and returns `extra`.

    All ranks of `process_group` call this together. If the checkpoint is damaged or does not fit,
    all raise CheckpointError, and nothing has changed.
    """
    from . import _tensors

    ranks = Ranks(process_group, _failure_to("load", path))
    with ranks.together():
        manifest = _folder.read_manifest(_checked(path))
        manifest.verify(list(manifest.files)[ranks.rank :: ranks.size])
    _check_agreement({"the checkpoint": manifest.folder.name}, ranks)

    with ranks.together():
        index = json.loads((manifest.folder / INDEX).read_bytes())
        values = _values.read(manifest.folder / VALUES)
        state = ModelState(model)
        check_names([n.removeprefix(_MODEL) for n in index if n.startswith(_MODEL)], state.tensors)
        check_names(values["model"], state.others)
        tensors = {name: blank_like(tensor) for name, tensor in state.tensors.items()}
        pieces = {_MODEL + name: state.piece(name, tensor) for name, tensor in tensors.items()}
        for name, piece in pieces.items():
            check_shape(name.removeprefix(_MODEL), index[name]["shape"], piece.shape)
        counters = StoredCounters(state, ranks)
        pieces |= counters.to_fill(index)

        optimizers, records, state_dicts = (
            _optimizer_states(optimizer, state),
            values["optimizers"],
            [],
        )
        if optimizers and len(optimizers) != len(records):
            raise CheckpointError(
                f"it holds the state of {len(records)} optimizer(s), not of {len(optimizers)}"
            )
        for each, record in zip(optimizers, records, strict=False):
            state_dict, its_pieces = each.to_fill(record, index)
            state_dicts.append(state_dict)
            pieces |= its_pieces
        _tensors.read(manifest.folder, index, pieces)

    with ranks.together():
        state.load(tensors | values["model"])
        counters.load(pieces)
        for each, state_dict in zip(optimizers, state_dicts, strict=True):
            each.load(state_dict)
    return values["extra"]


def read_extra(path: str | os.PathLike[str]) -> Any:
    """A checkpoint's `extra`, without a model. Any process may call this alone."""
    try:
        manifest = _folder.read_manifest(_checked(path))
        manifest.verify([VALUES])
        return _values.read(manifest.folder / VALUES)["extra"]
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"{_failure_to('load', path)}: {error}") from error


def _checked(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"path must be a folder's, got {type(path).__name__}")
    return Path(path)


def _failure_to(verb: str, path: object) -> str:
    return f"cannot {verb} {path if isinstance(path, str | os.PathLike) else 'a checkpoint'}"


def _optimizer_states(
    given: Optimizer | Sequence[Optimizer] | None, model: ModelState
) -> list[OptimizerState]:
    optimizers = [] if given is None else given if isinstance(given, list | tuple) else [given]
    states = []
    for number, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"optimizer must be an Optimizer, a list of them or None; got {kind}")
        states.append(OptimizerState(optimizer, number, model))
    return states
