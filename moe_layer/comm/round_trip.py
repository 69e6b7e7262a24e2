"""One pass over the wire: tokens go out to the experts' ranks, and answers come back as sums."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor
from torch.profiler import record_function

from ..kernels import Kernels
from . import wire
from .handle import Handle
from .plan import Wave
from .transport import Transport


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
        self._returning: deque[tuple[Wave, Handle[Tensor]]] = deque()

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
            plan = self._plans[wave]
            rows = wire.pack(answers, self._answer_fields)
            handle = self._transport.all_to_all(
                rows, plan.receive_counts, plan.send_counts, f"{self._direction} combine"
            )
            self._returning.append((plan, handle))

    def collect(self, leave: int = 0) -> None:
        while len(self._returning) > leave:
            plan, handle = self._returning.popleft()
            answers = wire.unpack(handle.wait(), self._answer_fields)
            with record_function(f"moe_layer: {self._direction} sum of answers"):
                slots = plan.copies.slots
                for answer, sums in zip(answers, self.sums, strict=True):
                    self._kernels.sum_rows(answer, slots, None, sums)
