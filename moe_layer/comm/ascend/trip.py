"""One pass over the wire with a row per route: what both of the vendor's exchanges share."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels import Int8Rows, Kernels, Rows, Weights
from ...kernels.ascend.kernels import SortedRowKernels
from ...torch_support import span
from ..transport import Handle
from .route_plan import RoutePlan

# The vendor does not promise the order of delivered rows, and another order would pair them with
# the wrong weights. So a row's first values also travel with its numbers, and are compared.
_MARKS = 4
# Int8 values mean nothing under a smaller scale.
_LEAST_SCALE = 1e-30


def _marks(values: Tensor) -> Tensor:
    return values[:, :_MARKS].float().nan_to_num()


class RouteTrip(ABC):
    """The `Legs` of a schedule, whose waves are the plan's chunks.

    A wave's columns are the routes' weights, if `probs_TK` is given, and then the rows, with their
    scales if they are int8. Its answers are rows for `row_sums` and then numbers for `route_sums`
    [T, K], as far as those are given.
    """

    def __init__(
        self,
        plan: RoutePlan,
        direction: str,
        rows: Rows,
        probs_TK: Tensor | None,
        row_sums: Tensor | None,
        route_sums: Tensor | None,
    ) -> None:
        self.waves = len(plan.offsets)
        self.sums = [sums for sums in (row_sums, route_sums) if sums is not None]
        self._plan, self._direction = plan, direction
        self._row_sums, self._route_sums = row_sums, route_sums
        self._weighted, self._int8 = probs_TK is not None, isinstance(rows, Int8Rows)
        self._values = rows.values if isinstance(rows, Int8Rows) else rows
        self._returning: deque[tuple[int, Handle[Tensor]]] = deque()
        self._route_answers: list[Tensor] = []
        self._numbers_returning: Handle[Tensor] | None = None

        tokens = plan.leaving.tokens
        numbers = [] if probs_TK is None else [plan.leaving.pick(probs_TK)[:, None]]
        numbers += [rows.scales[tokens, None]] if isinstance(rows, Int8Rows) else []
        numbers += [_marks(self._values)[tokens]]
        self._numbers = plan.send(torch.cat(numbers, dim=1), f"{direction} dispatch")

    def kernels(self, first_weights: Weights) -> Kernels:
        """Those for the delivered rows, which will meet `first_weights` [L, N, H] first."""
        return SortedRowKernels()

    @abstractmethod
    def send(self, wave: int) -> None: ...

    @abstractmethod
    def _delivered(self, wave: int) -> Tensor:
        """Waits for a wave's rows."""

    @abstractmethod
    def _send_back(self, wave: int, rows: Tensor | None) -> Handle[Tensor]:
        """Waiting gives what `_add` takes."""

    @abstractmethod
    def _add(self, wave: int, returned: Tensor, row_sums: Tensor) -> None: ...

    def receive(self, wave: int) -> list[Tensor]:
        with span(f"{self._direction} dispatch: wait"):
            numbers = self._numbers.wait()[wave]
            rows = self._delivered(wave)
        probs, scales, marks = numbers.tensor_split(
            [int(self._weighted), self._weighted + self._int8], dim=1
        )
        agree = marks == _marks(rows)
        torch._assert_async(
            (agree | ~(scales > _LEAST_SCALE) if self._int8 else agree).all(),
            f"{self._plan.transport.name}: torch_npu delivered rows in an unexpected order; "
            'use strategy="alltoall"',
        )
        return [*[probs] * self._weighted, rows, *[scales.contiguous()] * self._int8]

    def reply(self, wave: int, answers: Sequence[Tensor]) -> None:
        with span(f"{self._direction} combine: start"):
            rows = None if self._row_sums is None else answers[0]
            self._returning.append((wave, self._send_back(wave, rows)))
        if self._route_sums is not None:
            self._route_answers.append(answers[-1])
            if wave == self.waves - 1:
                phase = f"{self._direction} combine"
                self._numbers_returning = self._plan.send_back(self._route_answers, phase)

    def collect(self, leave: int = 0) -> None:
        while len(self._returning) > leave:
            wave, handle = self._returning.popleft()
            with span(f"{self._direction} combine: wait"):
                returned = handle.wait()
            if self._row_sums is not None:
                self._add(wave, returned, self._row_sums)
        if not leave and self._route_sums is not None and self._numbers_returning is not None:
            self._plan.leaving.put(self._route_sums, self._numbers_returning.wait()[:, 0])
