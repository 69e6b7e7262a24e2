"""One direction of a call with a row per route: what both of the vendor's exchanges share."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels import Int8Rows, Kernels, TokenSums, Weights
from ...kernels.ascend import assert_on_device, routing
from ...kernels.ascend.kernels import SortedRowKernels
from ...kernels.ascend.sums import HeldSums
from ...torch_support import span
from ..exchange import Arrival, Outgoing, Sums, Total
from ..transport import Handle
from .route_plan import RoutePlan

# The vendor does not promise the order of delivered rows, and another order would pair them with
# the wrong weights. So a row's first values also travel with its numbers, and are compared.
_MARKS = 4
# Int8 values mean nothing under a smaller scale, or under one that is not finite.
_LEAST_SCALE = 1e-30


def marks_of(values: Tensor) -> Tensor:
    return values[:, :_MARKS].float().nan_to_num()


def check_order(name: str, rows: Tensor, marks: Tensor, int8_scales: Tensor | None) -> None:
    agree = marks == marks_of(rows)
    if int8_scales is not None:
        agree |= ~((int8_scales > _LEAST_SCALE) & (int8_scales < torch.inf))
    message = f'{name}: torch_npu delivered rows in an unexpected order; use strategy="alltoall"'
    assert_on_device(agree.all(), message)


def _accumulators(total: Total) -> Tensor:
    return total.accumulators() if isinstance(total, TokenSums) else total


def _values_of(total: Total) -> Tensor:
    return total.total() if isinstance(total, HeldSums) else _accumulators(total)


class RouteExchange(ABC):
    """An `Exchange` whose waves are the plan's chunks. Each row that arrives is one route, and so
    is a token with a top_k of 1."""

    def __init__(
        self, plan: RoutePlan, direction: str, outgoing: Outgoing | None, sums: Sums
    ) -> None:
        assert outgoing is not None
        rows, _, probs_TK = outgoing
        self.waves = len(plan.offsets)
        self._plan, self._direction = plan, direction
        self._row_sums = None if sums.rows is None else _accumulators(sums.rows)
        self._route_sums = sums.probs
        self._weighted, self._int8 = probs_TK is not None, isinstance(rows, Int8Rows)
        self._rotated = isinstance(rows, Int8Rows) and rows.rotated
        self._values = rows.values if isinstance(rows, Int8Rows) else rows
        self._returning: deque[tuple[int, Handle[Tensor]]] = deque()
        self._route_results: list[Tensor] = []
        self._numbers_returning: Handle[Tensor] | None = None

        tokens = plan.leaving.tokens
        numbers = [] if probs_TK is None else [plan.leaving.pick(probs_TK)[:, None]]
        numbers += [rows.scales[tokens, None]] if isinstance(rows, Int8Rows) else []
        numbers += [marks_of(self._values)[tokens]]
        self._numbers = plan.send(torch.cat(numbers, dim=1), f"{direction} dispatch")

    def kernels(self, usual: Kernels, first_weights: Weights) -> Kernels:
        return SortedRowKernels()

    @abstractmethod
    def start_dispatch(self, wave: int) -> None: ...

    @abstractmethod
    def _delivered(self, wave: int) -> Tensor:
        """Waits for a wave's rows."""

    @abstractmethod
    def _send_back(self, wave: int, rows: Tensor | None) -> Handle[Tensor]:
        """Waiting gives what `_add` takes."""

    @abstractmethod
    def _add(self, wave: int, returned: Tensor, row_sums: Tensor) -> None: ...

    def wait_dispatch(self, wave: int) -> Arrival:
        with span(f"{self._direction} dispatch: wait"):
            numbers = self._numbers.wait()[wave]
            rows = self._delivered(wave)
        probs, scales, marks = numbers.tensor_split(
            [int(self._weighted), self._weighted + self._int8], dim=1
        )
        check_order(self._plan.transport.name, rows, marks, scales if self._int8 else None)
        operand = Int8Rows(rows, scales[:, 0].contiguous(), self._rotated) if self._int8 else rows
        return (
            Arrival(operand, probs, self._plan.routes(wave)) if self._weighted else Arrival(operand)
        )

    def result_shapes(self, wave: int) -> list[tuple[int, int]]:
        height = self._plan.heights[wave]
        shapes = [] if self._row_sums is None else [(height, self._row_sums.shape[1])]
        return shapes if self._route_sums is None else [*shapes, (height, 1)]

    def start_combine(self, wave: int, results: Sequence[Total]) -> None:
        with span(f"{self._direction} combine: start"):
            rows = None if self._row_sums is None else _values_of(results[0])
            self._returning.append((wave, self._send_back(wave, rows)))
        if self._route_sums is not None:
            self._route_results.append(_values_of(results[-1]))
            if wave == self.waves - 1:
                phase = f"{self._direction} combine"
                self._numbers_returning = self._plan.send_back(self._route_results, phase)

    def wait_combine(self, leave: int = 0) -> None:
        while len(self._returning) > leave:
            wave, handle = self._returning.popleft()
            with span(f"{self._direction} combine: wait"):
                returned = handle.wait()
            if self._row_sums is not None:
                self._add(wave, returned, self._row_sums)
        if not leave and self._route_sums is not None and self._numbers_returning is not None:
            routing.put(self._plan.leaving, self._route_sums, self._numbers_returning.wait()[:, 0])
