"""Streams on which a missing wait shows: a side stream's results hold junk until waited for."""

from contextlib import contextmanager

from .rules import require, state, unwritten


class Event:
    def __init__(self, undelivered):
        self.undelivered = undelivered

    def query(self):
        return not state["lagging"]

    def synchronize(self):
        """The census replaces this, to count it."""


class Stream:
    def __init__(self, device=None):
        self._undelivered = []
        self._caught_up = False

    def wait_stream(self, other):
        self._caught_up = other is DEFAULT

    def record_event(self):
        event, self._undelivered = Event(self._undelivered), []
        return event

    def wait_event(self, event):
        for placeholder, result in event.undelivered:
            placeholder.copy_(result)

    def produce(self, results):
        if self is DEFAULT:
            return results
        require(self._caught_up, "a side stream waits for its inputs")
        self._caught_up = False
        placeholders = [unwritten(result.shape, result.dtype) for result in results]
        self._undelivered += zip(placeholders, results, strict=True)
        return placeholders


DEFAULT = Stream()
_current = [DEFAULT]


def current_stream():
    return _current[-1]


@contextmanager
def stream(chosen):
    _current.append(chosen)
    try:
        yield
    finally:
        _current.pop()
