"""Running signal handlers only where a save or a load can stop safely.

Python runs a handler between any two instructions. An exception from there would skip a collective
that the other ranks wait in, leave a model half loaded, or be swallowed by torch's writer.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

_waiting: dict[int, Callable[[], object]] = {}


class Interrupt(BaseException):
    """Carries a handler's exception past our `except` clauses, to the end of `held`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Deferred:
    """Someone may keep it as the handler to go back to, so it outlives its use harmlessly."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.active = handler, True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.active:
            _waiting[number] = partial(self.handler, number, frame)
        else:
            self.handler(number, frame)

    def restore(self, number: int) -> None:
        self.active = False
        current, handler = signal.getsignal(number), self.handler
        if current is self:  # a handler may have installed another
            signal.signal(number, handler)


@contextmanager
def held() -> Iterator[None]:
    """Handlers wait for `deliver`, or for the end of the block."""
    try:
        with ExitStack() as stack:
            stack.callback(deliver)
            for number in signal.valid_signals() if _gets_signals() else ():
                handler = signal.getsignal(number)
                if callable(handler) and not (isinstance(handler, _Deferred) and handler.active):
                    deferred = _Deferred(handler)
                    stack.callback(deferred.restore, number)
                    signal.signal(number, deferred)
            yield
    except Interrupt as interrupt:
        error = interrupt.error
    else:
        return
    raise error


def deliver() -> None:
    """Runs the handlers of the signals that have arrived."""
    while _waiting and _gets_signals():
        try:
            _waiting.pop(next(iter(_waiting)))()
        except BaseException as error:
            deliver()
            raise Interrupt(error) from None


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
