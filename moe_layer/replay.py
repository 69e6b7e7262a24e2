"""Repeating a routing."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor


class RoutingReplay:
    """The first time that this context is entered, it records the experts that routers choose
    inside it. Each later time they choose the same again, in the same order; their weights for
    those experts are computed afresh.

    Enter it inside a checkpointed function, with one object per micro-batch, if the recomputation
    may not repeat the first pass bit for bit.
    """

    def __init__(self) -> None:
        self._choices: list[Tensor] = []
        self._recorded = False
        self._position = 0

    def __enter__(self) -> "RoutingReplay":
        self._position = 0
        self._token = _active.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)
        self._recorded = True


_active: ContextVar[RoutingReplay | None] = ContextVar("routing_replay", default=None)


def replay_or(choose: Callable[[], Tensor], shape: tuple[int, int]) -> Tensor:
    """The next recorded expert ids, or else those of `choose`."""
    replay = _active.get()
    if replay is None:
        return choose()
    if not replay._recorded:
        replay._choices.append(choose())
    position = replay._position
    replay._position += 1
    recorded = [tuple(ids.shape) for ids in replay._choices[position : position + 1]]
    if recorded != [shape]:
        raise ValueError(
            f"RoutingReplay must see the calls that it recorded, but call {position} routes "
            f"(tokens, top_k) = {shape} where it recorded {recorded[0] if recorded else 'no call'}"
        )
    return replay._choices[position]
