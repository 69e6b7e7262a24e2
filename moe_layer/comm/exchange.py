"""One pass over the wire: tokens go out to the experts' ranks, and answers come back as sums."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from ..kernels import Kernels
from ..torch_support import span
from . import wire
from .counts import Wave
from .transport import Handle, Transport


class RoundTrip:
    """The `Legs` of a schedule.

    `columns` hold a row for each of this rank's tokens. Answers travel as `answer_fields` and are
    added to `sums`, which also have a row for each token.
    """

    def __init__(
        self,
        transport: Transport,
        kernels: Kernels,
        waves: Sequence[Wave],
        direction: str,
        columns: Sequence[Tensor],
        answer_fields: Sequence[wire.Field],
        sums: Sequence[Tensor],
    ) -> None:
        self.waves = len(waves)
        self.sums = sums
        self._transport, self._kernels, self._plans = transport, kernels, waves
        self._direction = direction
        self._fields, self._answer_fields = wire.fields_of(columns), answer_fields
        self._packed = wire.pack(columns, self._fields) if waves else None
        self._arriving: dict[int, Handle[Tensor]] = {}
        self._returning: deque[tuple[int, Handle[Tensor]]] = deque()

    def send(self, wave: int) -> None:
        if self._packed is not None and wave < self.waves:
            plan = self._plans[wave]
            rows = self._packed.index_select(0, plan.copies.tokens)
            self._arriving[wave] = self._transport.all_to_all(
                rows, plan.send_counts, plan.receive_counts, f"{self._direction} dispatch"
            )

    def receive(self, wave: int) -> list[Tensor]:
        return wire.unpack(self._arriving.pop(wave).wait(), self._fields)

    def reply(self, wave: int, answers: Sequence[Tensor]) -> None:
        if self._answer_fields:
            rows = wire.pack(answers, self._answer_fields)
            handle = self._transport.all_to_all(
                rows, *self._counts_back(wave), f"{self._direction} combine"
            )
            self._returning.append((wave, handle))

    def collect(self, leave: int = 0) -> None:
        while len(self._returning) > leave:
            wave, handle = self._returning.popleft()
            answers = wire.unpack(handle.wait(), self._answer_fields)
            with span(f"{self._direction} sum of answers"):
                tokens, slots = self._places(wave)
                for answer, sums in zip(answers, self.sums, strict=True):
                    self._kernels.sum_rows(answer, slots, None, sums[tokens])

    def _counts_back(self, wave: int) -> tuple[list[int], list[int]]:
        """The answers that go to each rank, and that come from each."""
        return self._plans[wave].receive_counts, self._plans[wave].send_counts

    def _places(self, wave: int) -> tuple[slice, Tensor]:
        """The tokens that a wave answers, and for each the rows to add up, or -1."""
        return slice(None), self._plans[wave].copies.slots
