"""Assertions that the host does not wait for.

torch_npu has no kernel for `torch._assert_async`, and would wait for the device to run it on the
CPU. Here the verdict is copied to the host behind the device's other work, and a later call that
finds it there raises. Until then, `spoil_if_failed` keeps a wrong result from looking right.
"""

import atexit
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .runtime import torch_npu


class _Verdict(NamedTuple):
    on_host: Tensor
    copied: Any  # the event after which `on_host` holds it
    message: str


_unread: deque[_Verdict] = deque()
_unapplied: list[Tensor] = []  # conditions that are unread, and have spoilt no result yet


def assert_on_device(condition: Tensor, message: str) -> None:
    on_host = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=not condition.is_cpu)
    on_host.copy_(condition, non_blocking=True)
    _unread.append(_Verdict(on_host, torch_npu().npu.current_stream().record_event(), message))
    _unapplied.append(condition)
    raise_failures()


def raise_failures(wait: bool = False) -> None:
    """Of the verdicts that have arrived, or with `wait` of all."""
    while _unread and (wait or _unread[0].copied.query()):
        verdict = _unread.popleft()
        if wait:
            verdict.copied.synchronize()
        if not verdict.on_host:
            _unread.clear()
            _unapplied.clear()
            raise RuntimeError(verdict.message)
    if not _unread:
        _unapplied.clear()


def spoil_if_failed(rows_TD: Tensor) -> Tensor:
    """Puts a NaN in each row if an assertion that is still on its way has failed."""
    raise_failures()
    while _unapplied:
        column = rows_TD[:, :1]
        column.copy_(column.where(_unapplied.pop().to(rows_TD.device), torch.nan))
    return rows_TD


atexit.register(raise_failures, wait=True)
