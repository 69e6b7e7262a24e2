"""Saving and loading, step by step."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..sharding.local_shard import LocalShard
from . import agreement, files, int8, plain_values, signals
from .counters import StoredCounters
from .errors import CheckpointError, Replaced, check_names, check_shape
from .files import INDEX, TORCH_METADATA, VALUES
from .model import MODEL, ModelState, blank_like
from .optimizer import OptimizerState, fingerprints
from .ranks import Ranks
from .reading import Reader

_T = TypeVar("_T")
_READS = 20  # of a checkpoint that saves keep replacing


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
    CheckpointError if one fails. What a signal handler raises comes out as itself on its rank.
    """
    ranks = Ranks(process_group, _failure_to("save", path))
    with ranks.reserved():
        with ranks.together():
            path, state = _checked(path), ModelState(model)
            floats = {name: t for name, t in state.tensors.items() if name not in state.released}
            in_int8, shards = int8.to_store(state)
            shards |= {MODEL + name: state.shard(name, t) for name, t in floats.items()}
            shards |= StoredCounters(state, ranks).to_store()
            records, scales = [], state.lora_scales()
            summary = {f"the LoRA alpha of {name}": repr(scale) for name, scale in scales.items()}
            summary |= {f"the int8 form of {name}": repr(form) for name, form in in_int8.items()}
            whole = {MODEL + name: value for name, value in state.others.items()}
            for number, each in enumerate(_optimizer_states(optimizer, state)):
                record, its_shards = each.to_store()
                records.append(record)
                shards |= its_shards
                summary |= fingerprints(record)
                whole[f"the parameter groups of optimizer {number}"] = record["groups"]
            summary |= {name: f"{p.shape} {p.local.dtype}" for name, p in shards.items()}
            buffers = {MODEL + name: own for name, own in state.buffers().items()}
            values = {"model": state.others, "optimizers": records, "extra": extra}
            values |= {"lora_scales": scales} | ({"int8": in_int8} if in_int8 else {})
            encoded = plain_values.encode(values) if ranks.leads else b""
        agreement.check_equal(summary, ranks)
        for name in agreement.compare_copies(shards, whole, buffers, ranks):
            del shards[name]
        # Earlier releases can read whatever needs nothing that they lack.
        _write(path, shards, encoded, files.INT8_VERSION if in_int8 else 1, ranks)


def _write(
    path: Path, shards: Mapping[str, LocalShard], values: bytes, version: int, ranks: Ranks
) -> None:
    with ExitStack() as stack:
        with ranks.together():
            from . import writing

            if ranks.leads:
                draft = files.Draft(path)
                stack.callback(draft.close)
        folder = path / ranks.first(draft.folder.name if ranks.leads else "")
        index, written = writing.write(folder, shards, ranks)
        with ranks.together(), files.writing_to(folder):
            if ranks.leads:
                (folder / INDEX).write_text(json.dumps(index))
                (folder / VALUES).write_bytes(values)
                written |= {INDEX, VALUES, TORCH_METADATA}
            own = {name: files.finish_file(folder / name) for name in sorted(written)}
        seals = {name: seal for some in ranks.collect(own) for name, seal in some.items()}
        with ranks.together(last=True):
            if ranks.leads:
                draft.commit(seals, version)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    process_group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Restores what `save` stored, at any group size and under any wrapper, and returns `extra`.

    All ranks of `process_group` call this together. If the checkpoint is damaged or does not fit,
    all raise CheckpointError, and nothing has changed. If a save replaces it meanwhile, all ranks
    get the old one or all get the new.
    """
    ranks = Ranks(process_group, _failure_to("load", path))
    with ranks.reserved():
        restore = _retrying(partial(_read, path, model, optimizer, ranks))
        with ranks.together(last=True):
            extra = restore()
    return extra


def _read(
    path: object, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None, ranks: Ranks
) -> Callable[[], Any]:
    """Reads and checks everything. Returns the function that puts it in place and gives `extra`."""
    with ranks.together():
        path = _checked(path)
        manifest = files.read_manifest(path)
    manifest = ranks.first(manifest)
    manifest = manifest._replace(folder=path / manifest.folder.name)
    with Reader(manifest, manifest.files) as reader:
        with ranks.together():
            reader.verify(list(manifest.files)[ranks.rank :: ranks.size])
        with ranks.together():
            restore = _stage(reader, model, optimizer, ranks)
    return restore


def _stage(
    reader: Reader,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    ranks: Ranks,
) -> Callable[[], Any]:
    index, values = reader.index(), reader.values()
    state = ModelState(model)
    in_int8 = values.get("int8", {})
    stored = {n.removeprefix(MODEL): index[n] for n in index if n.startswith(MODEL)} | in_int8
    check_names(stored, state.tensors)
    check_names(values["model"], state.others)
    scales = values.get("lora_scales", state.lora_scales())  # earlier releases stored none
    check_names(
        *([f"the LoRA alpha of {n}" for n in each] for each in (scales, state.lora_scales()))
    )
    tensors: dict[str, Any] = {
        name: tensor if name in state.released else blank_like(tensor)
        for name, tensor in state.tensors.items()
    }
    places = {name: state.shard(name, tensor) for name, tensor in tensors.items()}
    for name, place in places.items():
        check_shape(name, stored[name]["shape"], place.shape)
    shards = {
        MODEL + n: p for n, p in places.items() if n not in in_int8 and n not in state.released
    }
    counters = StoredCounters(state, ranks)
    shards |= counters.to_fill(index)

    optimizers, records, state_dicts = _optimizer_states(optimizer, state), values["optimizers"], []
    if optimizers and len(optimizers) != len(records):
        raise CheckpointError(
            f"it holds the state of {len(records)} optimizer(s), not of {len(optimizers)}"
        )
    for each, record in zip(optimizers, records, strict=False):
        state_dict, its_shards = each.to_fill(record, index)
        state_dicts.append(state_dict)
        shards |= its_shards
    reader.fill(shards, index)
    weights = int8.WeightReader(reader, index, in_int8)
    for name, place in places.items():
        if name in state.released:
            tensors[name] = weights.released(name, place, state.released[name])
        elif name in in_int8:
            weights.fill(name, place)

    def restore() -> Any:
        state.load(tensors | values["model"])
        state.load_lora_scales(scales)
        counters.load(shards)
        for each, state_dict in zip(optimizers, state_dicts, strict=True):
            each.load(state_dict)
        return values["extra"]

    return restore


def read_extra(path: str | os.PathLike[str]) -> Any:
    """A checkpoint's `extra`, without a model. Any process may call this alone."""

    def read() -> Any:
        with Reader(files.read_manifest(_checked(path)), [VALUES]) as reader:
            reader.verify([VALUES])
            return reader.values()["extra"]

    with signals.held():
        try:
            return _retrying(read)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{_failure_to('load', path)}: {error}") from error


def _retrying(read: Callable[[], _T]) -> _T:
    for _ in range(_READS - 1):
        with suppress(Replaced):
            return read()
    return read()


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
