"""Headers: the messages of fixed size by which ranks stay in step.

A transfer whose two ends disagree on its size aborts the process, or delivers garbage. A header's
size depends on nothing that a caller can get wrong, so it always arrives. It says which step of
which layer its sender is in, and carries the sender's settings or the error that stopped it. From
the same headers, all ranks reach the same verdict.

A header opens each direction of a call, and another reports how the experts' work went.
"""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels.backends import assert_on_device
from ..torch_support import eager_only
from .transport import GroupTransport, Handle, then

_NUMBERS = 88  # that a header has room for
_TEXT_BYTES = 1024
# A header opens with a status and two checksums, of the step and of the settings. The status is 0,
# or one more than the position of the sender's kind of error.
_OPENING = 3
_ERRORS = (TypeError, ValueError, Exception)
_KEEP_IN_STEP = "all ranks of a group must run the same layers, forward and backward, in one order"

Settings = Mapping[str, object]
Table = list[list[int]]  # numbers for each rank, or from each rank


class OutOfStepError(RuntimeError):
    """Ranks are in different layers, calls or directions."""


def on_host(numbers: Sequence[int]) -> Tensor:
    """As an int64 tensor on the CPU, whatever the default device. There must be at least one."""
    return torch.frombuffer(array("q", numbers), dtype=torch.int64)


def exchange_headers(
    transport: GroupTransport, step: str, phase: str, settings: Settings, numbers_WN: Tensor
) -> Handle[tuple[Table, Table]]:
    """Sends row r of `numbers_WN`, which may lie on the device, to rank r.

    Waiting gives the numbers that were sent and those that came, for one read of the device. It
    raises if any rank is in another step, has failed, or has other settings. `phase` names the
    transfer in profiles, and in the error if it fails.
    """
    text = "; ".join(f"{key}={value}" for key, value in settings.items())
    sent = _encode(transport, step, 0, text, numbers_WN)
    arriving = _send(transport, sent, phase)

    def read(arrived: Tensor) -> tuple[Table, Table]:
        headers = torch.cat([sent, arrived]).cpu()
        rows, size = headers[:, : _OPENING + numbers_WN.shape[1]].tolist(), transport.size
        _raise_if_unlike(transport, rows[size:], headers[size:])
        numbers = [row[_OPENING:] for row in rows]
        return numbers[:size], numbers[size:]

    return then(arriving, read)


def exchange_status(
    transport: GroupTransport, step: str, phase: str, fault: Exception | None = None
) -> Handle[None]:
    """A header without numbers. Waiting raises as for `exchange_headers`, but never waits for the
    device: where headers arrive on one, a rank without a fault checks them by a device assertion,
    which comes before whatever it queues next."""
    status = 0 if fault is None else 1 + [isinstance(fault, kind) for kind in _ERRORS].index(True)
    sent = _encode(transport, step, status, "" if fault is None else str(fault), None)

    def check(arrived: Tensor) -> None:
        if fault is not None or transport.has_headers_on_host:
            headers = arrived.cpu()
            _raise_if_unlike(transport, headers[:, :_OPENING].tolist(), headers)
        else:
            assert_on_device(
                (arrived[:, :_OPENING] == sent[:, :_OPENING]).all(),
                f"{transport.name}: another rank has failed, or is not in {step}",
            )

    return then(_send(transport, sent, phase), check)


@contextmanager
def sharing_faults(
    transport: GroupTransport, step: str = "forward", phase: str = "count exchange"
) -> Iterator[None]:
    """For a block that leads to the header of `step`. An error before that is raised on all ranks,
    by a header that takes its place."""
    before = _headers_sent(transport) if transport.size > 1 else None
    try:
        yield
    except Exception as fault:
        if before is not None and before == _headers_sent(transport) and not transport.state.broken:
            exchange_status(transport, step, phase, fault).wait()
        raise


@contextmanager
def owing_transfers(transport: GroupTransport) -> Iterator[None]:
    """For a block that starts transfers on which other ranks count. An error leaves some unmatched,
    and on an accelerator they would be matched with the next call's."""
    try:
        yield
    except BaseException as fault:
        transport.break_off(f"{transport.name} failed amid its transfers ({fault!r})")
        raise


@eager_only
def _headers_sent(transport: GroupTransport) -> int:
    return transport.state.headers_sent


def _encode(
    transport: GroupTransport, step: str, status: int, text: str, numbers_WN: Tensor | None
) -> Tensor:
    identity, details = transport.identity, text.encode(errors="replace")
    named = transport.name if transport.name == identity else f"{transport.name} ({identity})"
    message = f"{step} of {named}\n".encode(errors="replace") + details
    words = array("q", message[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"))
    opening = status, zlib.crc32(f"{step} {identity}".encode(errors="replace")), zlib.crc32(details)
    row = array("q", [*opening, *[0] * _NUMBERS]) + words
    headers = on_host(row * transport.size).view(transport.size, -1)
    headers = headers.to(transport.header_device, non_blocking=True)
    if numbers_WN is not None:
        numbers_WN = numbers_WN.cpu() if transport.has_headers_on_host else numbers_WN
        headers[:, _OPENING : _OPENING + numbers_WN.shape[1]].copy_(numbers_WN, non_blocking=True)
    return headers


def _send(transport: GroupTransport, headers: Tensor, phase: str) -> Handle[Tensor]:
    if transport.state.broken:
        raise RuntimeError(
            f"{transport.name}: this process group cannot be used any more, since "
            f"{transport.state.broken}; restart from a checkpoint"
        )
    transport.state.headers_sent += 1
    ones = [1] * transport.size
    return transport.all_to_all(headers, ones, ones, phase)


def _raise_if_unlike(transport: GroupTransport, rows: Table, headers: Tensor) -> None:
    """`rows` are the first numbers of the `headers` that arrived."""
    name, (statuses, steps, settings) = transport.name, zip(*(row[:3] for row in rows), strict=True)
    if rank := _first_unlike(steps):
        (first, _), (other, _) = _text(headers[0]), _text(headers[rank])
        reason = f"the ranks fell out of step: rank 0 is in {first}, and rank {rank} in {other}"
        transport.break_off(reason)
        raise OutOfStepError(f"{name}: {reason}; {_KEEP_IN_STEP}")
    for rank, status in enumerate(statuses):
        if status:
            kind = RuntimeError if status == len(_ERRORS) else _ERRORS[status - 1]
            raise kind(f"{name}, on rank {rank}: {_text(headers[rank])[1]}")
    if rank := _first_unlike(settings):
        ours, theirs = (_text(headers[r])[1].split("; ") for r in (0, rank))
        raise ValueError(
            f"{name}: all ranks must use the same settings, but rank 0 has "
            f"{', '.join(item for item in ours if item not in theirs)} and rank {rank} has "
            f"{', '.join(item for item in theirs if item not in ours)}"
        )


def _first_unlike(checksums: Sequence[int]) -> int:
    """The first rank that differs from rank 0, or 0."""
    return next((rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]), 0)


def _text(header: Tensor) -> tuple[str, str]:
    """The sender's step, and its settings or its error."""
    padded = array("q", header[_OPENING + _NUMBERS :].tolist()).tobytes()
    step, _, details = padded.rstrip(b"\0").decode(errors="ignore").partition("\n")
    return step, details
