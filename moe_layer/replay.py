"""Recording a routing, and repeating it."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from . import checks
from .torch_support import Recomputation, is_tracing, open_regions, recomputation


class RoutingReplay:
    """The first time that this context is entered, it records the experts that routers choose
    inside it. Each later time they choose the same again, in the same order; their weights for
    those experts are computed afresh. Given `expert_ids`, it replays those from the start.

    A checkpoint inside it repeats its first pass's choices when it is recomputed, wherever and
    whenever backward runs.
    """

    def __init__(self, expert_ids: Iterable[Tensor] | None = None) -> None:
        self._choices = [] if expert_ids is None else list(expert_ids)
        for ids in self._choices:
            checks.Tensors()("each of expert_ids", ids, "tokens top_k", _ID_DTYPES)
        self._recorded = self._given = expert_ids is not None
        self._position = 0

    @property
    def expert_ids(self) -> list[Tensor]:
        """[T, K] for each call of a router, in order."""
        return [ids.clone() for ids in self._choices]

    def __enter__(self) -> "RoutingReplay":
        self._position = 0
        self._token = _active.set(_Scope(self, recomputation(), open_regions()))
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)
        del self._token
        self._recorded = True

    def _next(self, chosen_TK: Tensor, choices: int) -> Tensor:
        if not self._recorded:
            self._choices.append(chosen_TK.clone())
        position, shape = self._position, tuple(chosen_TK.shape)
        self._position += 1
        recorded = [tuple(ids.shape) for ids in self._choices[position : position + 1]]
        if recorded != [shape]:
            raise ValueError(
                f"RoutingReplay must see the calls that it recorded, but call {position} routes "
                f"(tokens, top_k) = {shape} where it recorded "
                f"{recorded[0] if recorded else 'no call'}"
            )
        ids = self._choices[position].to(chosen_TK, copy=True)  # the caller may reuse its own
        if self._given and bool(((ids < 0) | (ids >= choices)).any()):
            raise ValueError(f"RoutingReplay's expert_ids[{position}] must be in [0, {choices})")
        return ids


class _Scope(NamedTuple):
    """One entry into a replay."""

    replay: RoutingReplay
    entered_during: Recomputation | None
    # These enter the replay again when they are recomputed, so they need no log.
    enclosing_regions: list[object]


class _Call(NamedTuple):
    signature: Tensor  # [T]: the first expert's logits, by which to know the call again
    replayed: Tensor


@dataclass
class _Log:
    """The replayed calls in the first pass of one checkpointed region."""

    calls: list[_Call] = field(default_factory=list)
    run: object = None  # the latest recomputation
    position: int = 0
    # Whether the process's latest first pass was replayed, for regions that cannot have a log.
    latest_was_replayed: ClassVar[bool] = False

    def next(self, signature: Tensor, second_pass: Recomputation) -> Tensor:
        if self.run != second_pass.run:
            self.run, self.position = second_pass.run, 0
        if second_pass.in_order:
            found = self.calls[self.position : self.position + 1]
            self.position += 1
        else:
            found = _nearest(self.calls, signature)
        if not found or found[0].signature.shape != signature.shape:
            raise RuntimeError(_UNMATCHED)
        if not all(call.replayed.equal(found[0].replayed) for call in found[1:]):
            raise RuntimeError(_UNMATCHED)
        return found[0].replayed


def _nearest(calls: list[_Call], signature: Tensor) -> list[_Call]:
    alike = [call for call in calls if call.signature.shape == signature.shape]
    distances = [float((call.signature - signature).abs().nansum()) for call in alike]
    return [call for call, far in zip(alike, distances, strict=True) if far == min(distances)]


_ID_DTYPES = torch.uint8, torch.int16, *checks.INTEGERS
_UNMATCHED = (
    "a router is being recomputed in backward, and RoutingReplay cannot tell which of its calls "
    "this repeats; enter the replay inside the checkpointed function"
)
_active: ContextVar[_Scope | None] = ContextVar("routing_replay", default=None)
_logs: WeakKeyDictionary[object, _Log] = WeakKeyDictionary()


def replayed(chosen_TK: Tensor, logits_TE: Tensor) -> Tensor:
    """The next recorded expert ids, or else `chosen_TK`."""
    return (_replayed_op if is_tracing() else _replayed)(chosen_TK, logits_TE)


def may_replay() -> bool:
    """If not, `replayed` changes nothing."""
    return _active.get() is not None or bool(_logs) or _Log.latest_was_replayed


def _replayed(chosen_TK: Tensor, logits_TE: Tensor) -> Tensor:
    if not may_replay():
        return chosen_TK
    scope = _active.get()
    second_pass, signature = recomputation(), logits_TE[:, 0].clone()
    if second_pass is None:
        _Log.latest_was_replayed = scope is not None
    elif second_pass.region is None:
        if scope is None and _Log.latest_was_replayed:
            raise RuntimeError(_UNMATCHED)
    elif scope is None or scope.entered_during != second_pass:
        # A replay that happens to be active around backward is not the first pass's.
        if (log := _logs.get(second_pass.region)) is None:
            return chosen_TK
        return _logged(_Call(signature, log.next(signature, second_pass)), [])
    if scope is None:
        return chosen_TK
    call = _Call(signature, scope.replay._next(chosen_TK, logits_TE.shape[1]))
    return _logged(call, scope.enclosing_regions)


def _logged(call: _Call, excepted: list[object]) -> Tensor:
    """Notes a call in each region whose first pass it is a part of."""
    for region in open_regions():
        if not any(region is other for other in excepted):
            _logs.setdefault(region, _Log()).calls.append(call)
    return call.replayed


@torch.library.custom_op("moe_layer::replayed", mutates_args=())
def _replayed_op(chosen_TK: Tensor, logits_TE: Tensor) -> Tensor:
    """Looks for a replay when the compiled code runs, so that one graph serves with and without."""
    return _replayed(chosen_TK, logits_TE).clone(memory_format=torch.contiguous_format)


@_replayed_op.register_fake
def _(chosen_TK: Tensor, logits_TE: Tensor) -> Tensor:
    return chosen_TK.new_empty(chosen_TK.shape)
