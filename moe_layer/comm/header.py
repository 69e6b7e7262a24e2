"""The message of fixed size that opens every exchange.

Its size depends on nothing that a caller can get wrong, so it always arrives. Beside a few numbers
it carries the sender's settings, or else the error that stopped the sender; either way, all ranks
reach the same verdict without another round trip.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..torch_support import eager_only
from .transport import Handle, Transport, then

_NUMBERS = 12
_TEXT_BYTES = 912
# A header's status is 0, or one more than the position of its sender's kind of error.
_ERRORS = (TypeError, ValueError, Exception)

Settings = Mapping[str, object]
Table = list[list[int]]  # numbers for each rank, or from each rank
_sent: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # headers, by process group


def exchange_headers(
    transport: Transport, settings: Settings, numbers: Sequence[Sequence[int]], phase: str
) -> Handle[Table]:
    """Sends numbers[r] to rank r. Waiting raises if any rank failed or has other settings."""
    text = "; ".join(f"{key}={value}" for key, value in settings.items())
    return _exchange(transport, 0, text, numbers, phase)


def exchange_fault(transport: Transport, fault: Exception, phase: str) -> Handle[Table]:
    """Takes the place of `exchange_headers` on a rank that failed. Waiting raises."""
    status = 1 + [isinstance(fault, kind) for kind in _ERRORS].index(True)
    return _exchange(transport, status, str(fault), [[]] * transport.size, phase)


@contextmanager
def sharing_faults(transport: Transport) -> Iterator[None]:
    """For a block that leads to a count exchange. An error before that is raised on all ranks."""
    before = _headers_sent(transport) if transport.size > 1 else None
    try:
        yield
    except Exception as fault:
        if before is not None and before == _headers_sent(transport):
            exchange_fault(transport, fault, "count exchange").wait()
        raise


@eager_only
def _headers_sent(transport: Transport) -> int:
    return _sent.get(transport.group, 0)


def _exchange(
    transport: Transport, status: int, text: str, numbers: Sequence[Sequence[int]], phase: str
) -> Handle[Table]:
    encoded = text.encode(errors="replace")
    padded = bytearray(encoded[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"))
    words = torch.frombuffer(padded, dtype=torch.int64).expand(transport.size, -1)
    opening = [status, zlib.crc32(encoded)]
    rows = [[*opening, *row, *[0] * (_NUMBERS - len(row))] for row in numbers]
    headers = torch.cat([words.new_tensor(rows), words], dim=1).to(transport.header_device)
    if transport.size > 1:
        _sent[transport.group] = _headers_sent(transport) + 1
    ones = [1] * transport.size
    arriving = transport.all_to_all(headers, ones, ones, phase)
    return then(arriving, lambda arrived: _read(transport.name, arrived.cpu(), len(numbers[0])))


def _read(name: str, headers: Tensor, count: int) -> Table:
    rows = headers[:, : 2 + count].tolist()
    for rank, (status, *_) in enumerate(rows):
        if status:
            kind = RuntimeError if status == len(_ERRORS) else _ERRORS[status - 1]
            raise kind(f"{name}, on rank {rank}: {_text(headers[rank])}")
    for rank, (_, checksum, *_) in enumerate(rows):
        if checksum != rows[0][1]:
            first, other = (_text(headers[r]).split("; ") for r in (0, rank))
            raise ValueError(
                f"{name}: all ranks must use the same settings, but rank 0 has "
                f"{', '.join(item for item in first if item not in other)} and rank {rank} has "
                f"{', '.join(item for item in other if item not in first)}"
            )
    return [row[2:] for row in rows]


def _text(header: Tensor) -> str:
    padded = bytes(header[2 + _NUMBERS :].view(torch.uint8).tolist())
    return padded.rstrip(b"\0").decode(errors="ignore")
