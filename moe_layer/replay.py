"""Recording a routing, and repeating it."""

from collections.abc import Iterable
from contextvars import ContextVar

import torch
from torch import Tensor

from . import checks


class RoutingReplay:
    """The first time that this context is entered, it records the experts that routers choose
    inside it. Each later time they choose the same again, in the same order; their weights for
    those experts are computed afresh. Given `expert_ids`, it replays those from the start.

    Enter it inside a checkpointed function, with one object per micro-batch, if the recomputation
    may not repeat the first pass bit for bit.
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
        self._token = _active.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)
        self._recorded = True


_ID_DTYPES = torch.uint8, torch.int16, *checks.INTEGERS
_active: ContextVar[RoutingReplay | None] = ContextVar("routing_replay", default=None)


def replayed(chosen_TK: Tensor, choices: int) -> Tensor:
    """The next recorded expert ids, or else `chosen_TK`. Ids are below `choices`."""
    return (_replayed_op if torch.compiler.is_compiling() else _replayed)(chosen_TK, choices)


def _replayed(chosen_TK: Tensor, choices: int) -> Tensor:
    replay = _active.get()
    if replay is None:
        return chosen_TK
    if not replay._recorded:
        replay._choices.append(chosen_TK.clone())
    position, shape = replay._position, tuple(chosen_TK.shape)
    replay._position += 1
    recorded = [tuple(ids.shape) for ids in replay._choices[position : position + 1]]
    if recorded != [shape]:
        raise ValueError(
            f"RoutingReplay must see the calls that it recorded, but call {position} routes "
            f"(tokens, top_k) = {shape} where it recorded {recorded[0] if recorded else 'no call'}"
        )
    ids = replay._choices[position].to(chosen_TK)
    if replay._given and bool(((ids < 0) | (ids >= choices)).any()):
        raise ValueError(f"RoutingReplay's expert_ids[{position}] must be in [0, {choices})")
    return ids


@torch.library.custom_op("moe_layer::replayed", mutates_args=())
def _replayed_op(chosen_TK: Tensor, choices: int) -> Tensor:
    """Looks for a replay when the compiled code runs, so that one graph serves with and without."""
    return _replayed(chosen_TK, choices).clone(memory_format=torch.contiguous_format)


@_replayed_op.register_fake
def _(chosen_TK: Tensor, choices: int) -> Tensor:
    return chosen_TK.new_empty(chosen_TK.shape)
