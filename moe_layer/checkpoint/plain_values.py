"""State that is stored whole: Python's values and small tensors."""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from ..sharding.local_shard import is_dtensor
from .errors import CheckpointError


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def fingerprint(value: object) -> str:
    """Equal for equal values, in any process."""
    digest = hashlib.sha256()
    for leaf in leaves(value):
        if type(leaf) in (Tensor, nn.Parameter) and isinstance(leaf, Tensor):
            leaf = _entries(leaf)
        digest.update(f"{leaf!r},".encode())
    return digest.hexdigest()


def _entries(tensor: Tensor) -> object:
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return tensor.indices().tolist(), tensor.values().tolist()
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


def encode(values: Mapping[str, object]) -> bytes:
    """Refuses now what could not be read back later."""
    for name, value in values.items():
        if any(map(is_dtensor, leaves(value))):
            raise CheckpointError(f"{name} holds a DTensor, of which only a part would be stored")
        try:
            torch.load(io.BytesIO(_dump(value)), map_location="cpu", weights_only=True)
        except (AttributeError, TypeError, pickle.PickleError) as error:
            kinds = {type(leaf).__name__ for leaf in leaves(value) if not _is_plain(leaf)}
            raise CheckpointError(
                f"{name} must hold only tensors, numbers, strings, None, lists, tuples and dicts; "
                f"got {', '.join(sorted(kinds)) or type(value).__name__}"
            ) from error
    return _dump(values)


def read(stream: BinaryIO) -> Any:
    try:
        return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.PickleError as error:
        raise CheckpointError(f"{stream.name} holds objects that are not safe to load") from error


def _dump(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _is_plain(leaf: object) -> bool:
    return type(leaf) in (Tensor, bool, int, float, str, type(None))
