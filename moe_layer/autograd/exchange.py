"""A differentiable all-to-all of rows, for dispatch_v2 and combine_v2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..comm import wire
from ..comm.transport import Handle, Transport, then
from ..kernels import Int8Rows, Kernels
from .split import Tensors


@dataclass
class Exchange:
    """A `SplitOperator` of matrices of equal height. The first may travel as int8, which backward
    passes straight through. Only the gradients that `returned` marks go back."""

    transport: Transport
    kernels: Kernels
    send_counts: Sequence[int]
    receive_counts: Sequence[int]
    fingerprints: tuple[int, ...]
    phases: tuple[str, str]  # of forward and of backward
    int8: bool
    rotate: bool
    returned: Sequence[bool]

    def __post_init__(self) -> None:
        self.name = self.transport.name

    def _send(self, columns: Sequence[Tensor], backward: bool) -> Handle[list[Tensor]]:
        counts = self.send_counts, self.receive_counts
        sent, received = reversed(counts) if backward else counts
        fields = wire.fields_of(columns)
        rows = wire.pack(columns, fields)
        arriving = self.transport.all_to_all(rows, sent, received, self.phases[backward])
        return then(arriving, lambda arrived: wire.unpack(arrived, fields))

    def start(self, inputs: Sequence[Any]) -> Tensors:
        rows, *others = inputs
        self._dtype = rows.dtype
        if self.int8:
            quantized = self.kernels.quantize(rows, self.rotate)
            inputs = [quantized.values, quantized.scales[:, None], *others]
        self._arriving = self._send(inputs, backward=False)
        return ()

    def finish(self) -> Sequence[Tensor]:
        rows, *others = self._arriving.wait()
        del self._arriving
        if self.int8:
            quantized = Int8Rows(rows, others.pop(0)[:, 0], self.rotate)
            rows = self.kernels.dequantize(quantized, self._dtype)
        return [rows, *others]

    def start_backward(self, gradients: Sequence[Tensor]) -> None:
        columns = [g for g, wanted in zip(gradients, self.returned, strict=True) if wanted]
        self._arriving = self._send(columns, backward=True) if columns else Handle(list)

    def finish_backward(self, kept: Tensors) -> Tensors:
        arrived = iter(self._arriving.wait())
        del self._arriving
        return [next(arrived) if wanted else None for wanted in self.returned]
