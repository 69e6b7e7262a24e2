"""A result that may still be on its way."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..torch_support import eager_only

T = TypeVar("T")
U = TypeVar("U")


class Handle(Generic[T]):
    """`wait()` blocks until the result is there. Waiting again gives the same result, and a
    handle that is dropped lets its transfer run out."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @eager_only
    def wait(self) -> T:
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result


def then(handle: Handle[T], transform: Callable[[T], U]) -> Handle[U]:
    return Handle(lambda: transform(handle.wait()))
